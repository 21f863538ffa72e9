"""What the user's program calls a new stream, event or tensor, so that findings can use that name.

A frame tells which instruction it is running, and so a line and a column. If those lie in the right-hand side
of an assignment, the name is its left-hand side: `side` for `side = torch.cuda.Stream()`.
"""

from __future__ import annotations

import ast
import itertools
import linecache
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple

_Position = tuple[int, int]
_MOST_REMEMBERED = 4096


@dataclass(slots=True)
class Assignment:
    name: str  # that of a list ends in `[]`
    is_result: bool  # the call under way gives the variable its value, and is no mere part of the expression
    is_tensor: bool | None = None  # whether that value is a new tensor itself, once that has been asked


class _Span(NamedTuple):
    start: _Position
    end: _Position
    name: str
    result_ends: frozenset[_Position]


# By the code's id and the instruction, since hashing code is slow. An entry keeps its code, and so that id.
_known: dict[tuple[int, int], tuple[Assignment | None, CodeType]] = {}


def assignment_in(frame: FrameType) -> Assignment | None:
    """The one that `frame` is evaluating."""
    code = frame.f_code
    if (known := _known.get(key := (id(code), frame.f_lasti))) is None:
        if len(_known) > _MOST_REMEMBERED:
            _known.clear()
        known = _known[key] = _assignment(code, frame.f_lasti), code
    return known[0]


def _assignment(code: CodeType, instruction: int) -> Assignment | None:
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), instruction // 2, None))
    if line is None or column is None:
        return None
    for span in _spans("".join(linecache.getlines(code.co_filename))):
        if span.start <= (line, column) < span.end:
            return Assignment(span.name, (end_line, end_column) in span.result_ends)
    return None


@lru_cache(maxsize=32)
def _spans(source: str) -> list[_Span]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed, or is a notebook's cell
        return []
    pairs: list[tuple[ast.expr, ast.expr]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            pairs.append((node.targets[0], node.value))
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value is not None:
            pairs.append((node.target, node.value))
    found = []
    while pairs:
        target, value = pairs.pop()
        if not isinstance(target, ast.Tuple | ast.List):
            name, results = ast.unparse(target), [value]
            if isinstance(value, ast.List | ast.ListComp):
                name, results = f"{name}[]", value.elts if isinstance(value, ast.List) else [value.elt]
            ends = frozenset(end for result in results for end in _result_ends(result))
            found.append(_Span((value.lineno, value.col_offset), _end(value), name, ends))
        elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
            pairs.extend(zip(target.elts, value.elts, strict=True))
    return found


def _result_ends(value: ast.expr) -> list[_Position]:
    """Where the calls end whose result may be that of the whole expression."""
    if isinstance(value, ast.IfExp | ast.BoolOp):
        choices = [value.body, value.orelse] if isinstance(value, ast.IfExp) else value.values
        return [end for choice in choices for end in _result_ends(choice)]
    return [_end(value)] if isinstance(value, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare) else []


def _end(node: ast.expr) -> _Position:
    return node.end_lineno or 0, node.end_col_offset or 0
