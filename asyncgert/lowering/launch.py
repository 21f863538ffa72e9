"""The kernels of one operator on the device.

    InferShape -+- CalcTensorSizeFromShape - AllocMemory ---+- LaunchKernelWithHandle
                +- Tiling ------------------ AllocBatchHbm -+

Init gets a node for each of the two caches: FindInferShapeFunc for InferShape's, and TilingParse for
Tiling's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from asyncgert.graph.builder import GraphBuilder
from asyncgert.graph.compute import Operator
from asyncgert.graph.draft import ValueHolder
from asyncgert.ops.rule import DeviceOperator


@dataclass(frozen=True)
class DeviceOptions:
    streams: int = 1
    trust_shape_on_out_tensor: bool = False
    deterministic: int = 0  # the level
    memcheck: bool = False


def add_infer_shape(
    g: GraphBuilder, op: DeviceOperator, inputs: Sequence[ValueHolder]
) -> Sequence[ValueHolder]:
    with g.init():
        function = g.call("FindInferShapeFunc", op)
    return g.call("InferShape", function, *inputs, outputs=0).append_outputs(op.spec.outputs)


def add_launch(
    g: GraphBuilder,
    node: Operator,
    op: DeviceOperator,
    specs: Sequence[ValueHolder],
    inputs: Sequence[ValueHolder],
    stream: ValueHolder,
    events: Sequence[ValueHolder],
    options: DeviceOptions,
) -> tuple[list[ValueHolder], ValueHolder, ValueHolder]:
    """Returns the outputs' buffers, the tiling and the launch.

    `specs` are of the inputs and then the outputs, and `inputs` are the buffers to read.
    """
    outputs = []
    for spec, value in zip(specs[len(node.inputs) :], node.outputs, strict=True):
        size = g.call("CalcTensorSizeFromShape", spec)
        outputs.append(g.call("AllocMemory", stream, size, "uint8", value.name))
    compiled = tuple(node.attrs.get("_workspace_bytes", ()))
    compile_info = node.attrs.get("_compile_info_json")
    with g.init():
        tiler = g.call("TilingParse", op, g.device(), compile_info, options.deterministic)

    def finish(kernel: str, args: ValueHolder, has_workspaces: bool) -> ValueHolder:
        if has_workspaces and compiled:
            args = g.call("TilingAppendWorkspace", args, compiled)
        if options.memcheck:
            args = g.call("TilingAppendDfxInfo", args, node.attrs.get("_ori_op_para_size", 0))
        workspaces: Any = ()
        if has_workspaces:
            # After the outputs, whose allocations are the first of the operator's kernels on its stream.
            workspaces = g.call("AllocBatchHbm", stream, args, after=outputs)
            g.guard(workspaces, "FreeBatchHbm")
        return g.call(kernel, stream, args, workspaces, tuple(events), *inputs, *outputs)

    uses = op.rule.uses_workspaces
    may_ask = options.deterministic if uses == "if deterministic" else uses
    has_workspaces = bool(compiled or (op.rule.tiling and may_ask))
    if not op.rule.fallible:
        args = g.call("Tiling", tiler, *specs)
        return outputs, args, finish("LaunchKernelWithHandle", args, has_workspaces)
    args, failed = g.call("FallibleTiling", tiler, *specs, outputs=2)
    branch = g.cond(
        failed,
        lambda: finish("AicpuLaunchKernel", args, False),
        lambda: finish("LaunchKernelWithHandle", args, has_workspaces),
    )
    return outputs, args, branch
