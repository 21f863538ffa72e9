"""What the user's program calls a new stream, event or tensor, so that findings can use that name.

A frame tells which instruction it is running, and so a line and a column. If those lie in the right-hand side
of an assignment, the name is its left-hand side: `side` for `side = torch.cuda.Stream()`.
"""

from __future__ import annotations

import ast
import itertools
import linecache
from functools import lru_cache
from types import CodeType, FrameType

_Position = tuple[int, int]
_MOST_REMEMBERED = 4096
# By the code's id and the instruction, since hashing code is slow. An entry keeps its code, and so that id.
_names: dict[tuple[int, int], tuple[str | None, CodeType]] = {}


def assigned_name(frame: FrameType) -> str | None:
    """The target of the assignment that `frame` is evaluating. That of a list ends in `[]`."""
    code = frame.f_code
    if (known := _names.get(key := (id(code), frame.f_lasti))) is None:
        if len(_names) > _MOST_REMEMBERED:
            _names.clear()
        known = _names[key] = _assigned_name(code, frame.f_lasti), code
    return known[0]


def _assigned_name(code: CodeType, instruction: int) -> str | None:
    line, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    if line is None or column is None:
        return None
    assignments = _assignments("".join(linecache.getlines(code.co_filename)))
    return next((name for start, end, name in assignments if start <= (line, column) < end), None)


@lru_cache(maxsize=32)
def _assignments(source: str) -> list[tuple[_Position, _Position, str]]:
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
            name = ast.unparse(target) + ("[]" if isinstance(value, ast.List | ast.ListComp) else "")
            end = value.end_lineno or 0, value.end_col_offset or 0
            found.append(((value.lineno, value.col_offset), end, name))
        elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
            pairs.extend(zip(target.elts, value.elts, strict=True))
    return found
