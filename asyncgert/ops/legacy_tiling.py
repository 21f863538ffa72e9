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
    """The record that a V3 or V4 tiling function fills in."""

    block_dim: int = 1
    """Becomes `Tiling.block_dim`."""
    tiling_key: int = 0
    """Becomes `Tiling.key`."""
    tiling_data: io.BytesIO = field(default_factory=io.BytesIO)
    """What is written to it becomes `Tiling.data`."""
    clear_atomic: bool = True
    """Becomes `Tiling.atomic_clean`."""
    workspaces: list[int] = field(default_factory=list)
    """Becomes `Tiling.workspaces`."""


class LegacyTiling(NamedTuple):
    """A tiling function of GE's V3 or V4 form, for `on_device`."""

    parse: Callable[[str], Any]
    """Turns the node's `_compile_info_json` into the compile info."""
    tile: Callable[[TilingContext, Any, OpRunInfo], bool]
    """`tile(context, compile_info, run_info)` fills in `run_info`, and returns whether it succeeded."""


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
