"""`lower`, and the checks that come before it."""

from collections import Counter

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.lowering.control import CONTROL_FLOW
from asyncgert.lowering.host import HostLowering
from asyncgert.ops.spec import OLDEST_OPSET


def lower(model: ComputeGraph, placement: str = "host") -> ExecuteGraph:
    """Return a graph that takes the model's inputs as feeds and gives its outputs. `model` is left unchanged.

    Raises:
        ModelError: An operator is unknown, or does not fit its inputs, outputs or attributes.
    """
    if not isinstance(model, ComputeGraph):
        raise ModelError(
            f"lower() takes a ComputeGraph, not {type(model).__name__}. Read a model with load_onnx()."
        )
    if placement != "host":
        raise ModelError(f"The placement {placement!r} is not supported. Use 'host'.")
    check_operators(model)
    return HostLowering(model.name).build(model)


def check_operators(model: ComputeGraph) -> None:
    """Refuse a model with operators that cannot run, naming all of them."""
    uses = Counter((node.domain, node.type, node.opset) for node in model.walk())
    missing = sorted(use for use in uses if not _is_supported(*use))
    if not missing:
        return
    listed = ", ".join(
        f"{domain}{domain and '.'}{type} (opset {opset}, {uses[domain, type, opset]}x)"
        for domain, type, opset in missing
    )
    if any(not domain and opset < OLDEST_OPSET for domain, _, opset in missing):
        remedy = f"Convert it to opset {OLDEST_OPSET} or later with onnx.version_converter."
    else:
        remedy = "Export it with other operators, or register a body for each with asyncgert.ops.operator."
    raise ModelError(f"The model {model.name!r} has unsupported operators: {listed}. {remedy}")


def _is_supported(domain: str, type: str, opset: int) -> bool:
    if not domain and type in CONTROL_FLOW:
        return opset >= CONTROL_FLOW[type].since
    return ops.is_supported(type, opset, domain)
