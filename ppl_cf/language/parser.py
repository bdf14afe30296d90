"""Query text to terms. The text is parsed as Python and never evaluated."""

import ast
import math
import re
from itertools import pairwise

import numpy as np

from ppl_cf.errors import QueryError
from ppl_cf.language.recoding import as_quantity
from ppl_cf.language.shapes import fit_shape, shape_of
from ppl_cf.language.terms import REDUCTIONS, Constant, Index, Operation, Term, Variable, constant
from ppl_cf.language.vocabulary import Vocabulary

MAX_LENGTH = 100_000
MAX_DEPTH = 40

_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_STRING_OR_BACKTICKS = re.compile(r"""("(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?)|`((?:[^`]|``)*+)`|(#)|\s""")
_LONE_EQUALS = re.compile(r"^(?:[=<>!]=|[^()=]|\([^()]*+\))*+=")
_FUNCTIONS = (*REDUCTIONS, "abs", "log", "exp")
_OF_SEVERAL = {"min": "minimum", "max": "maximum"}
_AS_A_SITE = "Compute it in the model, as in pyro.deterministic('root', y.sqrt()), and ask about that site."
_GRAMMAR = (
    "A query holds names, worlds such as Y(X=1), numbers, quoted states, comparisons such as Y == 1, "
    f"and, or, not, + - * /, elements such as y[3], and {', '.join(_FUNCTIONS)}. "
    "Put a name that is no identifier in `backticks`."
)


def parse(text: str, vocabulary: Vocabulary) -> Term:
    """Read query text, resolving its names and states."""
    if not isinstance(text, str):
        raise QueryError(f"A query is text, such as 'Y(X=1)'; got {text!r}.")
    if text in vocabulary.names:
        return as_quantity(Variable(text), vocabulary)
    if len(text) > MAX_LENGTH:
        raise QueryError(
            f"The query has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Use a dict for long evidence."
        )
    return as_quantity(_Parser(text, vocabulary).parse(), vocabulary)


class _Parser:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.text, self.vocabulary = text, vocabulary
        self.backticked: dict[str, str] = {}

    def error(self, cause: str, remedy: str = _GRAMMAR) -> QueryError:
        shown = self.text if len(self.text) <= 120 else f"{self.text[:117]}..."
        return QueryError(f"Cannot read the query {shown!r}: {cause}. {remedy}")

    def parse(self) -> Term:
        source = _STRING_OR_BACKTICKS.sub(self.as_python, self.text).strip()
        try:
            tree = ast.parse(source, mode="eval")
        except (SyntaxError, ValueError) as error:
            remedy = "Compare with '==', as in Y == 1." if _LONE_EQUALS.search(source) else _GRAMMAR
            raise self.error(getattr(error, "msg", str(error)), remedy) from None
        except (RecursionError, MemoryError):
            raise self.too_deep() from None
        term = self.term(tree.body, depth=0)
        shape_of(term, self.vocabulary.shapes)
        return term

    def too_deep(self) -> QueryError:
        return self.error(f"it nests more than {MAX_DEPTH} levels deep", "Split it into simpler queries.")

    def as_python(self, match: re.Match[str]) -> str:
        string, name, comment = match.groups()
        if comment:
            raise self.error("'#' is not part of the language")
        if name is None:
            return string or " "
        placeholder = f"_backticked_{len(self.backticked)}_"
        self.backticked[placeholder] = name.replace("``", "`")
        return f" {placeholder} "

    def name(self, identifier: str) -> str:
        return self.vocabulary.name(self.backticked.get(identifier, identifier))

    def term(self, node: ast.expr, depth: int, value_of: str | None = None) -> Term:
        """Convert a node. `value_of` is the variable whose state a literal here would name."""
        if depth > MAX_DEPTH:
            raise self.too_deep()
        depth += 1
        match node:
            case ast.Name(identifier):
                return Variable(self.name(identifier))
            case ast.Constant(int() | float() | str() as literal):
                return self.constant(literal, value_of)
            case ast.Call(ast.Name(identifier), [], settings) if settings:
                return self.in_world(self.name(identifier), settings, depth)
            case ast.Call(ast.Name(function), [operand], []) if function in _FUNCTIONS:
                return Operation(function, (self.term(operand, depth),))
            case ast.Call(ast.Name(function), [_, _, *_] as operands, []) if function in _OF_SEVERAL:
                return Operation(_OF_SEVERAL[function], tuple(self.term(operand, depth) for operand in operands))
            case ast.Call(ast.Name(function), [_, *_]) if function in _FUNCTIONS:
                raise self.error(f"{function} takes one argument", f"Write it like {function}(y[:10]).")
            case ast.Call(ast.Name(function), [_, *_]) if (
                self.backticked.get(function, function) not in self.vocabulary.names
            ):
                raise self.error(f"there is no function {function}, only {', '.join(_FUNCTIONS)}", _AS_A_SITE)
            case ast.Subscript(operand, key):
                axes = key.elts if isinstance(key, ast.Tuple) else [key]
                return Operation(Index(tuple(map(self.axis, axes))), (self.term(operand, depth),))
            case ast.Call(ast.Subscript()):
                raise self.error("the world comes before the index", "Write it like y(x=0)[3].")
            case ast.Call(ast.Attribute()) | ast.BinOp(_, ast.Pow() | ast.Mod() | ast.FloorDiv()):
                raise self.error("there are no methods, and no arithmetic but + - * /", _AS_A_SITE)
            case ast.BinOp(_, ast.BitAnd() | ast.BitOr()) | ast.UnaryOp(ast.Invert()):
                raise self.error("& | and ~ are not part of the language", "Write 'and', 'or' and 'not'.")
            case ast.Compare(_, [ast.In() | ast.NotIn()]):
                raise self.error("'in' is not part of the language", "Write it like X == 1 or X == 2.")
            case ast.Call(ast.Name()):
                raise self.error("a world sets variables by name", "Write it like Y(X=1), with a single '='.")
            case ast.Compare(left, operators, rest) if all(type(op) in _COMPARISONS for op in operators):
                # A chain repeats its middle terms, so nested chains would double at every level.
                if any(isinstance(part, ast.Compare) for middle in rest[:-1] for part in ast.walk(middle)):
                    raise self.error("a chain of comparisons holds another", "Join them with 'and'.")
                sides = pairwise([left, *rest])
                links = [self.comparison(op, *pair, depth) for op, pair in zip(operators, sides, strict=True)]
                return links[0] if len(links) == 1 else Operation("and", tuple(links))
            case ast.BoolOp(operator, operands):
                word = "and" if isinstance(operator, ast.And) else "or"
                return Operation(word, tuple(self.term(operand, depth) for operand in operands))
            case ast.UnaryOp(ast.Not(), operand):
                return Operation("not", (self.term(operand, depth),))
            case ast.UnaryOp(ast.USub(), operand):
                return _negated(self.term(operand, depth))
            case ast.UnaryOp(ast.UAdd(), operand):
                return self.term(operand, depth)
            case ast.BinOp(_, ast.Add() | ast.Sub()):
                return self.sum(node, depth)
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                symbol = "*" if isinstance(operator, ast.Mult) else "/"
                return Operation(symbol, (self.term(left, depth), self.term(right, depth)))
        raise self.error("it uses something that is not part of the language")

    def constant(self, literal: float | str, value_of: str | None) -> Constant:
        if value_of is not None and (state := self.vocabulary.literal(value_of, literal)):
            return state
        if isinstance(literal, str):
            raise self.error(f"the state {literal!r} belongs to no variable", "Write it like X == 'high'.")
        if abs(literal) > 1e300 or math.isnan(literal):
            raise self.error("a number is not finite", "Use a smaller one.")
        return Constant(float(literal))

    def in_world(self, name: str, settings: list[ast.keyword], depth: int) -> Variable:
        world: dict[str, Term] = {}
        for setting in settings:
            if setting.arg is None:
                raise self.error("'**' is not part of the language")
            cause = self.name(setting.arg)
            if cause in world:
                raise self.error(f"{cause!r} is set twice in one world", "Keep one of the two values.")
            if isinstance(setting.value, ast.List):
                world[cause] = constant(self.vocabulary.numbers(cause, self.elements(setting.value, cause)))
                shape = np.shape(world[cause].value)  # type: ignore[union-attr]
            else:
                world[cause] = self.term(setting.value, depth, value_of=cause)
                shape = shape_of(world[cause], self.vocabulary.shapes)
            if shape:
                fit_shape(np.empty((1, *shape)), cause, self.vocabulary.shapes.get(cause, ()), 1)
        return Variable(name, tuple(sorted(world.items())))

    def elements(self, node: ast.expr, name: str) -> list | float | str:
        """A list of values for a site, with `nan` for the elements to leave alone."""
        match node:
            case ast.List(elements):
                return [self.elements(element, name) for element in elements]
            case ast.Name("nan"):
                return math.nan
            case ast.Constant(int() | float() | str() as literal):
                return literal
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
        raise self.error("a list holds only numbers, states and nan", f"Write it like {name}=[nan, 1, nan].")

    def axis(self, node: ast.expr) -> int | tuple[int | None, ...]:
        if not isinstance(node, ast.Slice):
            return self.position(node)
        bounds = tuple(None if bound is None else self.position(bound) for bound in (node.lower, node.upper, node.step))
        if bounds[2] == 0:
            raise self.error("a slice has the step 0", "Write it like y[::2].")
        return bounds

    def position(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(number) if type(number) is int and number < 2**63:
                return number
            case ast.UnaryOp(ast.USub(), ast.Constant() as operand):
                return -self.position(operand)
        raise self.error("an index is a whole number or a slice", "Write it like y[3], y[70:] or y[:, 0].")

    def comparison(self, operator: ast.cmpop, left: ast.expr, right: ast.expr, depth: int) -> Term:
        operands = (self.term(left, depth, self.subject(right)), self.term(right, depth, self.subject(left)))
        return Operation(_COMPARISONS[type(operator)], operands)

    def subject(self, node: ast.expr) -> str | None:
        match node:
            case ast.Name(identifier) | ast.Call(ast.Name(identifier), []):
                return self.name(identifier)
            case ast.Subscript(operand):
                return self.subject(operand)
        return None

    def sum(self, node: ast.expr, depth: int) -> Term:
        # Flattened, so that a long sum does not count as deep nesting.
        parts = []
        while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
            part = self.term(node.right, depth)
            parts.append(part if isinstance(node.op, ast.Add) else _negated(part))
            node = node.left
        return Operation("+", (self.term(node, depth), *reversed(parts)))


def _negated(term: Term) -> Term:
    if isinstance(term, Constant) and isinstance(term.value, float):
        return Constant(-term.value)
    return Operation("neg", (term,))
