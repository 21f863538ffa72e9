"""A node's attributes: those that its operator sees, and those that are for scheduling."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.compute import Operator
from asyncgert.kernels.tiling import MOST_WORKSPACES

EVENT_IDS = "event_id"  # GE's name, and the only one without a leading `_`

Form = tuple[str, Callable[[Any], bool]]


def is_count(value: Any, least: int = 0) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(of, value))


TEXT: Form = "a string", lambda value: isinstance(value, str)
FLAG: Form = "true or false", lambda value: isinstance(value, Integral | np.bool_) and value in (0, 1)
LEVEL: Form = (
    "true, false or a level from 0 to 2",
    lambda v: isinstance(v, Integral | np.bool_) and v in (0, 1, 2),
)
COUNT: Form = "an integer, 0 or more", is_count
COUNTS: Form = "a list of integers, 0 or more", lambda value: _is_list(value, is_count)
INTEGERS: Form = (
    "a list of integers",
    lambda value: _is_list(
        value.tolist() if isinstance(value, np.ndarray) else value, lambda item: isinstance(item, Integral)
    ),
)
RECORDS: Form = "a list of dicts", lambda value: _is_list(value, lambda item: isinstance(item, dict))
_FORMS: dict[str, Form] = {
    "_stream_label": TEXT,
    "_user_stream_label": TEXT,
    "_compile_info_json": TEXT,
    "_ori_op_para_size": COUNT,
    "_workspace_bytes": (
        f"a list of at most {MOST_WORKSPACES} sizes in bytes, with -1 for one that tiling decides",
        lambda value: _is_list(value, lambda size: is_count(size, -1)) and len(value) <= MOST_WORKSPACES,
    ),
}


def read(node: Operator, name: str, form: Form, default: Any, within: str = "", at: int = 0) -> Any:
    """An attribute of `node`, or a field of the record at an index of the attribute `within`."""
    source: Mapping[str, Any] = node.attrs[within][at] if within else node.attrs
    expected, fits = form
    if name in source and not fits(source[name]):
        what = f"{name!r} in entry {at} of the attribute {within!r}" if within else f"the attribute {name!r}"
        raise ModelError(f"Node {node.name!r}: {what} must be {expected}, not {source[name]!r}.")
    return source.get(name, default)


def check(node: Operator) -> None:
    for name, form in _FORMS.items():
        read(node, name, form, None)


def stream_label(node: Operator) -> str:
    return str(node.attrs.get("_user_stream_label") or node.attrs.get("_stream_label", ""))


def bind(node: Operator) -> tuple[ops.OpSpec, ops.Body]:
    attrs = {name: _snapshot(v) for name, v in node.attrs.items() if name[:1] != "_" and name != EVENT_IDS}
    given = tuple(value is not None for value in node.inputs)
    spec = ops.OpSpec(node.type, node.opset, attrs, given, len(node.outputs), node.domain)
    try:
        return spec, ops.bind(spec)
    except ModelError as error:
        raise ModelError(f"Node {node.name!r}: {error}") from error.__cause__


def _snapshot(attribute: Any) -> Any:
    """Detach an attribute from the model, which may be edited later. Weights are read-only already."""
    if isinstance(attribute, np.ndarray):
        return attribute.copy() if attribute.flags.writeable else attribute
    return list(attribute) if isinstance(attribute, list | tuple) else attribute
