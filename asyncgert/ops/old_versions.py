"""Old versions that the reference lacks or gets wrong, restated as a later version that it gets right."""

import dataclasses
from typing import Any

from asyncgert.ops.reference import Reference
from asyncgert.ops.registry import Adapter, adapter
from asyncgert.ops.spec import OpSpec


def _restated(type: str, opset: int, **attrs: Any) -> Adapter:
    """Run a node as `type` of `opset`, with the attributes that keep its old meaning."""

    def adapt(spec: OpSpec) -> Reference:
        return Reference(dataclasses.replace(spec, type=type, opset=opset, attrs={**attrs, **spec.attrs}))

    return adapt


adapter("Scatter", _restated("ScatterElements", 11), since=9)
adapter("DequantizeLinear", _restated("DequantizeLinear", 19), since=10, until=19)
adapter(
    "RoiAlign",
    _restated("RoiAlign", 16, coordinate_transformation_mode="output_half_pixel"),
    since=10,
    until=16,
)
