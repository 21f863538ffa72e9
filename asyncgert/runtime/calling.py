"""`session.call`: one kernel, from ordinary code. Each call is a run of a frame with one node."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple, ParamSpec, TypedDict, TypeVar, cast, overload

from asyncgert import source
from asyncgert.errors import ArgumentError
from asyncgert.graph import Batch, Cache, Kernel, Retry, checked_keys
from asyncgert.graph.call import with_defaults
from asyncgert.graph.costs import check_cost_names
from asyncgert.graph.kernel import AnyKernel, RunsOn, as_kernel, identity_of
from asyncgert.graph.single import checked_node, frame_of
from asyncgert.runtime import binding
from asyncgert.runtime.runner import Runner, RunOptions, check_options
from asyncgert.runtime.state import SessionState
from asyncgert.scheduler.plan import Activation, Plan

P = ParamSpec("P")
T = TypeVar("T")
_MOST_REMEMBERED = 128


class _NodeOptions(TypedDict, total=False):
    name: str | None
    runs_on: RunsOn | None
    timeout: float | None
    retry: Retry | None
    fallback: AnyKernel | None
    batch: Batch | None
    cache: Cache | None


class CallerOptions(_NodeOptions, RunOptions, total=False):
    keys: Iterable[str]
    cost: Mapping[str, float] | None


class Prepared(NamedTuple):
    runner: Runner
    plan: Plan
    costs: tuple[float, ...]  # those of the kernel
    kept: object  # what its identity depends on


class Caller:
    """What `Session.options` returns. It may be kept, and used for any number of calls."""

    def __init__(
        self, state: SessionState, prepared: dict[Hashable, Prepared], options: CallerOptions
    ) -> None:
        if unknown := options.keys() - CallerOptions.__optional_keys__:
            raise ArgumentError(
                f"unknown options {sorted(unknown)}; a kernel's own arguments go in `call(kernel, ...)`"
            )
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self._state, self._prepared = state, prepared
        self._keys, self._cost = checked_keys(given.pop("keys", ())), given.pop("cost", None)
        if self._cost is not None:
            check_cost_names(self._cost, (), has_other_keys=True)
        self._run_options: Any = {
            name: given.pop(name) for name in RunOptions.__optional_keys__ & given.keys()
        }
        check_options(cast(RunOptions, self._run_options))
        self._node_options = given
        # Keys and costs are values of the run, so calls that differ only in those share a plan.
        self._identity = (
            *map(_identity, given.items()),
            bool(self._keys),
            self._cost is not None and tuple(self._cost),
        )

    @overload
    async def call(self, kernel: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, kernel: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    async def call(self, kernel: str, /, *args: Any, **kwargs: Any) -> Any: ...
    async def call(self, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        """As `Session.call`, with these options."""
        self._state.admit()
        name = identity_of(kernel), self._identity, len(args), *kwargs
        runner, plan, costs, _ = self._prepared.get(name) or self._prepare(name, kernel, len(args), kwargs)
        if costs:
            node = plan.steps[0].node
            check_cost_names(dict.fromkeys(node.costs), node.keys + self._keys)
        if self._cost is not None:
            costs = tuple(self._cost.values())
        activation = Activation(plan, (args, kwargs, self._keys, *costs))
        await runner.execute(runner.begin("main", self._run_options), activation.stages())
        return activation.results()[0]

    def _prepare(
        self, name: Hashable, given: AnyKernel, positional: int, keywords: Iterable[str]
    ) -> Prepared:
        kernel = as_kernel(given)
        cost = with_defaults(kernel, {"cost": self._cost}).get("cost") or {}
        options: Any = {**self._node_options, "kwargs": dict.fromkeys(keywords), "cost": {}}
        node = checked_node(kernel, positional, options, _location(kernel))
        check_cost_names(cost, (), has_other_keys=True)
        if self._state.resources.pool is None:
            binding.refuse_pool_nodes([node])
        plan = Plan(frame_of(node, bool(self._keys), costs=tuple(cost)))
        if len(self._prepared) >= _MOST_REMEMBERED:
            del self._prepared[next(iter(self._prepared))]
        kept = given, self._node_options
        self._prepared[name] = Prepared(Runner(self._state, node.name), plan, tuple(cost.values()), kept)
        return self._prepared[name]


def _identity(option: tuple[str, Any]) -> Hashable:
    name, value = option
    try:
        hash(value)
    except TypeError:
        return name, id(value)
    return name, identity_of(value) if name == "fallback" else value


def _location(kernel: Kernel[..., Any]) -> source.Location:
    """A call has no line that added its node, so the kernel's own stands in."""
    code = getattr(kernel.fn, "__code__", None)
    return source.users_line() if code is None else source.Location(code.co_filename, code.co_firstlineno)
