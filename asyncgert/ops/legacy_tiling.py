"""The adapter for tiling functions of GE's V3 and V4 forms, which fill in a record and return a boolean."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from asyncgert.errors import KernelError
from asyncgert.ops.rule import Tiling, TilingContext


@dataclass(slots=True)
class OpRunInfo:
    block_dim: int = 1
    tiling_key: int = 0
    tiling_data: io.BytesIO = field(default_factory=io.BytesIO)
    clear_atomic: bool = True
    workspaces: list[int] = field(default_factory=list)


class LegacyTiling(NamedTuple):
    parse: Callable[[str], Any]
    tile: Callable[[TilingContext, Any, OpRunInfo], bool]


def adapted(legacy: LegacyTiling) -> dict[str, Any]:
    """The fields of a DeviceRule. Nodes with equal compile info share one parsed object."""
    parse, tile = legacy

    def tiling(context: TilingContext) -> Tiling:
        info = OpRunInfo()
        if not tile(context, context.compile_info, info):
            raise KernelError(f"the tiling function of {context.op!r} returned False")
        data = info.tiling_data.getvalue()
        return Tiling(info.block_dim, info.tiling_key, data, info.clear_atomic, workspaces=info.workspaces)

    return {"tiling": tiling, "parse": functools.cache(parse), "cacheable": False}
