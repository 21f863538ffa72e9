"""Dataflow graphs of coroutines for asyncio, on the host or on simulated NPU streams."""

from asyncgert.errors import (
    DeadlockError,
    EndOfSequence,
    Error,
    FeedError,
    GraphError,
    KernelError,
    ModelError,
    StateError,
)
from asyncgert.frontends import load_onnx
from asyncgert.graph import LAUNCH, USE_MEMORY, ExecuteGraph, GraphBuilder, Kernel, ValueHolder
from asyncgert.graph.compute import ComputeGraph
from asyncgert.graph.kernel import kernel
from asyncgert.hooks import RunInfo, Subscriber
from asyncgert.lowering import lower
from asyncgert.runtime.executor import Executor
from asyncgert.runtime.scope import current_session, to_thread
from asyncgert.runtime.session import Session

__all__ = [
    "LAUNCH",
    "USE_MEMORY",
    "ComputeGraph",
    "DeadlockError",
    "EndOfSequence",
    "Error",
    "ExecuteGraph",
    "Executor",
    "FeedError",
    "GraphBuilder",
    "GraphError",
    "Kernel",
    "KernelError",
    "ModelError",
    "RunInfo",
    "Session",
    "StateError",
    "Subscriber",
    "ValueHolder",
    "current_session",
    "kernel",
    "load_onnx",
    "lower",
    "to_thread",
]
