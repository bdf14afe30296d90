"""DAGitty text to nodes and edges."""

import re
import unicodedata
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from ppl_cf.errors import ModelError, TooLargeError

MAX_LENGTH = 200_000
MAX_DEPTH = 20
MAX_EDGES = 50_000

_TOKEN = re.compile(
    r"""(?P<blank>[\s\ufeff]++|(?:\#|//)[^\n]*+)
    |(?P<arrow><->|<-(?![-@])|->)
    |(?P<undirected>--++>?|<--++|@-[->@]|<-@)
    |(?P<word>-?[\w.]++)
    |(?P<quoted>"(?:[^"\\]|\\.)*+"|`[^`]*+`)
    |(?P<mark>[{}\[\];,=])
    |(?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_NAMES = ("word", "quoted")
_LATENT = {"latent", "l", "unobserved", "u"}
_SELECTED = {"selected", "s", "selection"}
_DEFAULTS = ("graph", "node", "edge")  # before a bracket, these set attributes of the whole drawing
_GRAMMAR = 'Write it like "Z -> X -> Y; X <-> Y; U [latent]", with double quotes round a name that has spaces.'


@dataclass
class Drawing:
    """A graph as its author drew it, hidden nodes included."""

    nodes: dict[str, None] = field(default_factory=dict)  # in order of appearance
    latent: set[str] = field(default_factory=set)
    selected: set[str] = field(default_factory=set)
    directed: list[tuple[str, str]] = field(default_factory=list)
    bidirected: list[tuple[str, str]] = field(default_factory=list)


def node_name(label: object) -> str:
    """A node's name in one spelling, however its accents were typed."""
    return unicodedata.normalize("NFC", str(label)).strip()


def read_dagitty(text: str) -> Drawing:
    """Read DAGitty text, with or without `dag { }` and attributes."""
    if len(text) > MAX_LENGTH:
        raise TooLargeError(
            f"The graph has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Draw only what the query needs."
        )
    return _Reader(unicodedata.normalize("NFC", text)).read()


class _Token(NamedTuple):
    kind: str
    text: str
    start: int


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at, self.drawing = text, 0, Drawing()
        tokens = [_Token(str(match.lastgroup), match.group(), match.start()) for match in _TOKEN.finditer(text)]
        self.tokens = [token for token in tokens if token.kind != "blank"] + [_Token("end", "", len(text))] * 3

    def kind(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead].kind

    def peek(self, ahead: int = 0) -> str:
        return self.tokens[self.at + ahead].text

    def accept(self, *marks: str) -> bool:
        found = self.peek() in marks
        self.at += found
        return found

    def error(self, cause: str, remedy: str = _GRAMMAR) -> ModelError:
        line = self.text.count("\n", 0, self.tokens[self.at].start) + 1
        return ModelError(f"Cannot read line {line} of the graph: {cause}. {remedy}")

    def expected(self, what: str) -> ModelError:
        if self.kind() == "undirected":
            return self.error(f"{self.peek()[:9]!r} is not an edge of a DAG", "Use ->, <- or <->.")
        found = repr(self.peek()[:40]) if self.peek() else "the end"
        return self.error(f"expected {what} but found {found}")

    def read(self) -> Drawing:
        self.accept("strict")
        header = self.peek().lower() if "{" in (self.peek(1), self.peek(2)) else ""
        if header in ("mag", "pag", "pdag", "graph") and self.kind(1) != "arrow":
            raise self.error(f"a {header} stands for many graphs", "Give one dag.")
        if header in ("dag", "digraph") and self.kind(1) != "arrow":
            self.at += 1 if self.peek(1) == "{" else 2
        else:
            self.at = 0
        self.statements(depth=0)
        if self.kind() != "end":
            raise self.expected("a name")
        return self.drawing

    def statements(self, depth: int) -> dict[str, None]:
        """Read up to a closing brace or the end, and return the nodes met."""
        met: dict[str, None] = {}
        while self.kind() != "end" and self.peek() != "}":
            if self.accept(";", ","):
                continue
            if self.peek(1) == "=":  # an attribute of the graph, such as its bounding box
                self.attribute()
            elif not self.accept_defaults():
                met |= self.chain(depth)
        return met

    def accept_defaults(self) -> bool:
        """Pass over `graph [bb="0,0,1,1"]`, but not over a variable of that name with a role or an edge."""
        start = self.at
        if self.peek().lower() in _DEFAULTS and self.peek(1) == "[":
            self.at += 1
            if self.attributes() & (_LATENT | _SELECTED) or self.kind() == "arrow":
                self.at = start
        return self.at > start

    def chain(self, depth: int) -> dict[str, None]:
        left = self.group(depth)
        met = dict(left)
        self.mark(left, self.attributes())
        while self.kind() == "arrow":
            arrow = self.peek()
            self.at += 1
            right = self.group(depth)
            self.connect(left, arrow, right)
            if roles := self.attributes() & (_LATENT | _SELECTED):
                raise self.error(f"[{min(roles)}] follows an edge", f"Mark the node on its own: U [{min(roles)}].")
            met |= right
            left = right
        return met

    def group(self, depth: int) -> dict[str, None]:
        if not self.accept("{"):
            name = self.name()
            self.drawing.nodes[name] = None
            return {name: None}
        if depth >= MAX_DEPTH:
            raise self.error(f"braces nest more than {MAX_DEPTH} deep", "List the edges one by one.")
        met = self.statements(depth + 1)
        if not self.accept("}"):
            raise self.expected("'}'")
        return met

    def name(self) -> str:
        kind, text = self.kind(), self.peek()
        if kind not in _NAMES or text.startswith("-"):
            raise self.expected("a name")
        self.at += 1
        return node_name(text if kind == "word" else re.sub(r'\\(["\\])', r"\1", text[1:-1]))

    def attribute(self) -> set[str]:
        """Read `key` or `key=value`, and return the key if it is switched on."""
        key = self.name().lower()
        if not self.accept("="):
            return {key}
        if self.kind() not in _NAMES:
            raise self.expected("a value")
        self.at += 1
        value = self.peek(-1).strip('"').lower()
        if key == "dir" and value != "forward":
            raise self.error(f"dir={value} redraws an arrow", "Use ->, <- or <->.")
        return set() if value in ("false", "0", "no") else {key}

    def attributes(self) -> set[str]:
        keys: set[str] = set()
        if self.accept("["):
            while not self.accept("]"):
                if not self.accept(",", ";"):
                    keys |= self.attribute()
        return keys

    def mark(self, nodes: dict[str, None], attributes: set[str]) -> None:
        if attributes & _SELECTED:
            self.drawing.selected.update(nodes)
        if attributes & _LATENT:
            self.drawing.latent.update(nodes)

    def connect(self, left: dict[str, None], arrow: str, right: dict[str, None]) -> None:
        drawing = self.drawing
        if len(drawing.directed) + len(drawing.bidirected) + len(left) * len(right) > MAX_EDGES:
            raise TooLargeError(f"The graph has more than {MAX_EDGES:,} edges. Draw only what the query needs.")
        edges = drawing.bidirected if arrow == "<->" else drawing.directed
        edges.extend(product(right, left) if arrow == "<-" else product(left, right))
