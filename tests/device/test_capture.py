"""Capture and replay: the rules of both vendors, the order inside a graph, and its memory."""

import asyncio
import gc
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import assign, boom, fill, filled, increment, kinds, line, lines, peers, read, small
from tests.ordering.support import on_new_loop


def double(src, dst):
    dst[...] = 2 * src


def cast(device):
    """What the programs below work with. `a` is the stream that they capture."""
    c = SimpleNamespace(device=device, default=device.default_stream, event=device.event("event"))
    c.a, c.b, c.blocking = device.stream("a"), device.stream("b"), device.stream("blocking", blocking=True)
    c.x = device.alloc_host(1, name="x")
    c.x.write(0)
    return c


@pytest.fixture
async def c():
    async with ag.Device("cuda", check=True) as device:
        yield cast(device)


def counter(stream, x, **options):
    with stream.capture(**options) as graph:
        stream.launch(increment, writes=[x], duration=5)
    return graph


async def test_captured_work_runs_only_in_replays_and_reads_what_is_there_by_then(c):
    y, graph = np.zeros(1), c.a.capture()
    with graph:
        c.a.launch(double, reads=[c.x], writes=[y], duration=3)
        c.b.launch(fill(4), writes=[c.x])  # it has not joined, so it runs once, now
        assert (c.a.is_capturing, c.b.is_capturing) == (True, False)
    await c.device.synchronize()
    assert (y, c.x.read(), c.device.now, c.a.is_capturing) == (0, 4, 1, False)
    for value, stream in (1, c.a), (2, c.default):
        c.x.write(value)
        stream.replay(graph)
        await stream.synchronize()
        assert (y, c.device.now) == (2 * value, 1 + 3 * value)
    assert c.device.findings == []


def diamond(c, x, y, z, is_ordered):
    c.a.launch(increment, writes=[x], duration=2)
    c.a.record(c.event), c.b.wait(c.event)
    c.b.launch(double, reads=[x], writes=[y], duration=7, name="side")
    c.a.launch(double, reads=[x], writes=[z], duration=5)
    if is_ordered:
        c.a.wait_stream(c.b)
    c.a.launch(np.add, reads=[y, z], writes=[x], name="add")
    if not is_ordered:
        c.a.wait_stream(c.b)


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("seed", [None, 1, 2, 3])
async def test_replays_equal_the_same_work_enqueued_directly(is_ordered, seed):
    async def outcome(is_captured):
        async with ag.Device(check=True, seed=seed) as device:
            c, arrays = cast(device), [np.zeros(1) for _ in range(3)]
            if is_captured:
                with c.a.capture() as graph:
                    diamond(c, *arrays, is_ordered)
            for _ in range(3):
                c.a.replay(graph) if is_captured else diamond(c, *arrays, is_ordered)
        verdict = {(finding.kind, finding.ops) for finding in device.findings}
        return verdict, arrays if is_ordered or seed is None else None, seed or device.now

    verdict, *_ = replayed = await outcome(True)
    assert replayed == await outcome(False)
    assert verdict == (set() if is_ordered else {("race", ("side", "add"))})


async def test_a_replay_follows_its_graphs_earlier_replays_and_no_other_streams_work(c):
    with c.a.capture() as graph:
        captured, _ = line(), c.a.launch(increment, writes=[c.x], duration=5)
    c.a.replay(graph)
    replayed, _ = line(), c.b.replay(graph)
    assert c.device.findings == []
    use, _ = line(), c.a.launch(None, reads=[c.x], name="use")
    await c.device.synchronize()
    [race] = c.device.findings
    assert (c.x.read(), c.device.now, lines(race)) == (2, 10, [captured, use, replayed])
    assert "a.wait_stream(b)" in race.fix


async def test_a_graph_replays_while_another_is_being_captured(c):
    arrays = [np.zeros(1) for _ in range(3)]
    with c.a.capture() as graph:
        diamond(c, *arrays, True)
    with c.b.capture():
        c.a.replay(graph)
        await c.a.synchronize()
    assert (arrays[0], c.device.findings) == (4, [])


def joined(c):
    c.b.wait_stream(c.a)
    c.b.launch(None)
    c.a.wait_stream(c.b)


def recorded(stream, event):
    stream.record(event)
    return event


def waits_for_another_capture(c):
    with c.b.capture():
        c.a.wait(recorded(c.b, c.event))


def joins_through(c, middle):
    c.b.wait_stream(c.a), middle.wait_stream(c.b), middle.launch(None)
    c.b.wait_stream(middle), c.a.wait_stream(c.b)


BOTH, NEITHER = ("ascend", "cuda"), ()
# What is done during a capture of `a`, the vendors that refuse it, and why. Twins follow what they mend.
RULES = [
    (lambda c: c.a.synchronize(), BOTH, "'a', which is being captured"),
    (lambda c: c.a.query(), BOTH, "'a', which is being captured"),
    (lambda c: (joined(c), c.b.query()), BOTH, "'b', which is being captured"),
    (lambda c: c.b.synchronize(), NEITHER, ""),
    (lambda c: c.b.query(), NEITHER, ""),
    (lambda c: c.device.synchronize(), BOTH, "waits for the device"),
    (lambda c: c.device.add_peer().synchronize(), NEITHER, ""),
    (lambda c: recorded(c.a, c.event).synchronize(), BOTH, "only captured"),
    (lambda c: recorded(c.a, c.event).query(), BOTH, "only captured"),
    (lambda c: recorded(c.a, c.event).elapsed_time(c.event), BOTH, "only captured"),
    (lambda c: recorded(c.b, c.event).synchronize(), NEITHER, ""),
    (lambda c: c.a.wait(recorded(c.b, c.event)), BOTH, "work outside the capture"),
    (lambda c: c.a.wait_stream(c.b), BOTH, "work outside the capture"),
    (lambda c: c.a.wait(recorded(c.b, c.device.event(kind="external"))), NEITHER, ""),
    (lambda c: c.a.wait(c.event), NEITHER, ""),
    (waits_for_another_capture, BOTH, "work that was captured in"),
    (lambda c: counter(c.b, np.zeros(1)), NEITHER, ""),
    (lambda c: counter(c.a, c.x), BOTH, "begins inside another"),
    (lambda c: (c.b.wait_stream(c.a), c.b.launch(None)), BOTH, "'b' .* has not been joined"),
    (lambda c: (joined(c), c.b.launch(None)), BOTH, "'b' .* has not been joined"),
    (joined, NEITHER, ""),
    (lambda c: joins_through(c, c.device.stream()), NEITHER, ""),
    (lambda c: joins_through(c, c.device.add_peer().stream()), NEITHER, ""),
    (lambda c: c.b.wait_stream(c.a), NEITHER, ""),
    (lambda c: c.b.wait(recorded(c.a, c.device.event(kind="strict"))), NEITHER, ""),
    (lambda c: c.default.launch(None), ["ascend"], "which Ascend forbids"),
    (lambda c: c.default.query(), ["ascend"], "which Ascend forbids"),
    (lambda c: c.device.add_peer().default_stream.launch(None), NEITHER, ""),
    (lambda c: (joins_through(c, c.blocking), c.default.launch(None)), BOTH, "default stream is used"),
    (lambda c: c.default.wait_stream(c.a), BOTH, "cannot join a capture|default stream is used"),
    (lambda c: c.a.replay(counter(c.b, c.x)), BOTH, "a replay cannot be captured"),
    (lambda c: c.device.inject.stall(c.a), BOTH, "a stall cannot be captured"),
    (lambda c: c.a.close(), BOTH, "closed while it is being captured"),
]


@pytest.mark.parametrize("vendor", BOTH)
@pytest.mark.parametrize(("action", "refused_by", "why"), RULES)
async def test_what_a_capture_refuses(action, refused_by, why, vendor):
    is_refused = vendor in refused_by
    async with ag.Device(vendor, check=True) as device:
        c = cast(device)
        refusal = pytest.raises(ag.CaptureError, match=why) if is_refused else nullcontext()
        with refusal, c.a.capture() as graph:
            c.a.launch(increment, writes=[c.x])
            if asyncio.iscoroutine(result := action(c)):
                await result
        with pytest.raises(ag.CaptureError, match="capture it anew") if is_refused else nullcontext():
            c.a.replay(graph)
        c.a.replay(counter(c.b, c.x))
        await device.synchronize()
        assert c.x.read() == (1 if is_refused else 2)
    assert kinds(device) == ["illegal-capture"] * is_refused


async def test_a_refusal_spoils_the_capture_though_it_is_caught(c):
    with pytest.raises(ag.CaptureError, match="has failed") as at_end, c.a.capture("step"):
        with pytest.raises(ag.CaptureError, match="the capture of 'step' began at") as first:
            c.a.query()
        with pytest.raises(ag.CaptureError, match="has failed"):
            c.a.launch(None)
    assert c.device.findings == [first.value.finding] == [at_end.value.finding]
    assert lines(first.value.finding) == [line() - 4]


async def test_an_event_that_was_captured_needs_a_new_record(c):
    with c.a.capture() as graph:
        c.a.record(c.event)
    c.a.replay(graph)
    with pytest.raises(ag.CaptureError, match="only captured"):
        c.event.query()
    c.a.replay(graph)
    await recorded(c.a, c.event).synchronize()


def failed(c):
    with pytest.raises(KeyError), c.a.capture() as graph:
        raise KeyError
    return graph


def closed(thing):
    thing.close()
    return thing


def during_capture(c, action):
    with c.a.capture() as graph:
        action(graph)


def with_closed_notify(c):
    with c.a.capture() as graph:
        c.a.record(notify := c.device.notify())
    notify.close()
    return graph


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: counter(c.default, c.x), ag.CaptureError, "default stream cannot be captured"),
        (lambda c: c.a.replay(failed(c)), ag.CaptureError, "its block raised KeyError"),
        (lambda c: c.a.replay(c.a.capture()), ag.CaptureError, "not been captured yet"),
        (lambda c: during_capture(c, c.b.replay), ag.CaptureError, "not been captured yet"),
        (lambda c: during_capture(c, c.a.replay), ag.CaptureError, "a replay cannot be captured"),
        (lambda c: during_capture(c, closed), ag.StateError, "still being captured"),
        (lambda c: counter(c.a, c.x).__enter__(), ag.StateError, "captured already"),
        (lambda c: c.a.replay(closed(counter(c.a, c.x))), ag.StateError, "it was closed"),
        (lambda c: c.a.replay(with_closed_notify(c)), ag.StateError, "needs <Notify .* it was closed"),
        (lambda c: closed(c.b).replay(counter(c.a, c.x)), ag.StateError, "takes no more work"),
        (lambda c: closed(c.b).capture(), ag.StateError, "takes no more work"),
        (lambda c: c.a.replay("graph"), ag.DeviceArgumentError, "expected a graph"),
        (lambda c: c.a.capture(pool=counter(c.a, c.x)), ag.DeviceArgumentError, "the `.pool` of a graph"),
        (lambda c: c.device.add_peer().stream().replay(counter(c.a, c.x)), ag.DeviceArgumentError, "another"),
    ],
)
async def test_bad_input_leaves_the_device_usable(c, call, error, message):
    with pytest.raises(error, match=message):
        call(c)
    c.a.replay(counter(c.a, c.x))
    await c.device.synchronize()
    assert c.x.read() == 1


async def test_a_graph_outlives_the_streams_and_events_that_it_was_captured_with(c):
    arrays = [np.zeros(1) for _ in range(3)]
    with c.a.capture() as graph:
        diamond(c, *arrays, True)
    c.a.close(), c.b.close(), c.event.close()
    streams = c.device.usage().streams
    c.blocking.replay(graph), c.blocking.close()
    await c.device.synchronize()
    assert (arrays[0], c.device.usage().streams, c.device.findings) == (4, streams - 1, [])


@pytest.mark.parametrize("kind", ["external", "notify"])
async def test_a_graph_is_ordered_with_outside_work_in_each_replay(c, kind):
    ready, done = (c.device.notify() if kind == "notify" else c.device.event(kind=kind) for _ in range(2))
    y, seen = np.zeros(1), []
    with c.a.capture() as graph:
        c.a.wait(ready)
        c.a.launch(double, reads=[c.x], writes=[y], duration=9)
        c.a.record(done)
    for value in 1, 2, 3:
        c.b.launch(fill(value), writes=[c.x], duration=20)
        c.b.record(ready)
        c.a.replay(graph)
        c.b.wait(done)
        c.b.launch(lambda y: seen.append(y[0]), reads=[y])
    await c.device.synchronize()
    assert (seen, c.device.findings, c.device.usage().events) == ([2, 4, 6], [], 0)


async def test_callbacks_run_in_each_replay(c):
    seen = []

    async def note():
        await asyncio.sleep(0)
        seen.append(c.x.read()[0])

    with c.a.capture() as graph:
        c.a.launch(increment, writes=[c.x])
        c.a.callback(note)
    c.a.replay(graph), c.b.replay(graph)
    await c.device.synchronize()
    assert (seen, c.device.findings) == ([1, 2], [])


def test_a_graph_with_a_callback_needs_a_loop():
    async def capture():
        with stream.capture() as graph:
            stream.callback(print)
        return graph

    stream = ag.Device().stream()
    graph = on_new_loop(capture())
    with pytest.raises(ag.StateError, match="replay it from a coroutine"):
        stream.replay(graph)


async def test_a_fault_in_a_replay_gives_both_lines_and_spares_the_next():
    async with ag.Device() as device:
        c = cast(device)
        graph = counter(c.a, c.x)
        device.inject.launch_failure("increment", skip=1)
        for _ in range(3):
            c.a.replay(graph)
        with pytest.raises(ag.DeviceError, match=r"captured at .*launch.*\nand replayed at .*replay"):
            await device.synchronize()
        assert c.x.read() == 2


async def test_a_fault_that_halts_the_device_ends_a_replay_with_branches(c):
    with c.a.capture() as graph:
        c.a.launch(boom)
        joined(c)
        c.a.launch(increment, writes=[c.x])
    for _ in range(2):
        c.a.replay(graph)
        with pytest.raises(ag.DeviceError, match="boom"):
            await c.device.synchronize()
    assert c.x.read() == 0


async def test_observers_see_a_replay_around_its_operations(c):
    class Log(ag.Observer):
        def submitted(self, op):
            seen.append((op.kind, op.replayed and (op.replayed.graph, op.replayed.captured_on)))

    seen = []
    c.device.add_observer(Log())
    c.b.replay(counter(c.a, c.x, name="step"))
    assert seen == [("replay", None), ("launch", ("step", "a")), ("end_replay", None)]


# Memory


def through_a_temporary(stream, x, pool=None):
    """A graph, and its output of four times `x`."""
    with stream.capture(pool=pool) as graph:
        y, temporary = (stream.device.alloc(1, name=name) for name in ("y", "temporary"))
        stream.launch(double, reads=[x], writes=[temporary])
        stream.launch(double, reads=[temporary], writes=[y])
        stream.device.free(temporary)
    return graph, y


async def test_what_a_capture_frees_goes_to_no_other_work(c):
    c.x.write(1)
    graph, y = through_a_temporary(c.a, c.x)
    c.device.empty_cache()
    others = [filled(stream, [9]) for stream in (c.a, c.a, c.default, c.default)]
    other_graph, other_y = through_a_temporary(c.a, c.x)
    c.a.replay(graph), c.b.replay(other_graph)
    assert [await read(c.device, buffer) for buffer in (y, other_y, *others)] == [4, 4, 9, 9, 9, 9]
    assert c.device.findings == []


@pytest.mark.parametrize("freed", ["x", "y", None])
async def test_a_replay_may_outlive_only_its_pools_memory(c, freed):
    x = filled(c.a, [1], name="x")
    graph, y = through_a_temporary(c.a, x)
    if freed:
        c.device.free({"x": x, "y": y}[freed])
    c.a.replay(graph)
    assert kinds(c.device) == (["use-after-free"] if freed == "x" else [])


@pytest.mark.parametrize("cure", ["wait", "mark", None])
async def test_a_block_is_reused_within_a_graph(c, cure):
    with c.a.capture() as graph:
        old = c.device.alloc(1)
        c.b.wait_stream(c.a)
        c.b.launch(None, reads=[old])
        if cure == "wait":
            c.a.wait_stream(c.b)
        elif cure == "mark":
            old.record_stream(c.b)
        c.device.free(old)
        c.a.launch(None, writes=[c.device.alloc(1)])
        c.a.wait_stream(c.b)
    c.a.replay(graph), c.a.replay(graph)
    assert kinds(c.device) == ([] if cure else ["use-after-free"])


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("is_ordered", [False, True])
async def test_graphs_that_share_a_pool_must_not_overlap(c, is_shared, is_ordered):
    first, _ = through_a_temporary(c.a, c.x)
    second, _ = through_a_temporary(c.a, c.x, first.pool if is_shared else None)
    c.a.replay(second)
    if is_ordered:
        c.b.wait_stream(c.a)
    c.b.replay(first)
    assert set(kinds(c.device)) == ({"race"} if is_shared and not is_ordered else set())


@pytest.mark.parametrize(("order", "is_intact"), [("12", True), ("21", False), ("212", True)])
async def test_an_earlier_graphs_temporary_overwrites_a_later_ones_output(c, order, is_intact):
    c.x.write(1)
    first, _ = through_a_temporary(c.a, c.x)
    second, y = through_a_temporary(c.a, c.x, first.pool)
    for number in order:
        c.a.replay(first if number == "1" else second)
    assert (await read(c.device, y) == 4) == is_intact
    assert kinds(c.device) == ([] if is_intact else ["use-after-free"])


async def test_a_pools_memory_comes_back_with_its_last_graph_and_replay():
    async with ag.Device(small(memory=1536), check=True) as device:
        c, out = cast(device), np.zeros(1, "float32")
        c.x.write(1)
        first, y = through_a_temporary(c.a, c.x)
        second, z = through_a_temporary(c.a, c.x, first.pool)
        device.free(z), first.close()
        with pytest.raises(ag.ExhaustedError):
            device.alloc(1)
        c.a.launch(None, duration=50), c.a.replay(second)
        second.close(), second.close()
        assert device.now == 0
        new = filled(c.b, [7] * 256)  # it has to wait for the replay
        assert device.now == 52
        c.a.launch(fill(3), writes=[y]), c.a.copy(y, out)  # an output outlives its graph
        assert ((await read(device, new) == 7).all(), out) == (True, 3)
        device.free(new), device.free(y), device.empty_cache()
        assert (device.usage().memory.reserved, device.findings) == (0, [])


async def test_a_failed_capture_gives_its_memory_back(c):
    with pytest.raises(ag.CaptureError), c.a.capture():
        c.device.free(c.device.alloc(1))
        c.a.query()
    c.device.empty_cache()
    assert c.device.usage().memory.reserved == 0


async def test_another_tasks_allocation_is_not_the_captures(c):
    async def allocate():
        return filled(c.default, [1]), c.device.alloc(1)

    other = asyncio.create_task(allocate())
    with c.a.capture():
        for buffer in await other:
            c.device.free(buffer)
    await c.device.synchronize()
    c.device.empty_cache()
    assert c.device.usage().memory.reserved == 0


# Collectives in a graph


def reducing(group, stream, x):
    stream.launch(increment, writes=[x])
    group.all_reduce(stream, x)


@pytest.mark.parametrize("seed", [None, 1, 2])
@pytest.mark.parametrize("is_one_graph", [False, True])
async def test_a_collective_is_replayed_on_all_its_ranks(is_one_graph, seed):
    async with ag.Device(check=True, seed=seed) as first:
        group = ag.Communicator(peers(first, 2))
        a, b = (device.stream() for device in group.devices)
        x, y, graphs = np.zeros(1), np.ones(1), {}
        if is_one_graph:
            with a.capture() as graphs[a]:
                b.wait_stream(a)
                reducing(group, a, x), reducing(group, b, y)
                a.wait_stream(b)
        else:
            with a.capture() as graphs[a], b.capture() as graphs[b]:
                reducing(group, a, x), reducing(group, b, y)
        for _ in range(3):
            for stream, graph in graphs.items():
                stream.replay(graph)
        group.all_reduce(a, x), group.all_reduce(b, y)
    assert (x, y, first.findings) == (36, 36, [])


@pytest.mark.parametrize(
    ("eagerly", "error", "message"),
    [(True, ag.DeviceError, "whether they were captured"), (False, ag.DeadlockError, "has not called")],
)
async def test_a_collective_that_only_one_rank_replays(eagerly, error, message):
    with pytest.raises(error, match=message):
        async with ag.Device(check=True) as first:
            group = ag.Communicator(peers(first, 2))
            a, b = (device.stream() for device in group.devices)
            with a.capture() as graph:
                captured, _ = line(), group.all_reduce(a, np.zeros(1))
            replayed, _ = line(), a.replay(graph)
            if eagerly:
                group.all_reduce(b, np.zeros(1))
    [finding] = first.findings
    assert (lines(finding)[0], lines(finding)[-1]) == (captured, replayed)


@pytest.mark.parametrize("check", [False, True])
def test_memory_is_flat_over_many_replays_and_collectives(check):
    async def growth():
        async with ag.Device(check=check) as first:
            group, graphs, blocks = ag.Communicator(peers(first, 2)), {}, []
            for rank, device in enumerate(group.devices):
                stream, side, x = device.stream(), device.stream(), device.alloc(1)
                with stream.capture() as graphs[stream, x]:
                    temporary = device.alloc(1)
                    side.wait_stream(stream)
                    with group.batch():
                        group.send(side, x, 1 - rank), group.recv(side, temporary, 1 - rank)
                    stream.wait_stream(side)
                    stream.launch(assign, reads=[temporary], writes=[x])
                    device.free(temporary)
            for step in range(1, 801):
                for (stream, x), graph in graphs.items():
                    stream.replay(graph)
                    group.all_reduce(stream, x)
                    group.broadcast(stream, x, 0)
                if step % 10 == 0:
                    await asyncio.gather(*[device.synchronize() for device in group.devices])
                if step in (200, 800):
                    gc.collect(), blocks.append(sys.getallocatedblocks())
        assert not check or first.findings == []
        return blocks[1] - blocks[0]

    assert on_new_loop(growth()) < 500
