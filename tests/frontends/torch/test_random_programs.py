"""The same random program in PyTorch and straight on the device, where every result is a new allocation.

And the same random work replayed from a graph and enqueued directly.
"""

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


PEER_STEPS = st.tuples(
    st.sampled_from(["neg", "move", "move", "fill", "switch", "mark", "wait", "wait", "synchronize"]),
    st.integers(0, 3),  # a stream: each device's default one, and then each one's side stream
    st.integers(0, 3),  # a variable, or for a wait another stream
    st.integers(0, 3),  # the variable that is assigned
)


def on_two_in_torch(steps):
    streams = [make(index) for make in (torch.cuda.default_stream, torch.cuda.Stream) for index in (0, 1)]
    variables = [torch.zeros(4, device=index % 2) for index in range(4)]
    for kind, index, source, target in steps:
        if kind == "neg":
            variables[target] = -variables[source]
        elif kind == "move":
            variables[target] = variables[source].to(1 - variables[source].get_device())
        elif kind == "fill":
            variables[source].fill_(1)
        elif kind == "switch":
            torch.cuda.set_stream(streams[index])
        elif kind == "mark":
            variables[source].record_stream(torch.cuda.current_stream(variables[source].device))
        elif kind == "wait":
            streams[index].wait_stream(streams[source])
        else:
            streams[index].synchronize()


def on_two_peers(steps):
    first = ag.Device("cuda", check=True)
    devices = first, first.add_peer()
    current = [device.default_stream for device in devices]
    streams = [*current, *(device.stream() for device in devices)]
    variables = [(devices[index % 2].alloc(4), index % 2) for index in range(4)]
    for buffer, home in variables:
        current[home].launch(None, writes=[buffer])
    for kind, index, source, target in steps:
        buffer, home = variables[source]
        if kind in ("neg", "move"):
            to = home if kind == "neg" else 1 - home
            new = devices[to].alloc(4, stream=current[to])
            current[home].wait_stream(current[to])
            current[home].copy(buffer, new)
            current[to].wait_stream(current[home])
            devices[variables[target][1]].free(variables[target][0])
            variables[target] = new, to
        elif kind == "fill":
            current[home].launch(None, writes=[buffer])
        elif kind == "switch":
            current[index % 2] = streams[index]
        elif kind == "mark":
            buffer.record_stream(current[home])
        elif kind == "wait":
            streams[index].wait_stream(streams[source])
        else:
            while not streams[index].query():
                pass
    return first.findings


@settings(max_examples=30)
@given(st.lists(PEER_STEPS, min_size=6, max_size=20))
@example([("switch", 3, 0, 0), ("fill", 0, 1, 0)])
def test_both_agree_on_two_devices(steps):
    report = ag.check_torch(lambda: on_two_in_torch(steps), devices=2)
    assert bool(report.findings) == bool(on_two_peers(steps))


GRAPH_STEPS = st.tuples(
    st.sampled_from(["add", "add", "noise", "pick", "put", "wait", "wait"]),
    st.integers(0, 1),  # the stream
    st.integers(0, 2),  # the row that is read
    st.integers(0, 2),  # the one that is written
)


def repeated(steps, as_graph):
    """The values after three rounds, and the findings."""
    values = []

    def program():
        torch.manual_seed(0)
        rows, picks = torch.arange(6.0, device="cuda").view(3, 2), torch.arange(3, device="cuda").view(3, 1)
        streams, graph = [torch.cuda.Stream(), torch.cuda.Stream()], torch.cuda.CUDAGraph()

        def work():
            picks.copy_(picks.roll(1, 0))
            streams[1].wait_stream(streams[0])
            for kind, index, source, target in steps:
                with streams[index] as stream:
                    if kind == "add":
                        rows[target] += rows[source].sin()
                    elif kind == "noise":
                        rows[target] += torch.rand(2, device="cuda")
                    elif kind == "pick":
                        rows[target] += rows[picks[source]][0]
                    elif kind == "put":
                        rows[picks[target]] = rows[source : source + 1] * 2
                    else:
                        stream.wait_stream(streams[1 - index])
            streams[0].wait_stream(streams[1])

        torch.cuda.synchronize()
        if as_graph:
            with torch.cuda.graph(graph, stream=streams[0]):
                work()
        with streams[0]:
            for _ in range(3):
                graph.replay() if as_graph else work()
            values.extend(rows.tolist())

    report = ag.check_torch(program)
    assert not report.unchecked
    return values, {(finding.kind, frozenset(finding.ops)) for finding in report.findings}


@settings(max_examples=15)
@given(st.lists(GRAPH_STEPS, min_size=2, max_size=8))
@example([("put", 0, 0, 0), ("pick", 1, 1, 0)])
def test_a_replay_gives_the_values_and_findings_of_direct_calls(steps):
    assert repeated(steps, as_graph=True) == repeated(steps, as_graph=False)
