"""Running one operator through `onnx.reference`. onnx is an extra, so it is imported on first use."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

import numpy as np

from asyncgert.errors import ModelError
from asyncgert.extras import require_extra
from asyncgert.ops.spec import OLDEST_OPSET, OpSpec

if TYPE_CHECKING:
    from onnx import AttributeProto, GraphProto
    from onnx.defs import OpSchema
    from onnx.reference import ReferenceEvaluator

_PACKAGES = {
    "": "onnx.reference.ops",
    "ai.onnx.ml": "onnx.reference.ops.aionnxml",
    "ai.onnx.preview": "onnx.reference.ops.aionnx_preview",
    "ai.onnx.preview.training": "onnx.reference.ops.aionnx_preview_training",
}


@functools.lru_cache(maxsize=4096)
def implements(type: str, opset: int, domain: str) -> bool:
    if domain not in _PACKAGES or (not domain and opset < OLDEST_OPSET):
        return False
    require_extra("onnx", f"{type} has no NumPy body, so it")
    import onnx
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import RuntimeContextError

    if not onnx.defs.has(type, opset, domain):
        return False
    package = importlib.import_module(_PACKAGES[domain])
    try:
        package.load_op(domain, type, opset, **({} if domain else {"evaluator_cls": ReferenceEvaluator}))
    except RuntimeContextError:  # its body is built once the input types are known
        return True
    except (RuntimeError, ValueError):
        return False
    return True


class Reference:
    """A body that evaluates a graph of one node. Given a bare node, the reference would ignore the opset."""

    def __init__(self, spec: OpSpec) -> None:
        require_extra("onnx", f"A {spec.type} with these inputs and attributes has no NumPy body, so it")
        import onnx

        self._opsets = {"": onnx.defs.onnx_opset_version(), spec.domain: spec.opset}
        self._inputs = [f"input_{index}" if given else "" for index, given in enumerate(spec.inputs)]
        self._graph = _one_node_graph(spec, self._inputs)
        # Some of the reference's operators keep state while they run, so overlapping calls never share one.
        try:
            self._idle = [self._new_evaluator()]
        except Exception as error:
            raise ModelError(f"onnx.reference cannot run this {spec.type}: {error}") from error

    def __call__(self, *inputs: Any) -> Any:
        try:
            evaluator = self._idle.pop()
        except IndexError:
            evaluator = self._new_evaluator()
        with np.errstate(all="ignore"):
            results = evaluator.run(None, dict(zip(self._inputs, inputs, strict=True)))
        self._idle.append(evaluator)
        tidy = tuple(map(_tidy, results))
        return tidy[0] if len(tidy) == 1 else tidy

    def _new_evaluator(self) -> ReferenceEvaluator:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self._graph, opsets=self._opsets)


def _tidy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return np.asarray(value, object if value.dtype.kind == "U" else None)
    return value


def _one_node_graph(spec: OpSpec, inputs: list[str]) -> GraphProto:
    from onnx import defs, helper

    if not defs.has(spec.type, spec.opset, spec.domain):
        raise ModelError(f"{spec.type} does not take these inputs, outputs and attributes.")
    schema = defs.get_schema(spec.type, spec.opset, spec.domain)
    check_spec(spec, schema)
    outputs = [f"output_{index}" for index in range(spec.outputs)]
    node = helper.make_node(spec.type, inputs, outputs, domain=spec.domain)
    node.attribute.extend(make_attribute(name, value, schema) for name, value in spec.attrs.items())
    return helper.make_graph([node], spec.type, [], [helper.make_empty_tensor_value_info(o) for o in outputs])


def check_spec(spec: OpSpec, schema: OpSchema) -> None:
    what = f"{spec.type} of opset {spec.opset}"
    for kind, count, least, most in (
        ("inputs", len(spec.inputs), schema.min_input, schema.max_input),
        ("outputs", spec.outputs, schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ModelError(f"{what} cannot have {count} {kind}: it has {bound}.")
    for formal, given in zip(schema.inputs, spec.inputs, strict=False):
        if not given and formal.option == schema.FormalParameterOption.Single:
            raise ModelError(f"{what} needs its input {formal.name!r}.")
    if unknown := sorted(spec.attrs.keys() - schema.attributes.keys()):
        known = ", ".join(sorted(schema.attributes)) or "none"
        raise ModelError(f"{what} has no attribute {unknown[0]!r}. Its attributes are: {known}.")
    for name, attribute in schema.attributes.items():
        if attribute.required and name not in spec.attrs:
            raise ModelError(f"{what} needs the attribute {name!r}.")


def make_attribute(name: str, value: Any, schema: OpSchema) -> AttributeProto:
    from onnx import AttributeProto, helper, numpy_helper

    kind = int(schema.attributes[name].type)  # type: ignore[call-overload]
    try:
        if kind == AttributeProto.TENSOR:
            value = numpy_helper.from_array(np.asarray(value))
        elif kind == AttributeProto.FLOAT:
            value = float(value)
        return helper.make_attribute(name, value, attr_type=kind)
    except (TypeError, ValueError) as error:
        expected = AttributeProto.AttributeType.Name(kind).lower()
        raise ModelError(
            f"The attribute {name!r} of {schema.name} must be {expected}, not {value!r}."
        ) from error
