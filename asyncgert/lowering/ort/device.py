"""onnxruntime's bodies for the device: each operator is a stretch of its own, and so still one launch.

A launch needs its outputs' shapes beforehand. The built-in shape rules serve as they are. For the operators
in `_PROBED`, whose shapes do not depend on their values, the rule is to try the operator on made-up values,
once for each new shape. Any other operator takes the fallback path.
"""

from dataclasses import replace
from itertools import repeat
from typing import Any

import numpy as np

from asyncgert import ops
from asyncgert.graph.compute import ComputeGraph, Operator
from asyncgert.lowering import attributes
from asyncgert.lowering.ort import catalog
from asyncgert.lowering.ort.export import Exporter
from asyncgert.lowering.ort.session import is_exchangeable, new_run_options
from asyncgert.lowering.ort.stretch import Setting, Stretch
from asyncgert.lowering.routing import Bodies, reads_only_shape
from asyncgert.ops.registry import device_rule, has_users_rule
from asyncgert.ops.rule import DeviceOperator, DeviceRule, TensorSpec, TilingContext
from asyncgert.ops.spec import Array


class OnnxRuntimeBodies(Bodies):
    def __init__(self, model: ComputeGraph, deterministic: int) -> None:
        self._deterministic = deterministic
        graphs = [model, *(subgraph for node in model.walk() for subgraph in node.subgraphs)]
        self._used = {value for node in model.walk() for value in node.inputs if value}
        self._used.update(output.value for graph in graphs for output in graph.outputs.values())
        # NumPy cannot hand these to onnxruntime, so they go into the session, as 4-bit weights must.
        self._embedded = {
            value: value.data
            for graph in graphs
            for value in graph.constants
            if value.data is not None and not is_exchangeable(value.data.dtype)
        }

    def bind(self, node: Operator) -> tuple[ops.OpSpec, ops.Body]:
        if not self._takes(node):
            return super().bind(node)
        exporter = Exporter(self._embedded, self._used)
        step = exporter.step(node)
        outputs = list(step.proto.output)
        places = {
            name: at for at, name in enumerate(step.proto.input) if name and name not in exporter.weights
        }
        setting = Setting(exporter.weights, {}, catalog.common_opsets([node]), _ONE_THREAD)
        stretch = Stretch([step], list(places), list(filter(None, outputs)), setting)

        def body(*inputs: Any) -> Any:
            results = iter(stretch.run({name: inputs[at] for name, at in places.items()}, _NEVER_STOPPED))
            filled = tuple([next(results) if name else _NOTHING for name in outputs])
            return filled[0] if len(filled) == 1 else filled

        return step.spec, body

    def on_device(self, node: Operator, spec: ops.OpSpec, body: ops.Body) -> DeviceOperator | None:
        if not self._takes(node) or has_users_rule(spec):
            return super().on_device(node, spec, body)
        rule = device_rule(spec)
        if rule is None or not ops.is_supported(spec.type, spec.opset, spec.domain):
            probing = _PROBED.get((spec.domain, spec.type))
            return (
                DeviceOperator(node.name, spec, body, probing) if probing and probing.applies(spec) else None
            )
        # The rule may call the body on stand-ins, which only NumPy's takes without copying them.
        on_numpy = DeviceOperator(node.name, *attributes.bind(node), rule)
        whole = replace(rule, shape=lambda op, *inputs: rule.shape(on_numpy, *inputs), block=None)
        return DeviceOperator(node.name, spec, body, whole)

    def bind_cheap(self, node: Operator, bound: tuple[ops.OpSpec, ops.Body]) -> tuple[ops.OpSpec, ops.Body]:
        """NumPy does these in less time than it takes to call onnxruntime."""
        return attributes.bind(node) if ops.is_supported(node.type, node.opset, node.domain) else bound

    def _takes(self, node: Operator) -> bool:
        if reads_only_shape(node) or not catalog.takes(node):
            return False
        # Only our own blocks can keep the promise of a deterministic level.
        rule = device_rule(attributes.spec_of(node)) if self._deterministic else None
        return rule is None or rule.uses_workspaces != "if deterministic"


_ONE_THREAD = repeat(1)  # a launch runs on the event loop
_NEVER_STOPPED = new_run_options()
_NOTHING = np.empty(0, np.float32)  # for an output that the model leaves out


def _by_trying(op: DeviceOperator, *inputs: Any) -> Any:
    return op.body(*(_stand_in(x) if isinstance(x, TensorSpec) else x for x in inputs))


def _stand_in(spec: TensorSpec) -> Array:
    """Integers may be indices, for which 0 is safest. Floats may be scales, which must not be 0."""
    return np.full(spec.shape, spec.dtype.kind == "f", spec.dtype)


def _product_flops(context: TilingContext) -> int:
    return int(2 * context.inputs[0].shape[-1] * context.outputs[0].size)


def _has_numeric_labels(spec: ops.OpSpec) -> bool:
    return not spec.attrs.get("classlabels_strings")


_PROBED: dict[tuple[str, str], DeviceRule] = {}


def _probe(domain: str, types: str, **rule: Any) -> None:
    for type in types.split():
        _PROBED[domain, type] = DeviceRule(shape=_by_trying, uses_workspaces=False, **rule)


_probe("", "QuantizeLinear DequantizeLinear DynamicQuantizeLinear ConvInteger QLinearConv ConvTranspose")
_probe("", "LayerNormalization SimplifiedLayerNormalization RMSNormalization InstanceNormalization")
_probe("", "GroupNormalization LpNormalization RotaryEmbedding Trilu ArgMax ArgMin DepthToSpace SpaceToDepth")
_probe("", "Elu Selu Celu PRelu HardSigmoid HardSwish Softplus Mish Swish Round Sign IsNaN IsInf Xor")
_probe("", "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Einsum")
_probe("", "MatMulInteger QLinearMatMul", flops=_product_flops)
_probe("", "ReduceL1 ReduceL2 ReduceProd ReduceLogSum ReduceLogSumExp CumSum TopK", value_inputs=[1])
_probe("", "Pad Tile Resize Upsample", value_inputs=[1, 2, 3], takes_any_type=True)
_probe("com.microsoft", "Gelu BiasGelu FastGelu QuickGelu FusedConv QuantizeLinear DequantizeLinear")
_probe("com.microsoft", "SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization")
_probe("com.microsoft", "QEmbedLayerNormalization GatherBlockQuantized RotaryEmbedding NhwcMaxPool CDist")
_probe("com.microsoft", "QLinearAdd QLinearMul QLinearConv QLinearConcat QLinearSigmoid QLinearSoftmax")
_probe("com.microsoft", "QLinearLeakyRelu QLinearWhere QLinearAveragePool QLinearGlobalAveragePool")
_probe("com.microsoft", "Attention QAttention MultiHeadAttention", flops=_product_flops)
_probe("com.microsoft", "FusedMatMul FusedGemm QGemm MatMulNBits MatMulBnb4", flops=_product_flops)
_probe("com.microsoft", "DynamicQuantizeMatMul MatMulIntegerToFloat", flops=_product_flops)
_probe("com.microsoft.nchwc", "Conv MaxPool AveragePool GlobalMaxPool GlobalAveragePool Upsample")
_probe("com.microsoft.nchwc", "ReorderInput ReorderOutput")
_probe("ai.onnx.ml", "Scaler Normalizer Binarizer Imputer LinearRegressor SVMRegressor")
_probe("ai.onnx.ml", "TreeEnsemble TreeEnsembleRegressor")
_probe("ai.onnx.ml", "TreeEnsembleClassifier LinearClassifier SVMClassifier", applies=_has_numeric_labels)
