"""The public names. `asyncgert` itself loads them on first use."""

from asyncgert.device import Buffer, Device, DeviceProfile, Event, HostBuffer, Lease, Notify, Stream
from asyncgert.errors import (
    ArgumentError,
    DeadlockError,
    DeviceArgumentError,
    DeviceError,
    EndOfSequence,
    Error,
    ExhaustedError,
    FeedError,
    GraphError,
    GraphWarning,
    InputError,
    KernelError,
    MissingExtraError,
    ModelError,
    ScenarioError,
    ScheduleError,
    StateError,
    TraceError,
    UnsupportedError,
)
from asyncgert.explorer import explore, replay
from asyncgert.frontends.onnx.loader import load_onnx
from asyncgert.frontends.torch import check_torch, torch_launch
from asyncgert.graph import LAUNCH, USE_MEMORY, ExecuteGraph, GraphBuilder, Kernel, Retry, ValueHolder
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.kernel import kernel
from asyncgert.hooks import Execution, Observer, RunInfo, Subscriber
from asyncgert.lowering import lower
from asyncgert.ordering.findings import Finding, Report
from asyncgert.runtime.executor import Executor
from asyncgert.runtime.in_kernel import current_session, span, to_thread
from asyncgert.runtime.session import Session
from asyncgert.runtime.snapshot import Snapshot
from asyncgert.trace import OpenTelemetrySubscriber, Span, Trace, TracedRun

__all__ = [
    "LAUNCH",
    "USE_MEMORY",
    "ArgumentError",
    "Buffer",
    "ComputeGraph",
    "DeadlockError",
    "Device",
    "DeviceArgumentError",
    "DeviceError",
    "DeviceProfile",
    "EndOfSequence",
    "Error",
    "Event",
    "ExecuteGraph",
    "Execution",
    "Executor",
    "ExhaustedError",
    "FeedError",
    "Finding",
    "GraphBuilder",
    "GraphError",
    "GraphWarning",
    "HostBuffer",
    "InputError",
    "Kernel",
    "KernelError",
    "Lease",
    "MissingExtraError",
    "ModelError",
    "Notify",
    "Observer",
    "OpenTelemetrySubscriber",
    "Report",
    "Retry",
    "RunInfo",
    "ScenarioError",
    "ScheduleError",
    "Session",
    "Snapshot",
    "Span",
    "StateError",
    "Stream",
    "Subscriber",
    "Trace",
    "TraceError",
    "TracedRun",
    "UnsupportedError",
    "ValueHolder",
    "check_torch",
    "current_session",
    "explore",
    "kernel",
    "load_onnx",
    "lower",
    "replay",
    "span",
    "to_thread",
    "torch_launch",
]
