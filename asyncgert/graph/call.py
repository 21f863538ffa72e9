"""The arguments and options of one `g.call`, checked and put on its node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from asyncgert.errors import GraphError
from asyncgert.graph.draft import DraftNode, Holder, Placement, ValueHolder
from asyncgert.graph.kernel import AnyKernel, Kernel, KernelOptions, RunsOn, as_kernel, checked_keys
from asyncgert.graph.policy import Policy
from asyncgert.graph.template import contains, cut_out


class CallOptions(KernelOptions, total=False):
    kwargs: Mapping[str, Any] | None
    name: str | None
    keys: Iterable[str | Holder]
    after: Holder | Iterable[Holder]
    runs_on: RunsOn | None
    placement: Placement


def configure(node: DraftNode, kernel: Kernel[..., Any], args: Sequence[Any], options: CallOptions) -> None:
    if unknown := options.keys() - CallOptions.__optional_keys__:
        raise GraphError(f"unknown options {sorted(unknown)}; a kernel's own go in kwargs={{...}}")
    if options.get("placement", "host") not in ("host", "device"):
        raise GraphError(f"placement must be 'host' or 'device', not {options['placement']!r}")
    runs_on = options.get("runs_on")
    node.runs_on = kernel.runs_on if runs_on is None else kernel.checked_runs_on(runs_on)

    kwargs = options.get("kwargs") or {}
    kernel.check_call(len(args), kwargs)
    node.inputs = _arguments(node, args, kwargs)
    node.keys = kernel.keys
    if "keys" in options:
        _add_keys(node, options["keys"])
    for holder in node.inputs:
        node.frame.check_readable(holder)

    if "after" in options:
        after: Any = options["after"]
        for before in [after] if isinstance(after, ValueHolder) or not hasattr(after, "__iter__") else after:
            node.run_after(before)
    if kernel.options or not options.keys().isdisjoint(KernelOptions.__optional_keys__):
        chosen = {**kernel.options, **{key: value for key, value in options.items() if value is not None}}
        node.policy = _policy(cast(KernelOptions, chosen), args, kwargs)


def _policy(options: KernelOptions, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Policy | None:
    timeout, retry, fallback = options.get("timeout"), options.get("retry"), options.get("fallback")
    if timeout is None and retry is None and fallback is None:
        return None
    policy = Policy(timeout, retry, None if fallback is None else _fallback(fallback, args, kwargs))
    policy.check()
    return policy


def _arguments(node: DraftNode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Holder, ...]:
    inputs: list[Holder] = []
    for arg in args:
        if isinstance(arg, ValueHolder):
            inputs.append(arg)
        elif not contains(arg, ValueHolder):
            inputs.append(ValueHolder(node.frame, constant=arg))
    if kwargs or len(inputs) < len(args):
        inputs = []
        node.template = cut_out([list(args), dict(kwargs)], ValueHolder, inputs)
    return tuple(inputs)


def _add_keys(node: DraftNode, keys: Iterable[str | Holder]) -> None:
    if isinstance(keys, str | bytes | ValueHolder) or not isinstance(keys, Iterable):
        raise GraphError(f"keys must be a list; write keys=[{keys!r}]")
    keys = list(keys)
    holders = tuple(key for key in keys if isinstance(key, ValueHolder))
    node.keys = checked_keys([*node.keys, *(key for key in keys if not isinstance(key, ValueHolder))])
    node.inputs += holders
    node.key_inputs = len(holders)


def _fallback(fallback: AnyKernel, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Kernel[..., Any]:
    try:
        kernel = as_kernel(fallback)
        kernel.check_call(1 + len(args), kwargs)
    except GraphError as error:
        raise GraphError(f"its fallback is called as fallback(error, *args, **kwargs), but {error}") from None
    return kernel
