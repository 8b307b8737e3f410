"""A kind of level or of step: comparisons of facts with constants, joined by `and` and `or`.

It is parsed, and never run. A fact whose name is not a plain word goes in backticks, as in pandas.
"""

import ast
import keyword
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool

from bimpala.errors import InputError, choice

MAX_LENGTH = 2_000
Constant = bool | int | float | str
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SIGNS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_TRUTHS = {"true": True, "false": False}
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`([^`]*)`""")


@dataclass(frozen=True)
class Comparison:
    fact: str
    sign: str
    constant: Constant

    @property
    def facts(self) -> set[str]:
        return {self.fact}

    def holds(self, facts: Any) -> Bool[np.ndarray, " row"]:
        """For each row of a DataFrame, or of a dict of columns. No comparison holds for an empty cell."""
        import pandas as pd

        column = np.asarray(facts[choice("fact", self.fact, map(str, facts.keys()))])
        known = np.asarray(pd.notna(column))
        values = column[known]
        if len(values) and isinstance(self.constant, str) != isinstance(values[0], str):
            raise InputError(f"{self} compares text with a number: {self.fact} is, for example, {values[:1].tolist()}")
        if len(values):
            known[known] = _COMPARISONS[self.sign](values, self.constant)
        return known

    def __str__(self) -> str:
        is_word = self.fact.isidentifier() and not keyword.iskeyword(self.fact) and self.fact.lower() not in _TRUTHS
        return f"{self.fact if is_word else f'`{self.fact}`'} {self.sign} {self.constant!r}"


@dataclass(frozen=True)
class Joined:
    word: str  # "and" or "or"
    parts: tuple["Kind", ...]

    @property
    def facts(self) -> set[str]:
        return {fact for part in self.parts for fact in part.facts}

    def holds(self, facts: Any) -> Bool[np.ndarray, " row"]:
        join = np.logical_and if self.word == "and" else np.logical_or
        return join.reduce([part.holds(facts) for part in self.parts])

    def __str__(self) -> str:
        return f" {self.word} ".join(f"({part})" if isinstance(part, Joined) else str(part) for part in self.parts)


Kind = Comparison | Joined


def parse_kind(text: str) -> Kind:
    """
    >>> kind = parse_kind("cheese_in_corner == false and 3 < size <= 7")
    >>> print(kind)
    cheese_in_corner == False and (size > 3 and size <= 7)
    >>> kind.holds({"cheese_in_corner": [True, False, False], "size": [5, 5, 3]}).tolist()
    [False, True, False]
    """
    if len(text) > MAX_LENGTH:
        raise InputError(f"a kind has at most {MAX_LENGTH:,} characters, not {len(text):,}")
    try:
        # A name in backticks becomes a list of that one name, which Python can parse.
        python = _QUOTED.sub(lambda quoted: quoted[0] if quoted[1] is None else repr([quoted[1]]), text)
        return _kind(ast.parse(python.strip(), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(
            f"{text!r} is no kind of level or step. A kind compares facts with constants by {', '.join(_COMPARISONS)}, "
            'joined by `and` or `or`, as in "cheese_in_corner == False and size >= 5"'
        ) from None


def _kind(node: ast.expr) -> Kind:
    if isinstance(node, ast.BoolOp):
        return Joined("and" if isinstance(node.op, ast.And) else "or", tuple(map(_kind, node.values)))
    if not isinstance(node, ast.Compare) or not all(type(each) in _SIGNS for each in node.ops):
        raise ValueError
    sides = [node.left, *node.comparators]
    parts = tuple(_comparison(sides[i], _SIGNS[type(each)], sides[i + 1]) for i, each in enumerate(node.ops))
    return parts[0] if len(parts) == 1 else Joined("and", parts)


def _comparison(left: ast.expr, sign: str, right: ast.expr) -> Comparison:
    if (fact := _fact(left)) is not None:
        return Comparison(fact, sign, _constant(right))
    if (fact := _fact(right)) is not None:
        return Comparison(fact, _MIRRORED.get(sign, sign), _constant(left))
    raise ValueError


def _fact(node: ast.expr) -> str | None:
    match node:
        case ast.Name(name) if name.lower() not in _TRUTHS:
            return name
        case ast.List([ast.Constant(str(name))]):
            return name
    return None


def _constant(node: ast.expr) -> Constant:
    if isinstance(node, ast.Name) and node.id.lower() in _TRUTHS:
        return _TRUTHS[node.id.lower()]
    value = ast.literal_eval(node) if isinstance(node, ast.Constant | ast.UnaryOp) else None
    if not isinstance(value, Constant):
        raise ValueError
    return value
