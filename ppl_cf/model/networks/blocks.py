"""The syntax that BIF and Hugin files share: statements that end in a semicolon, or in a block of more."""

import re
from pathlib import Path
from typing import NamedTuple

from ppl_cf.model.networks.network import Unreadable

STRING = r'"(?:[^"\\]|\\.)*+"'
# A semicolon in brackets ends nothing: pyAgrum writes the intervals of a variable as ([0;1[ [1;2]).
_TEXT = rf'{STRING}|\([^(){{}}"%/]*+\)|[^{{}};"(%/]++|[^{{}};]'


class Clause(NamedTuple):
    """`body` holds the statements between its braces, and is empty if it has none."""

    text: str
    line: int
    body: list["Clause"]

    def unexpected(self, wanted: str) -> Unreadable:
        return Unreadable(f"line {self.line} has {' '.join(self.text.split())[:60]!r} where {wanted} should be")


def read_statements(path: Path, comment: str) -> list[Clause]:
    """The outermost statements of a file, without the comments that the pattern `comment` matches."""
    pieces = re.compile(rf"(?P<comment>{comment})|(?P<text>{_TEXT})|(?P<mark>[{{}};])", re.DOTALL)
    open_blocks = [Clause("", 1, [])]
    parts: list[str] = []
    line = 1
    for piece in pieces.finditer(path.read_text(encoding="utf-8-sig") + "\n;"):
        if piece[0] == '"':
            raise Unreadable(f"a quotation mark is never closed, in the statement after line {line}")
        if not piece["mark"]:
            parts.append(piece["text"] or " " + "\n" * piece[0].count("\n"))
            continue
        text, parts = "".join(parts), []
        line += text.count("\n")
        statement = Clause(text.strip(), line - text.lstrip().count("\n"), [])
        if statement.text or piece[0] == "{":
            open_blocks[-1].body.append(statement)
        if piece[0] == "{":
            open_blocks.append(statement)
        elif piece[0] == "}":
            if len(open_blocks) == 1:
                raise Unreadable(f"line {line} closes a brace that was never opened")
            open_blocks.pop()
    if len(open_blocks) > 1:
        raise Unreadable(f"the brace that line {open_blocks[-1].line} opens is never closed. Check that it is whole")
    return open_blocks[0].body


def words(text: str) -> list[str]:
    """Names or numbers apart by spaces or commas. Quotes make one name, and are dropped."""
    return [unquote(word) for word in re.findall(rf'{STRING}|[^\s,"]+', text)]


def unquote(name: str) -> str:
    name = name.strip()
    return re.sub(r'\\(["\\])', r"\1", name[1:-1]) if re.fullmatch(STRING, name) else name
