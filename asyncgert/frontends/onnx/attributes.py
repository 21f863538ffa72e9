"""A node's attributes: each must have the type that its operator declares."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnx
from onnx import AttributeProto

from asyncgert.errors import ModelError

# An attribute has a type, and a field for each type, of which it fills the matching one. A field is named
# after its type, as `floats` is after FLOATS, unless it is one of these.
_SHORT = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_TYPES = {_SHORT.get(name, name.lower()): type for name, type in AttributeProto.AttributeType.items() if type}
_FIELDS = {type: field for field, type in _TYPES.items()}


@functools.lru_cache(maxsize=1024)
def declared_types(operator: str, opset: int, domain: str) -> Mapping[str, int]:
    """The type of each attribute of one of ONNX's operators. Other operators declare none."""
    if not onnx.defs.has(operator, opset, domain):
        return {}
    attributes = onnx.defs.get_schema(operator, opset, domain).attributes
    return {name: int(each.type) for name, each in attributes.items()}  # type: ignore[call-overload]


def read_attribute(
    proto: AttributeProto, declared: int | None, what: str, read_tensor: Callable[[Any], Any]
) -> Any:
    """Its value as Python's. `what` names it in errors, and `read_tensor` takes a dense or sparse tensor."""
    filled = {_TYPES[field.name] for field, _ in proto.ListFields() if field.name in _TYPES}
    if proto.type not in _FIELDS or (filled and proto.type not in filled):
        raise ModelError(
            f"{what} is corrupt: its type is {_name(proto.type)}, and it holds "
            f"{' and '.join(map(_name, sorted(filled))) or 'nothing'}. Download or export the model again."
        )
    try:
        value = _value(proto, read_tensor)
    except UnicodeDecodeError:
        raise ModelError(f"{what} is corrupt: it is not UTF-8. Download or export the model again.") from None
    if declared in (None, proto.type) or (isinstance(value, list) and not value):
        return value
    # onnx.helper takes the type from the Python value, so `alpha=1` makes an int where a float belongs.
    match proto.type, declared:
        case AttributeProto.INT, AttributeProto.FLOAT:
            return float(value)
        case AttributeProto.INTS, AttributeProto.FLOATS:
            return [float(item) for item in value]
        case AttributeProto.FLOAT, AttributeProto.INT if value.is_integer():
            return int(value)
        case AttributeProto.FLOATS, AttributeProto.INTS if all(item.is_integer() for item in value):
            return [int(item) for item in value]
    raise ModelError(
        f"{what} must have the type {_name(declared)}, not {_name(proto.type)}. "
        "Correct it, or export the model again."
    )


def _value(proto: AttributeProto, read_tensor: Callable[[Any], Any]) -> Any:
    match proto.type:
        case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
            return read_tensor(getattr(proto, _FIELDS[proto.type]))
        case AttributeProto.STRING:
            return proto.s.decode()
        case AttributeProto.STRINGS:
            return [text.decode() for text in proto.strings]
    value = getattr(proto, _FIELDS[proto.type])
    return list(value) if _name(proto.type).endswith("S") else value


def _name(type: int | None) -> str:
    return str(AttributeProto.AttributeType.Name(type))
