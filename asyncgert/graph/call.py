"""The options of one `g.call`, checked and put on its node."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncgert.arguments import checked_count, is_amount
from asyncgert.errors import GraphError
from asyncgert.graph.costs import check_cost_names
from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.frame import MISSING, FlowOptions
from asyncgert.graph.kernel import Kernel, KernelOptions, RunsOn, checked_keys
from asyncgert.graph.policy import policy_of
from asyncgert.graph.sharing import Batch, Cache, check_cacheable


class CallOptions(KernelOptions, total=False):
    kwargs: Mapping[str, Any] | None
    name: str | None
    keys: Iterable[str | ValueHolder]
    after: ValueHolder | Iterable[ValueHolder]
    runs_on: RunsOn | None


def configure(node: DraftNode, kernel: Kernel[..., Any], args: Sequence[Any], options: CallOptions) -> None:
    if unknown := options.keys() - CallOptions.__optional_keys__:
        raise GraphError(f"unknown options {sorted(unknown)}; a kernel's own go in kwargs={{...}}")
    runs_on, cost = options.get("runs_on"), None
    node.runs_on = kernel.runs_on if runs_on is None else kernel.checked_runs_on(runs_on)
    if kernel.options or not options.keys().isdisjoint(KernelOptions.__optional_keys__):
        chosen = with_defaults(kernel, options)
        node.policy, cost = policy_of(chosen), chosen.get("cost")
        _set_sharing(node, kernel, chosen)
        _set_placements(node, chosen)
        for parameter in node.expects or ():
            kernel.check_expects(parameter)
    if node.flow is not None:
        _check_producer(node, kernel, node.flow, runs_on)
    node.set_arguments(args, options.get("kwargs") or {})
    node.keys = kernel.keys
    if "keys" in options:
        _add_keys(node, options["keys"])
    if cost is not None:
        _add_costs(node, cost)
    if "after" in options:
        after: Any = options["after"]
        for before in [after] if isinstance(after, ValueHolder) or not hasattr(after, "__iter__") else after:
            node.run_after(before)


def with_defaults(kernel: Kernel[..., Any], options: Mapping[str, Any]) -> Any:
    """The call's options override the kernel's, and None means "not given"."""
    return {key: value for key, value in [*kernel.options.items(), *options.items()] if value is not None}


def generator_kind(fn: Any) -> str | None:
    """Whether a generator function, perhaps decorated, is "async" or "plain". None for any other."""
    for each in fn, inspect.unwrap(fn), type(fn).__call__:
        if inspect.isasyncgenfunction(each):
            return "async"
        if inspect.isgeneratorfunction(each):
            return "plain"
    return None


def _check_producer(
    node: DraftNode, kernel: Kernel[..., Any], flow: FlowOptions, given: RunsOn | None
) -> None:
    checked_count(flow.buffer, "buffer", GraphError)
    if not (flow.max_pause in (None, math.inf) or is_amount(flow.max_pause)):
        raise GraphError(f"max_pause must be zero or more seconds, or None, not {flow.max_pause!r}")
    if (kind := generator_kind(kernel.fn)) is None:
        raise GraphError(f"g.produce takes a generator function; give {kernel.type} a `yield`, or use g.call")
    if node.runs_on == "pool" or (kind == "async" and given not in (None, "loop")):
        raise GraphError(f"this generator cannot run on {node.runs_on!r}; drop runs_on")
    if node.policy and node.policy.fallback and node.policy.fallback.runs_on == "pool":
        raise GraphError("a generator's fallback cannot run on 'pool'; drop its runs_on")
    if kind == "async":
        node.runs_on = "loop"


def _set_sharing(node: DraftNode, kernel: Kernel[..., Any], options: KernelOptions) -> None:
    node.batch, node.cache = options.get("batch"), options.get("cache")
    if not isinstance(node.batch, Batch | None):
        raise GraphError(f"batch must be an ag.Batch(size), not {node.batch!r}")
    if not isinstance(node.cache, Cache | None):
        raise GraphError(f"cache must be an ag.Cache(store), not {type(node.cache).__name__}")
    if node.batch or node.cache:
        if node.is_guarder:
            raise GraphError("a guarder must run once for each resource; drop its batch and cache")
        if node.flow is not None or generator_kind(kernel.fn):
            raise GraphError("a generator cannot have a batch or a cache; drop them, or return a list")
    if node.cache:
        check_cacheable(node.cache, kernel.fn)


def _set_placements(node: DraftNode, options: KernelOptions) -> None:
    node.placement, node.expects = options.get("placement"), options.get("expects")
    if not isinstance(node.expects, Mapping | None):
        raise GraphError(f"expects must be a dict such as {{'parameter': 'device'}}, not {node.expects!r}")
    for placement in options.get("placement", "host"), *(node.expects or {}).values():
        if placement not in ("host", "device"):
            raise GraphError(f"placement must be 'host' or 'device', not {placement!r}")


def _add_keys(node: DraftNode, keys: Iterable[str | ValueHolder]) -> None:
    if isinstance(keys, str | bytes | ValueHolder) or not isinstance(keys, Iterable):
        raise GraphError(f"keys must be a list; write keys=[{keys!r}]")
    keys = list(keys)
    node.keys = checked_keys([*node.keys, *(key for key in keys if not isinstance(key, ValueHolder))])
    _add_key_inputs(node, [key for key in keys if isinstance(key, ValueHolder)])


def _add_costs(node: DraftNode, cost: Mapping[str, Any]) -> None:
    check_cost_names(cost, node.keys, has_other_keys=node.key_inputs > 0)
    holders = [
        n if isinstance(n, ValueHolder) else ValueHolder(node.frame, constant=n) for n in cost.values()
    ]
    for units in [holder.constant for holder in holders]:
        if units is MISSING and node.batch:
            raise GraphError("a batch's cost is for all of its members; give a number, and not a holder")
        if units is not MISSING and not is_amount(units):
            raise GraphError(f"a cost must be zero or more units, not {units!r}")
    node.costs = tuple(cost)
    _add_key_inputs(node, holders)


def _add_key_inputs(node: DraftNode, holders: list[ValueHolder]) -> None:
    for holder in holders:
        node.frame.check_readable(holder)
    node.inputs += tuple(holders)
    node.key_inputs += len(holders)
