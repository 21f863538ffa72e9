"""A node's attributes: those that its operator sees, and those that are for scheduling."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from asyncgert import ops
from asyncgert.arguments import is_count
from asyncgert.errors import ModelError
from asyncgert.graph.compute import Operator
from asyncgert.kernels.tiling import MOST_WORKSPACES

EVENT_IDS = "event_id"  # GE's name. It is the only scheduling attribute without a leading `_`
UNNAMED_OUTPUTS = "_unnamed_outputs"  # the positions of the optional outputs that a file leaves out

Form = tuple[str, Callable[[Any], bool]]  # what a value must be, in words and as a test


def is_int(value: Any, least: int = 0) -> bool:
    """True is refused, since in an attribute or an option it is surely meant as a flag."""
    return is_count(value, least) and not isinstance(value, bool)


def _is_list(value: Any, of: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(of, value))


def _is_level(value: Any, highest: int) -> bool:
    return isinstance(value, Integral | np.bool_) and 0 <= int(value) <= highest


def _are_integers(value: Any) -> bool:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return _is_list(items, lambda item: isinstance(item, Integral))


TEXT: Form = "a string", lambda value: isinstance(value, str)
FLAG: Form = "true or false", lambda value: _is_level(value, 1)
LEVEL: Form = "true, false or a level from 0 to 2", lambda value: _is_level(value, 2)
COUNT: Form = "an integer, 0 or more", is_int
COUNTS: Form = "a list of integers, 0 or more", lambda value: _is_list(value, is_int)
INTEGERS: Form = "a list of integers", _are_integers
RECORDS: Form = "a list of dicts", lambda value: _is_list(value, lambda item: isinstance(item, dict))
_FORMS: dict[str, Form] = {
    "_stream_label": TEXT,
    "_user_stream_label": TEXT,
    "_compile_info_json": TEXT,
    "_ori_op_para_size": COUNT,
    "_workspace_bytes": (
        f"a list of at most {MOST_WORKSPACES} sizes in bytes, with -1 for one that tiling decides",
        lambda value: _is_list(value, lambda size: is_int(size, -1)) and len(value) <= MOST_WORKSPACES,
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


def spec_of(node: Operator) -> ops.OpSpec:
    attrs = {name: _snapshot(v) for name, v in node.attrs.items() if name[:1] != "_" and name != EVENT_IDS}
    given = tuple(value is not None for value in node.inputs)
    return ops.OpSpec(node.type, node.opset, attrs, given, len(node.outputs), node.domain)


def bind(node: Operator) -> tuple[ops.OpSpec, ops.Body]:
    """The function that computes this node, with its attributes filled in."""
    spec = spec_of(node)
    try:
        return spec, ops.bind(spec)
    except ModelError as error:
        raise about(node, error) from error.__cause__


def about(node: Operator, error: ModelError) -> ModelError:
    return ModelError(f"Node {node.name!r}: {error}")


def _snapshot(attribute: Any) -> Any:
    """Detach an attribute from the model, which may be edited later. Weights are read-only already."""
    if isinstance(attribute, np.ndarray):
        return attribute.copy() if attribute.flags.writeable else attribute
    return list(attribute) if isinstance(attribute, list | tuple) else attribute
