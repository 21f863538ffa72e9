"""The operator registry, and the choice between a NumPy body and the reference.

A *body* computes an operator on arrays. `bind` picks the newest registration that covers a node's type and
opset, and fills in the node's attributes. Whatever a body does not cover goes to onnx's reference. `bind`
sends a node there if it does not fit the body's signature, and a run does if the body returns NotImplemented.
"""

import contextvars
import functools
import inspect
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from asyncgert.errors import ModelError
from asyncgert.ops import reference
from asyncgert.ops.legacy_tiling import LegacyTiling, adapted
from asyncgert.ops.rule import DeviceRule
from asyncgert.ops.spec import OLDEST_OPSET, Body, OpSpec

F = TypeVar("F", bound=Body)
Adapter = Callable[[OpSpec], Body]

_RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


# ONNX has no warnings for overflow or NaN. NumPy keeps that setting in a context variable, and a copy of this
# context costs a tenth of `np.errstate`, which would double the time of a small operator.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")

# That of every bound body. Working it out for each node would take an eighth of lowering's time.
_ANY_INPUTS = inspect.signature(lambda *inputs: None)


@dataclass(frozen=True)
class _Definition:
    adapt: Adapter
    since: int
    until: float


_definitions: dict[tuple[str, str], list[_Definition]] = {}
_device_rules: dict[tuple[str, str], DeviceRule] = {}
_built_in: dict[int, object] = {}  # our own definitions and rules, by id; holding them keeps that from reuse


def adapter(type: str, adapt: Adapter, *, since: int, until: int | None = None, domain: str = "") -> None:
    """Have `adapt` make the bodies for the opsets from `since` up to, but not including, `until`."""
    _definitions.setdefault((domain, type), []).insert(0, _Definition(adapt, since, until or math.inf))
    _device_rules.pop((domain, type), None)  # it described another body


def operator(
    type: str, *, since: int | None = None, until: int | None = None, domain: str = ""
) -> Callable[[F], F]:
    """Register a NumPy body for the opsets from `since` up to, but not including, `until`.

    The body gets inputs by position and attributes by keyword, and changes neither. If it has a keyword
    `outputs`, that is their number, and it may return a tuple. It returns NotImplemented to leave a case to
    the reference, which also gets any node that does not fit its signature. It runs with NumPy's
    warnings off, and without the caller's context variables.
    """

    def register(body: F) -> F:
        adapt = functools.partial(_bind_numpy, body, inspect.signature(body))
        adapter(type, adapt, since=since or (1 if domain else OLDEST_OPSET), until=until, domain=domain)
        return body

    return register


def on_device(
    type: str,
    *,
    domain: str = "",
    tiling_v3: LegacyTiling | None = None,
    tiling_v4: LegacyTiling | None = None,
    **rule: Any,
) -> None:
    """Let the device launch an operator whose body is registered. `rule` has the fields of a DeviceRule."""
    if (domain, type) not in _definitions:
        raise ModelError(f"{type!r} has no body yet. Register one with asyncgert.ops.operator first.")
    for name in ("shape", "applies", "flops", "tiling", "parse", "block", "launch", "cache_key"):
        function = rule.get(name)
        if inspect.iscoroutinefunction(function) or not (function is None or callable(function)):
            raise ModelError(f"The {name!r} of {type!r} must be a plain function (`def`), not {function!r}.")
    if (legacy := tiling_v4 or tiling_v3) and not rule.get("tiling"):
        rule |= adapted(legacy)
    _device_rules[domain, type] = DeviceRule(**rule)


def device_rule(spec: OpSpec) -> DeviceRule | None:
    rule = _device_rules.get((spec.domain, spec.type))
    return rule if rule and rule.applies(spec) else None


def end_built_ins() -> None:
    """Whatever is registered from now on is the user's, and so comes before any backend's."""
    ours = (*itertools.chain(*_definitions.values()), *_device_rules.values())
    _built_in.update((id(each), each) for each in ours)


def has_users_body(type: str, opset: int, domain: str = "") -> bool:
    definition = _find(type, opset, domain)
    return definition is not None and id(definition) not in _built_in


def has_users_rule(spec: OpSpec) -> bool:
    rule = _device_rules.get((spec.domain, spec.type))
    return rule is not None and id(rule) not in _built_in


def quietly(function: Body, *args: Any) -> Any:
    """Call `function` as bodies are called, with NumPy's warnings off."""
    return _QUIET.copy().run(function, *args)


def is_supported(type: str, opset: int, domain: str = "") -> bool:
    return _find(type, opset, domain) is not None or reference.implements(type, opset, domain)


def is_random(spec: OpSpec) -> bool:
    """Whether equal inputs may give different results. Dropout is random if it can be told to train."""
    return spec.type in _RANDOM or (spec.type == "Dropout" and any(spec.inputs[2:]))


def bind(spec: OpSpec) -> Body:
    """Return a thread-safe function from the inputs to the output, or to a tuple of `spec.outputs` of them.

    Raises:
        ModelError: The inputs, outputs or attributes do not fit the operator.
    """
    definition = _find(spec.type, spec.opset, spec.domain)
    return definition.adapt(spec) if definition else reference.Reference(spec)


def _bind_numpy(function: Body, signature: inspect.Signature, spec: OpSpec) -> Body:
    keywords = _keywords(signature, spec)
    if keywords is None:
        return reference.Reference(spec)
    body = functools.partial(function, **keywords) if keywords else function
    fallback = functools.cache(lambda: reference.Reference(spec))
    outputs = spec.outputs

    def run(*inputs: Any) -> Any:
        result = _QUIET.copy().run(body, *inputs)
        if type(result) is np.ndarray:
            return result
        if result is NotImplemented:
            return fallback()(*inputs)
        if isinstance(result, tuple):
            return _unscalar(result[0]) if outputs == 1 else tuple(map(_unscalar, result[:outputs]))
        return _unscalar(result)

    run.__signature__ = _ANY_INPUTS  # type: ignore[attr-defined]
    return run


def _unscalar(value: Any) -> Any:
    """NumPy turns results of rank 0 into scalars."""
    return np.asarray(value) if isinstance(value, np.generic) else value


def _find(type: str, opset: int, domain: str) -> _Definition | None:
    return next((d for d in _definitions.get((domain, type), ()) if d.since <= opset < d.until), None)


def _keywords(signature: inspect.Signature, spec: OpSpec) -> dict[str, Any] | None:
    """Return the keyword arguments for a body, or None if it cannot take this node."""
    keywords = dict(spec.attrs)
    if "outputs" in signature.parameters:
        keywords["outputs"] = spec.outputs
    elif spec.outputs != 1:
        return None
    try:  # `spec.inputs` stand in for the inputs, with False for one that is left out
        arguments = signature.bind(*spec.inputs, **keywords).arguments
    except TypeError:
        return None
    required = (
        name for name, p in signature.parameters.items() if p.default is p.empty and name not in keywords
    )
    return None if any(arguments.get(name) is False for name in required) else keywords
