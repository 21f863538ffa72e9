"""`lower`, and the checks that come before it."""

from collections import Counter
from collections.abc import Callable

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.lowering import attributes, passes
from asyncgert.lowering.control import CONTROL_FLOW
from asyncgert.lowering.device import DeviceLowering
from asyncgert.lowering.host import HostLowering
from asyncgert.lowering.launch import DeviceOptions
from asyncgert.ops.spec import OLDEST_OPSET

_OPTIONS: dict[str, attributes.Form] = {
    "streams": ("an integer, 1 or more", lambda streams: attributes.is_int(streams, 1)),
    "trust_shape_on_out_tensor": attributes.FLAG,
    "deterministic": attributes.LEVEL,
    "memcheck": attributes.FLAG,
    "dump": ("a function that takes a PassDump", lambda dump: dump is None or callable(dump)),
}


def lower(
    model: ComputeGraph,
    placement: str = "host",
    *,
    streams: int = 1,
    trust_shape_on_out_tensor: bool = False,
    deterministic: int = False,
    memcheck: bool = False,
    dump: Callable[[passes.PassDump], object] | None = None,
) -> ExecuteGraph:
    """Return a graph that takes the model's inputs as feeds and gives its outputs. `model` is left unchanged.

    `placement` is "host" or "device". All of the options but `dump`, which is called with the graph before
    the passes and after each of them, are for the device.

    Raises:
        ModelError: An operator is unknown, or does not fit its inputs, outputs or attributes.
    """
    if not isinstance(model, ComputeGraph):
        raise ModelError(
            f"lower() takes a ComputeGraph, not {type(model).__name__}. Read a model with load_onnx()."
        )
    if placement not in ("host", "device"):
        raise ModelError(f"The placement {placement!r} is not supported. Use 'host' or 'device'.")
    given = streams, trust_shape_on_out_tensor, deterministic, memcheck, dump
    for (name, (expected, fits)), value in zip(_OPTIONS.items(), given, strict=True):
        if not fits(value):
            raise ModelError(f"{name} must be {expected}, not {value!r}.")
    options = DeviceOptions(int(streams), bool(trust_shape_on_out_tensor), int(deterministic), bool(memcheck))
    if placement == "host" and options != DeviceOptions():
        raise ModelError("Streams and the other options are for the device. Pass placement='device' too.")
    check_operators(model)
    if placement == "host":
        host = HostLowering(model)
        return passes.run(host.g, host.outputs(), [passes.hoist_constants], dump)
    for node in model.walk():
        attributes.check(node)
    device = DeviceLowering(model, options)
    chosen = [passes.hoist_constants, passes.zero_copy]
    if options.trust_shape_on_out_tensor:
        chosen.append(passes.trust_out_tensor)
    return passes.run(device.g, device.outputs(), chosen, dump)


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
