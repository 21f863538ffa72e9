"""The options of one `g.call`, checked and put on its node."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftNode, ValueHolder
from asyncgert.graph.kernel import Kernel, KernelOptions, RunsOn, checked_keys
from asyncgert.graph.policy import policy_of


class CallOptions(KernelOptions, total=False):
    kwargs: Mapping[str, Any] | None
    name: str | None
    keys: Iterable[str | ValueHolder]
    after: ValueHolder | Iterable[ValueHolder]
    runs_on: RunsOn | None


def configure(node: DraftNode, kernel: Kernel[..., Any], args: Sequence[Any], options: CallOptions) -> None:
    if unknown := options.keys() - CallOptions.__optional_keys__:
        raise GraphError(f"unknown options {sorted(unknown)}; a kernel's own go in kwargs={{...}}")
    runs_on = options.get("runs_on")
    node.runs_on = kernel.runs_on if runs_on is None else kernel.checked_runs_on(runs_on)
    if kernel.options or not options.keys().isdisjoint(KernelOptions.__optional_keys__):
        # The call's options override the kernel's, and None means "not given".
        given = [*kernel.options.items(), *options.items()]
        chosen: Any = {key: value for key, value in given if value is not None}
        node.policy = policy_of(chosen)
        _set_placements(node, chosen)
        for parameter in node.expects or ():
            kernel.check_expects(parameter)
    node.set_arguments(args, options.get("kwargs") or {})
    node.keys = kernel.keys
    if "keys" in options:
        _add_keys(node, options["keys"])
    if "after" in options:
        after: Any = options["after"]
        for before in [after] if isinstance(after, ValueHolder) or not hasattr(after, "__iter__") else after:
            node.run_after(before)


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
    holders = tuple(key for key in keys if isinstance(key, ValueHolder))
    node.keys = checked_keys([*node.keys, *(key for key in keys if not isinstance(key, ValueHolder))])
    for holder in holders:
        node.frame.check_readable(holder)
    node.inputs += holders
    node.key_inputs = len(holders)
