"""Choosing sizes for the named dimensions of a model's inputs.

Exporters write a dimension as a name, or as a formula over other names. A decoder with a cache has:

    input_ids       [batch, sequence]
    attention_mask  [batch, past + sequence]
    past_key        [batch, 12, past, 64]

To ONNX the formula is one more name, but the model runs only if it holds. So a formula is computed from its
names, or, if its size is known, gives a size to a name that has none. Any name left over gets 1.
"""

import ast
import bisect
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type[ast.operator], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: Fraction,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "floor": math.floor,
    "ceil": math.ceil,
    "ceiling": math.ceil,
}
_LONGEST_FORMULA = 200  # which keeps the parser and `_term` clear of the recursion limit


_Term = Callable[[Mapping[str, int]], Fraction | int]  # a part of a formula, as a function of the sizes


class _Formula:
    def __init__(self, text: str) -> None:
        """Raises SyntaxError or ValueError if `text` is not arithmetic."""
        self.names: dict[str, None] = {}
        with warnings.catch_warnings(action="ignore"):  # the parser warns about text like "1in"
            self._exact = self._term(ast.parse(text.strip(), mode="eval").body)

    def _term(self, node: ast.expr) -> _Term:
        match node:
            case ast.Name(name):
                self.names[name] = None
                return lambda sizes: sizes.get(name, 1)
            case ast.Constant(int(number)):
                return lambda sizes: number
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                function, operands = _OPERATORS[type(op)], [left, right]
            case ast.Call(ast.Name(name), operands, []) if name.lower() in _FUNCTIONS:
                function = _FUNCTIONS[name.lower()]
            case _:
                raise ValueError("not arithmetic")
        terms = [self._term(operand) for operand in operands]
        return lambda sizes: function(*[term(sizes) for term in terms])

    def value(self, sizes: Mapping[str, int]) -> int:
        """Rounded down, with 1 for a name without a size. Nonsense, such as dividing by 0, gives -1."""
        try:
            return math.floor(self._exact(sizes))
        except (ZeroDivisionError, TypeError):
            return -1

    def solve(self, value: int, sizes: Mapping[str, int]) -> dict[str, int]:
        """The least size, if any, of the first name without one that gives the formula this value."""
        for name in (name for name in self.names if name not in sizes):
            size = bisect.bisect_left(range(2**31), value, key=lambda n: self.value({**sizes, name: n}))
            if self.value({**sizes, name: size}) == value:
                return {name: size}
        return {}


class Dimensions:
    """The names and formulas that a model's inputs declare."""

    def __init__(self, declared: Collection[str]) -> None:
        self._formulas = {text: found for text in declared if (found := _as_formula(text, declared))}
        plain = {text for text in declared if text not in self._formulas}
        self.names = sorted(plain.union(*(formula.names for formula in self._formulas.values())))

    def __contains__(self, text: str) -> bool:
        return text in self.names or text in self._formulas

    def sizes(self, known: Mapping[str, int]) -> dict[str, int]:
        """A size for every name and formula. Those in `known` keep theirs."""
        sizes = dict(known)
        for text, formula in self._formulas.items():
            if text in known:
                sizes |= formula.solve(known[text], sizes)
        for formula in self._formulas.values():
            if formula.value(sizes) < 1:  # `frames // 2` is empty for 1 frame
                sizes |= formula.solve(1, sizes)
        computed = {text: formula.value(sizes) for text, formula in self._formulas.items()}
        return dict.fromkeys(self.names, 1) | computed | sizes


def _as_formula(text: str, declared: Collection[str]) -> _Formula | None:
    if text.isidentifier() or len(text) > _LONGEST_FORMULA:
        return None
    try:
        formula = _Formula(text)
    except (SyntaxError, ValueError):
        return None
    is_hyphenated = text.replace("-", "_").isidentifier() and not set(formula.names) <= set(declared)
    return None if is_hyphenated or not formula.names else formula  # "batch-size" is no subtraction
