"""`lower`, and the checks that come before it."""

from collections import Counter
from collections.abc import Callable

from asyncgert import ops
from asyncgert.errors import MissingExtraError, ModelError
from asyncgert.extras import require_extra
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.execute_graph import ExecuteGraph
from asyncgert.lowering import attributes, passes
from asyncgert.lowering.control import CONTROL_FLOW
from asyncgert.lowering.device import DeviceLowering
from asyncgert.lowering.host import HostLowering
from asyncgert.lowering.launch import DeviceOptions
from asyncgert.lowering.routing import Bodies
from asyncgert.ops.spec import OLDEST_OPSET

_Use = tuple[str, str, int]  # an operator's domain, type and opset

_BACKENDS = "numpy", "onnxruntime"
_MOST_THREADS = 1024
_OPTIONS: dict[str, attributes.Form] = {
    "threads": (
        f"an integer from 1 to {_MOST_THREADS}",
        lambda threads: threads is None or (attributes.is_int(threads, 1) and threads <= _MOST_THREADS),
    ),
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
    backend: str = "numpy",
    threads: int | None = None,
    streams: int = 1,
    trust_shape_on_out_tensor: bool = False,
    deterministic: int = False,
    memcheck: bool = False,
    dump: Callable[[passes.PassDump], object] | None = None,
) -> ExecuteGraph:
    """Return a graph that takes the model's inputs as feeds and gives its outputs. `model` is left unchanged.

    `placement` is "host" or "device". `backend` computes the operators: "numpy" or "onnxruntime". On the
    host, onnxruntime divides an operator among `threads` threads, by default one for each core. `dump` is
    called with the graph before the passes and after each of them. The other options are for the device.

    Raises:
        ModelError: An operator is unknown, or does not fit its inputs, outputs or attributes.
        MissingExtraError: The backend is not installed.
    """
    if not isinstance(model, ComputeGraph):
        raise ModelError(
            f"lower() takes a ComputeGraph, not {type(model).__name__}. Read a model with load_onnx()."
        )
    if placement not in ("host", "device"):
        raise ModelError(f"The placement {placement!r} is not supported. Use 'host' or 'device'.")
    if backend not in _BACKENDS:
        raise ModelError(f"The backend {backend!r} is not supported. Use 'numpy' or 'onnxruntime'.")
    given = threads, streams, trust_shape_on_out_tensor, deterministic, memcheck, dump
    for (name, (expected, fits)), value in zip(_OPTIONS.items(), given, strict=True):
        if not fits(value):
            raise ModelError(f"{name} must be {expected}, not {value!r}.")
    options = DeviceOptions(int(streams), bool(trust_shape_on_out_tensor), int(deterministic), bool(memcheck))
    if placement == "host" and options != DeviceOptions():
        raise ModelError("Streams and the other options are for the device. Pass placement='device' too.")
    if threads is not None and backend != "onnxruntime":
        raise ModelError("Only onnxruntime takes a number of threads. Choose that backend, or leave it out.")
    if placement == "device" and threads not in (None, 1):
        raise ModelError("On the device, each launch is computed by one thread. Leave `threads` out.")
    if backend == "onnxruntime":
        _require_onnxruntime("The backend 'onnxruntime'")
    check_operators(model, backend)
    if placement == "host":
        host = _host_lowering(model, backend, threads)
        return passes.run(host.g, host.outputs(), [passes.hoist_constants], dump)
    for node in model.walk():
        attributes.check(node)
    device = DeviceLowering(model, options, _bodies(model, backend, options))
    chosen = [passes.hoist_constants, passes.zero_copy]
    if options.trust_shape_on_out_tensor:
        chosen.append(passes.trust_out_tensor)
    return passes.run(device.g, device.outputs(), chosen, dump)


def _require_onnxruntime(purpose: str) -> None:
    """Call this before importing anything from `ort/`."""
    require_extra("onnxruntime", purpose)
    require_extra("onnx", purpose)


def _host_lowering(model: ComputeGraph, backend: str, threads: int | None) -> HostLowering:
    if backend == "numpy":
        return HostLowering(model)
    from asyncgert.lowering.ort.host import StretchLowering

    return StretchLowering(model, threads and int(threads))


def _bodies(model: ComputeGraph, backend: str, options: DeviceOptions) -> Bodies:
    if backend == "numpy":
        return Bodies()
    from asyncgert.lowering.ort.device import OnnxRuntimeBodies

    return OnnxRuntimeBodies(model, options.deterministic)


def check_operators(model: ComputeGraph, backend: str = "numpy") -> None:
    """Refuse a model with operators that cannot run on this backend, naming all of them."""
    uses = Counter((node.domain, node.type, node.opset) for node in model.walk())
    missing = sorted(use for use in uses if not _is_supported(*use))
    if not missing:
        return
    theirs, advice = _ask_onnxruntime(missing)
    if backend == "onnxruntime":
        missing, theirs = [use for use in missing if use not in theirs], []
    if not missing:
        return
    listed = ", ".join(
        f"{domain}{domain and '.'}{type} (opset {opset}, {uses[domain, type, opset]}x)"
        for domain, type, opset in missing
    )
    if theirs == missing:
        remedy = "onnxruntime has them: pass backend='onnxruntime' to lower(), or --backend onnxruntime."
    elif any(not domain and opset < OLDEST_OPSET for domain, _, opset in missing):
        remedy = f"Convert it to opset {OLDEST_OPSET} or later with onnx.version_converter."
    else:
        remedy = "Export it with other operators, or register a body for each with asyncgert.ops.operator."
    raise ModelError(f"The model {model.name!r} has unsupported operators: {listed}. {remedy}{advice}")


def _ask_onnxruntime(uses: list[_Use]) -> tuple[list[_Use], str]:
    """Those that it has. If it is not installed and may have some, a sentence that says how to get it."""
    try:
        _require_onnxruntime("The backend 'onnxruntime' may have them, and")
    except MissingExtraError as error:
        may_have = any(
            domain.startswith(("com.microsoft", "ai.onnx.ml")) or not domain for domain, *_ in uses
        )
        return [], f" {error}" if may_have else ""
    from asyncgert.lowering.ort.catalog import schema

    return [
        (domain, type, opset)
        for domain, type, opset in uses
        if (domain or type not in CONTROL_FLOW) and schema(type, opset, domain)
    ], ""


def _is_supported(domain: str, type: str, opset: int) -> bool:
    if not domain and type in CONTROL_FLOW:
        return opset >= CONTROL_FLOW[type].since
    return ops.is_supported(type, opset, domain)
