"""Built-in kernels that work out a launch on the host: its blocks, its workspaces and its duration.

*Tiling* divides an operator's work into blocks, one for each core, and depends only on shapes. So each node
has a `Tiler`, made at load, which calls the operator's tiling function for a new shape and caches the
launch's arguments.

A rule's own `cache_key` adds a second cache, of tilings alone. Shapes with one key share a tiling, but each
still gets its own arguments, which hold its shapes and its duration.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from asyncgert.arguments import is_count
from asyncgert.device import Device, DeviceProfile
from asyncgert.device.lowlevel import ALIGNMENT, round_up
from asyncgert.errors import FeedError, KernelError, ModelError
from asyncgert.graph.kernel import kernel
from asyncgert.kernels.cache import TilingCache, cache_key, data_dependency
from asyncgert.kernels.launch_args import LaunchArgs
from asyncgert.ops.blocks import default_tiling
from asyncgert.ops.rule import DeviceOperator, TensorSpec, Tiling, TilingContext

MOST_WORKSPACES = 16
_LARGEST_SIZE = 2**63 - ALIGNMENT


class Tiler:
    """One node's parsed compile info and its caches."""

    def __init__(
        self, op: DeviceOperator, profile: DeviceProfile, compile_info: Any = None, deterministic: int = 0
    ) -> None:
        self.op = op
        self.cache: TilingCache[LaunchArgs] = TilingCache()
        self._by_own_key: TilingCache[Tiling] = TilingCache()  # shared by all shapes with one `cache_key`
        self._profile, self._compile_info, self._level = profile, compile_info, deterministic
        self._inputs = len(op.spec.inputs)
        self._dependency = data_dependency(self._inputs, op.rule.value_inputs) if op.rule.cacheable else None
        self._count = 0  # of the LaunchArgs built

    def tile(self, specs: Sequence[Any], fallible: bool = False) -> LaunchArgs:
        """`specs` describe the inputs and then the outputs.

        After the `trust_out_tensor` pass, an output's is the caller's `out` array, which is checked here.
        """
        inputs, outputs = specs[: self._inputs], specs[self._inputs :]
        key, own_key = cache_key(inputs, self._dependency), None
        if self.op.rule.cache_key is not None and self.op.rule.cacheable:
            own_key = self.op.cache_key(inputs)
            key = None if key is None or own_key is None else (key, own_key)
        args = self.cache.get(key)
        if args is None:
            is_inferred = all(type(spec) is TensorSpec for spec in outputs)
            inferred = tuple(outputs) if is_inferred else self.op.infer(inputs)
            args = self._build(self.op.described(inputs), inferred, own_key, fallible)
            if not args.is_fallback:
                self.cache.add(key, args)
        for given, spec in zip(outputs, args.outputs, strict=True):
            if type(given) is not TensorSpec and (given.size, given.dtype) != (spec.size, spec.dtype):
                raise FeedError(
                    f"an out array is {TensorSpec(given.shape, given.dtype)}, but {self.op!r} "
                    f"writes {spec}; pass an array like that"
                )
        return args

    def _build(
        self, inputs: tuple[Any, ...], outputs: tuple[TensorSpec, ...], own_key: Hashable, fallible: bool
    ) -> LaunchArgs:
        op, cores, level = self.op, self._profile.cores, self._level
        context = TilingContext(op, inputs, outputs, self._compile_info, cores, level > 0, level)
        tiling, is_fallback = self._by_own_key.get(own_key), False
        if tiling is None:
            try:
                tiling = (op.rule.tiling or default_tiling)(context)
            except Exception:
                if not fallible:
                    raise
                tiling, is_fallback, own_key = Tiling(atomic_clean=False), True, None
            tiling = _checked(op, tiling)
            self._by_own_key.add(own_key, tiling)
        self._count += 1
        time = _duration(context, tiling.block_dim, self._profile)
        return LaunchArgs(op, inputs, outputs, tiling, time, self._count, is_fallback)


def estimate(op: DeviceOperator, inputs: Sequence[Any], outputs: Sequence[TensorSpec]) -> float:
    """A launch's duration on the default profile, for lowering to plan with.

    An operator from another domain gets the default tiling, as its own may need compile info, parsed at load.
    """
    profile = DeviceProfile.named("ascend")
    context = TilingContext(op, op.described(inputs), outputs, None, profile.cores, False)
    tile = default_tiling if op.spec.domain else op.rule.tiling or default_tiling
    return _duration(context, tile(context).block_dim, profile)


def _duration(context: TilingContext, block_dim: int, profile: DeviceProfile) -> float:
    """Arithmetic and memory traffic overlap. Each block has one core, and its share of the bandwidth."""
    cores = min(block_dim, profile.cores)
    traffic = sum(x.nbytes for x in (*context.inputs, *context.outputs) if x is not None)
    arithmetic = context.op.rule.flops(context) / (cores * profile.core_flops)
    moving: float = traffic / (profile.memory_bandwidth * cores / profile.cores)
    return profile.launch_overhead + max(arithmetic, moving)


def _are_integers(values: Any) -> bool:
    return hasattr(values, "__len__") and all(isinstance(value, Integral) for value in values)


def _is_buffer(value: Any) -> bool:
    try:
        memoryview(value).release()
    except TypeError:
        return False
    return not isinstance(value, Integral)  # `bytes` would take a NumPy integer for a length


_TILING_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "block_dim": ("an integer, 1 or more,", is_count),
    "key": ("an integer", lambda value: isinstance(value, Integral)),
    "data": ("bytes", _is_buffer),
    "workspaces": ("a list of integers", _are_integers),
}


def _checked(op: DeviceOperator, tiling: Tiling) -> Tiling:
    if not isinstance(tiling, Tiling):
        raise KernelError(f"the tiling function of {op!r} must return a Tiling, not {tiling!r}")
    for field, (expected, fits) in _TILING_FIELDS.items():
        if not fits(value := getattr(tiling, field)):
            raise KernelError(f"the tiling function of {op!r} must give {expected} as {field}, not {value!r}")
    sizes = list(tiling.workspaces)
    if len(sizes) > MOST_WORKSPACES or not all(0 <= size <= _LARGEST_SIZE for size in sizes):
        raise KernelError(
            f"the tiling function of {op!r} asks for the workspaces {sizes}; "
            f"ask for at most {MOST_WORKSPACES}, each of a size that an int64 holds"
        )
    return replace(tiling, data=bytes(tiling.data), workspaces=tuple(round_up(int(size)) for size in sizes))


@kernel(name="TilingParse")
async def tiling_parse(op: DeviceOperator, device: Device, compile_info: str | None, level: int) -> Tiler:
    try:
        parsed = None if compile_info is None else op.rule.parse(compile_info)
    except Exception as error:
        raise ModelError(
            f"Node {op.name!r}: the attribute '_compile_info_json' cannot be parsed: {error}"
        ) from error
    return Tiler(op, device.profile, parsed, level)


@kernel(name="Tiling")
async def tiling(tiler: Tiler, *specs: Any) -> LaunchArgs:
    return tiler.tile(specs)


@kernel(name="FallibleTiling")
async def fallible_tiling(tiler: Tiler, *specs: Any) -> tuple[LaunchArgs, int]:
    """The status is 1 if the tiling function raised. The arguments are then those of the fallback."""
    args = tiler.tile(specs, fallible=True)
    return args, int(args.is_fallback)


@kernel(name="TilingAppendWorkspace")
async def tiling_append_workspace(args: LaunchArgs, compiled: Sequence[int]) -> LaunchArgs:
    return args.extended(_with_workspaces, tuple(compiled))


def _with_workspaces(args: LaunchArgs, compiled: Sequence[int]) -> LaunchArgs:
    """Lay tiling's sizes over those known at compile time, where -1 is one that tiling was to decide."""
    own = args.tiling.workspaces
    if len(own) > len(compiled):
        raise KernelError(
            f"the tiling of {args.op!r} asks for {len(own)} workspaces, but its `_workspace_bytes` "
            f"lists {len(compiled)}; add a -1 for each"
        )
    sizes = (*own, *(max(size, 0) for size in compiled[len(own) :]))
    return replace(args, tiling=replace(args.tiling, workspaces=sizes))
