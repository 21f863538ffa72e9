"""Stand-ins for CUDA and NPU graphs. torch's own `make_graphed_callables` runs on these."""

from __future__ import annotations

import itertools
import warnings
import weakref
from contextlib import ExitStack
from typing import Any, Self

from asyncgert.device import CapturedGraph, Stream
from asyncgert.errors import CaptureError
from asyncgert.frontends.torch import streams
from asyncgert.frontends.torch.recording import Recording
from asyncgert.frontends.torch.simulation import Simulation, active

PoolHandle = tuple[int, int]
_ERROR_MODES = "global", "thread_local", "relaxed"
# Those that follow `stream` in `graph(...)`.
_OPTIONS = {"cuda": ["capture_error_mode"], "npu": ["auto_dispatch_capture", "capture_error_mode"]}
_pool_numbers = itertools.count(1)  # for all checks, as a library may keep a handle in a global


def graph_pool_handle() -> PoolHandle:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return active().stream.is_capturing


class Graph:
    """For `torch.cuda.CUDAGraph` and `torch.npu.NPUGraph`."""

    _stream: Stream  # on which the capture began
    _recording: Recording
    _simulation: Simulation
    _pool: PoolHandle

    def __init__(self, keep_graph: bool = False) -> None:
        self._captured: CapturedGraph | None = None
        self._close: Any = lambda: None
        self._is_capturing = self._has_failed = False
        with active():
            self._name = active().naming.name_or("graph")

    def capture_begin(
        self,
        pool: PoolHandle | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,  # a check always does
        report_shape: bool = True,  # torch_npu's, for its profiler
    ) -> None:
        if not (pool is None or (isinstance(pool, tuple | list) and len(pool) == 2)):
            raise TypeError(
                f"`pool` must come from `graph_pool_handle()` or a graph's `pool()`, not {pool!r}."
            )
        if capture_error_mode not in _ERROR_MODES:
            raise RuntimeError(f"`capture_error_mode` is one of {_ERROR_MODES}, not {capture_error_mode!r}.")
        if self._captured is not None and not self._has_failed:
            raise RuntimeError("This graph has been captured already. Call `reset()` first, or make another.")
        self.reset()
        with (simulation := active()):
            simulation.spares.free_all()
            self._simulation, self._stream = simulation, simulation.stream
            self._pool = (pool[0], pool[1]) if pool and any(pool) else graph_pool_handle()
            captured = self._stream.capture(self._name, simulation.graph_pools.get(self._pool)).__enter__()
            self._captured, simulation.graph_pools[self._pool] = captured, captured.pool
            self._is_capturing, self._has_failed = True, False
            self._recording = Recording(
                simulation.shadows, simulation.shapes_only, simulation.controls.call_count, capture_error_mode
            )
            simulation.recordings[simulation.controls.capture_of(self._stream)] = self._recording
        # It may die in the middle of a device call, so it is closed only when the next one begins.
        self._close = weakref.finalize(self, simulation.dead_graphs.append, captured)

    def capture_end(self) -> None:
        self.end_capture(None)

    def end_capture(self, error: BaseException | None) -> None:
        """`error` is what has cut the capture short, if anything."""
        if not self._is_capturing or self._simulation is not active():
            raise CaptureError("This graph is not being captured. Call `capture_begin()` first.")
        self._is_capturing, self._has_failed = False, True  # until it is known to have ended well
        with (simulation := active()), ExitStack() as ending:
            recording = simulation.recordings.pop(simulation.controls.capture_of(self._stream))
            ending.callback(simulation.aliases.accept, recording.used)
            ending.callback(recording.end)
            ending.push(lambda _, raised, __: self._exit(raised or error))
            if error is None and simulation.stream is not self._stream:
                problem = "a capture ends on another stream than it began on"
                fix = f"make stream {self._stream.name!r} current again first"
                simulation.controls.refuse_in_capture(self._stream, "capture_end", problem, fix)
        self._has_failed = error is not None
        if recording.is_empty and error is None:
            warnings.warn("The graph is empty. Was its work on another stream or device?", stacklevel=3)

    def _exit(self, error: BaseException | None) -> None:
        assert self._captured is not None
        self._captured.__exit__(None, error, None)

    def replay(self) -> None:
        if self._captured is None:
            raise CaptureError("This graph has not been captured. Capture it before calling `replay()`.")
        with (simulation := active()):
            if simulation is not self._simulation:
                simulation.refuse("the replay of a graph of an earlier check", "Capture it in this one.")
            simulation.look_at_aliases(self._recording.used)
            stream = simulation.enqueue_on(simulation.stream_on(self._stream.device.index))
            # The values come first, as they tell which bytes are touched. But a replay that the device will
            # refuse must compute none, and other ranks send theirs only to work that has been enqueued.
            is_refused = self._is_capturing or self._has_failed or stream.is_capturing
            with simulation.random.lent_to(stream.device.index):
                if is_refused or simulation.other_ranks is not None:
                    stream.replay(self._captured)
                    self._recording.replay(simulation.await_values, moves_regions=False)
                else:
                    self._recording.replay(simulation.await_values, moves_regions=True)
                    stream.replay(self._captured)
            simulation.aliases.accept(self._recording.used)
            simulation.has_launched = True
            simulation.catch_up_if_behind()

    def reset(self) -> None:
        if self._is_capturing and self._simulation is Simulation.current:
            raise CaptureError("This graph is being captured. Call `capture_end()` first.")
        self._close()
        self._captured = None

    def pool(self) -> PoolHandle:
        if self._captured is None:
            raise CaptureError("This graph has not been captured, so it has no pool yet.")
        return self._pool

    def instantiate(self) -> None:
        """Nothing needs preparing."""

    def register_generator_state(self, generator: Any) -> None:
        """A replay draws from whichever generators were captured."""

    def enable_debug_mode(self) -> None:
        """It changes only what `debug_dump` can show."""

    def debug_dump(self, *args: Any, **kwargs: Any) -> None:
        active().skip("`debug_dump` of a graph, which wrote no file")

    def update(self, *args: Any, **kwargs: Any) -> None:
        active().refuse("a change to a captured graph", "Capture it anew for the check.")

    raw_cuda_graph = raw_cuda_graph_exec = get_graph_data = update


class AcceleratorGraph(Graph):
    """For `torch.accelerator.Graph`, which captures the current stream in a `with` block."""

    def __init__(
        self, keep_graph: bool = False, *, pool: PoolHandle | None = None, capture_error_mode: str = "default"
    ) -> None:
        super().__init__()
        self.graph_pool, self.capture_error_mode = pool, capture_error_mode

    def capture_begin(self) -> None:  # type: ignore[override]
        mode = self.capture_error_mode
        super().capture_begin(self.graph_pool, "global" if mode == "default" else mode)

    def __enter__(self) -> Self:
        streams.synchronize()
        self.capture_begin()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end_capture(error)


class Capturing:
    """For `torch.cuda.graph` and `torch.npu.graph`: it waits for the device, and captures a side stream."""

    default_capture_stream: Any = None

    def __init__(
        self, cuda_graph: Any = None, pool: Any = None, stream: Any = None, *options: Any, **more: Any
    ) -> None:
        self._graph, self._pool = more.get("npu_graph", cuda_graph), pool
        named = more | dict(zip(_OPTIONS[active().device_type], options, strict=False))
        self.capture_error_mode = named.get("capture_error_mode", "global")
        if not isinstance(self._graph, Graph):
            raise TypeError(f"Expected a graph that was made inside the checked code, not {self._graph!r}.")
        if named.get("auto_dispatch_capture"):
            active().skip("what `auto_dispatch_capture` changes in a graph")
        if stream is None:
            stream = streams.VendorStream.of(active().shared_capture_stream)
        self.capture_stream = stream

    def __enter__(self) -> None:
        streams.synchronize()
        with ExitStack() as stack:
            stack.enter_context(self.capture_stream)
            self._graph.capture_begin(self._pool, capture_error_mode=self.capture_error_mode)
            self._stack = stack.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._stack:
            self._graph.end_capture(error)
