"""Capture scenarios that run both on the "cuda" profile and, where there is one, on a real GPU.

Each is the body of a capture of stream `a`, in which `add` adds one to a cell. Its outcome is "refused", or
else the cell's value after the capture and after two replays.
"""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

import asyncgert as ag
from tests.device import test_cuda_rules as rules
from tests.device.support import increment


class Simulated(rules.Simulated):
    refusal = ag.CaptureError

    def external_event(self):
        return self.device.event(kind="external")

    def add(self, stream):
        stream.launch(increment, writes=[self._cell])

    def capture(self, stream):
        return stream.capture()

    def replay(self, stream, graph):
        stream.replay(graph)

    def synchronize(self, thing):
        asyncio.run((thing or self.device).synchronize())


class Real(rules.Real):
    refusal = RuntimeError

    def __init__(self, torch):
        super().__init__(torch)
        self._cell.add_(0)  # its kernel must not be loaded during a capture
        torch.cuda.synchronize()

    def external_event(self):
        return self._torch.cuda.Event(external=True)

    def add(self, stream):
        with self._torch.cuda.stream(stream):
            self._cell.add_(1)

    @contextmanager
    def capture(self, stream):
        """In the relaxed mode, which the profile follows. A refusal ends the process, so no `finally`."""
        graph = self._torch.cuda.CUDAGraph()
        with self._torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="relaxed")
            yield graph
            graph.capture_end()

    def replay(self, stream, graph):
        with self._torch.cuda.stream(stream):
            graph.replay()

    def synchronize(self, thing):
        (thing or self._torch.cuda).synchronize()


def recorded(gpu, stream, event=None):
    event = event or gpu.event()
    gpu.record(stream, event)
    return event


def follow(gpu, stream, other):
    gpu.wait(stream, recorded(gpu, other))


def fork(gpu, a, b):
    follow(gpu, b, a), gpu.add(b)


def fork_and_join(gpu, a, b):
    fork(gpu, a, b), follow(gpu, a, b)


def wait_for_another_capture(gpu, a, b):
    with gpu.capture(b):
        gpu.add(b), follow(gpu, a, b)


REFUSED = "refused"
# The body, whether `a` is a blocking stream, and the documented outcome.
SCENARIOS = {
    "plain work": (lambda gpu, a, b: None, False, (0, 2)),
    "a fork that is joined": (fork_and_join, False, (0, 4)),
    "a fork that is not joined": (fork, False, REFUSED),
    "work after the join": (lambda gpu, a, b: (fork_and_join(gpu, a, b), gpu.add(b)), False, REFUSED),
    "a stream that never joins": (lambda gpu, a, b: gpu.add(b), False, (1, 3)),
    "synchronising the stream": (lambda gpu, a, b: gpu.synchronize(a), False, REFUSED),
    "querying the stream": (lambda gpu, a, b: a.query(), False, REFUSED),
    "synchronising another stream": (lambda gpu, a, b: gpu.synchronize(b), False, (0, 2)),
    "synchronising the device": (lambda gpu, a, b: gpu.synchronize(None), False, REFUSED),
    "synchronising a captured event": (lambda gpu, a, b: gpu.synchronize(recorded(gpu, a)), False, REFUSED),
    "querying a captured event": (lambda gpu, a, b: recorded(gpu, a).query(), False, REFUSED),
    "waiting for work outside": (lambda gpu, a, b: (gpu.add(b), follow(gpu, a, b)), False, REFUSED),
    "waiting for an external event": (
        lambda gpu, a, b: (gpu.add(b), gpu.wait(a, recorded(gpu, b, gpu.external_event()))),
        False,
        (1, 3),
    ),
    "waiting for another capture": (wait_for_another_capture, False, REFUSED),
    "the default stream beside a blocking one": (lambda gpu, a, b: gpu.add(gpu.default), True, REFUSED),
    "the default stream beside any other": (lambda gpu, a, b: gpu.add(gpu.default), False, (1, 3)),
}


def outcome(gpu, name):
    body, is_blocking, _ = SCENARIOS[name]
    a, b = gpu.stream(is_blocking), gpu.stream()
    try:
        with gpu.capture(a) as graph:
            gpu.add(a)
            body(gpu, a, b)
    except gpu.refusal as error:
        if "captur" not in str(error):  # any other error must not pass for a refusal
            raise
        return REFUSED
    gpu.synchronize(None)
    after_capture = gpu.look(a)
    gpu.replay(a, graph), gpu.replay(b, graph)
    return after_capture, gpu.look(b)


def outcome_in_a_new_process(side, name):
    """CUDA may not get over a failed capture."""
    command = [sys.executable, "-m", __name__, side, name]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_cuda_profile_gives_the_documented_outcome(name):
    assert outcome(Simulated(), name) == SCENARIOS[name][-1]


def test_a_new_process_reports_its_outcome():
    assert outcome_in_a_new_process("simulated", "a fork that is joined") == "(0, 4)"


@pytest.mark.gpu
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_real_gpu_agrees_with_the_cuda_profile(name):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    assert outcome_in_a_new_process("real", name) == str(outcome(Simulated(), name))


if __name__ == "__main__":
    side, name = sys.argv[1:]
    print(outcome(Real(__import__("torch")) if side == "real" else Simulated(), name), flush=True)
    os._exit(0)  # without the destructors, which may abort during a capture that was left open
