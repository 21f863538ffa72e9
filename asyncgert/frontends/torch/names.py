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


def assigned_name(frame: FrameType) -> str | None:
    """The target of the assignment that `frame` is evaluating. That of a list ends in `[]`."""
    return _assigned_name(frame.f_code.co_filename, frame.f_code, frame.f_lasti)


@lru_cache(maxsize=4096)
def _assigned_name(file: str, code: CodeType, instruction: int) -> str | None:
    line, _, column, _ = next(itertools.islice(code.co_positions(), instruction // 2, None))
    if line is None or column is None:
        return None
    assignments = _assignments("".join(linecache.getlines(file)))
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
