"""The same random program in PyTorch and straight on the device, where every result is a new allocation."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncgert as ag

STEPS = st.tuples(
    st.sampled_from(["neg", "neg", "neg", "neg", "empty", "fill", "mark", "wait", "wait", "synchronize"]),
    st.sampled_from([0, 0, 0, 1]),  # the stream
    st.integers(0, 2),  # the variable that is read
    st.integers(0, 2),  # the one that is assigned or written
)


def in_torch(steps):
    streams = [torch.cuda.current_stream(), torch.cuda.Stream()]
    variables = [torch.zeros(4, device="cuda") for _ in range(3)]
    torch.cuda.synchronize()
    for kind, index, source, target in steps:
        with streams[index] as stream:
            if kind == "neg":
                variables[target] = -variables[source]
            elif kind == "empty":
                variables[target] = torch.empty(4, device="cuda")
            elif kind == "fill":
                variables[target].fill_(1)
            elif kind == "mark":
                variables[target].record_stream(stream)
            elif kind == "wait":
                stream.wait_stream(streams[1 - index])
            else:
                stream.synchronize()


def on_the_device(steps):
    device = ag.Device("cuda", check=True)
    streams = [device.default_stream, device.stream()]
    variables = [device.alloc(4) for _ in range(3)]
    for kind, index, source, target in steps:
        stream = streams[index]
        if kind in ("neg", "empty"):
            new = device.alloc(4, stream=stream)
            if kind == "neg":
                stream.launch(None, [variables[source]], [new])
            device.free(variables[target])
            variables[target] = new
        elif kind == "fill":
            stream.launch(None, writes=[variables[target]])
        elif kind == "mark":
            variables[target].record_stream(stream)
        elif kind == "wait":
            stream.wait_stream(streams[1 - index])
        else:
            while not stream.query():
                pass
    return device.findings


CHURN = [("neg", 0, 0, 0)] * 4


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=4, max_size=20))
@example([*CHURN, ("empty", 0, 0, 1), ("fill", 1, 0, 1)])
@example([*CHURN, ("neg", 1, 1, 2), ("neg", 0, 0, 1), ("neg", 0, 0, 0)])
def test_both_find_a_bug_or_neither_does(steps):
    assert bool(ag.check_torch(lambda: in_torch(steps)).findings) == bool(on_the_device(steps))
