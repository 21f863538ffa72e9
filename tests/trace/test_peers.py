"""Peers, collectives and replays in a trace."""

import asyncio
import json
import random
from itertools import pairwise

import pytest

import asyncgert as ag
from tests.helpers import settle
from tests.trace.support import assert_same, hang, named, names, random_peers, training
from tests.trace.test_analysis import row
from tests.trace.test_files import SAMPLE, reloaded


def of_kind(trace, kind):
    return [span for span in trace.spans if span.kind == kind]


async def test_waiting_for_a_late_rank_is_told_apart_from_moving_data():
    trace = await training(ag.Trace(), steps=1)
    waits = [(span.device, span.start, span.end) for span in of_kind(trace, "collective-wait")]
    assert waits == [("device", 15, 45), ("device:2", 30, 45)]
    for wait in of_kind(trace, "collective-wait"):
        assert (wait.blocked_by.track, wait.blocked_by.end) == ("main:1", 45)
        assert (wait.details["late_rank"], wait.details["late_device"]) == (1, "device:1")
    parts = of_kind(trace, "collective")
    assert [(part.details["rank"], part.start, part.end) for part in parts] == [(n, 45, 51) for n in range(3)]
    assert [(span.name, span.device) for span in trace.critical_path()][:2] == [
        ("embed", "device:1"),
        ("attend", "device:1"),
    ]
    summary = trace.summary()
    assert row(summary, "Collectives", "all_reduce") == ["dp", "device:1", "3", "18 us", "45 us"]
    assert row(summary, "Devices", "device:1") == ["54 us", "100%", "0 us", "30 us", "800,000"]
    assert row(summary, "Devices", "device:2") == ["39 us", "72%", "15 us", "0 us", "1,200,000"]


async def test_a_replay_encloses_its_operations_and_is_no_work_itself():
    trace = await training(ag.Trace())
    replays = [span for span in of_kind(trace, "replay") if span.device == "device:2"]
    assert [(span.name, span.start, span.end) for span in replays] == [
        ("replay step", 0, 30),
        ("replay step", 54, 84),
    ]
    assert replays[1].after.name == "update"
    inside = [span for span in trace.spans if span.device == "device:2" and "inside" in span.details]
    for replay in replays:
        own = [span for span in inside if replay.start <= span.start <= span.end <= replay.end]
        assert names(own) == ["embed", "wait main", "attend", "bias", "wait side"]
        assert own[2].details["captured_on"] == "side:2"
        assert own[2].details["replayed_at"] == replay.details["source"] != own[2].details["source"]
    assert len(inside) == 10
    assert row(trace.summary(), "Streams", "main:2")[:2] == ["8", "36 us"]


async def test_the_critical_path_of_random_peers_has_no_gap_and_takes_the_whole_time(tmp_path):
    for seed in range(150):
        trace = ag.Trace()
        took = await random_peers(random.Random(seed), trace)
        path = trace.critical_path()
        assert all(a.end == b.start for a, b in pairwise(path)), seed
        assert sum(span.duration for span in path if not span.kind.endswith("-wait")) == took, seed
        if seed < 20:
            assert_same(reloaded(trace, tmp_path), trace)


async def test_under_a_seed_no_part_begins_before_the_last_has_arrived_nor_leaves_its_replay():
    for seed in range(40):
        await random_peers(random.Random(seed), trace := ag.Trace(), seed)
        spans, arrivals = trace.spans, {}
        for part in of_kind(trace, "collective"):
            arrival = part.after if part.after and part.after.kind == "collective-wait" else part
            for meeting in part.details["meetings"]:
                arrivals.setdefault(meeting, []).append((arrival.start, part.start))
        assert all(
            max(arrived for arrived, _ in each) <= min(began for _, began in each)
            for each in arrivals.values()
        )
        for span in (span for span in spans if "inside" in span.details):
            replay = named(trace, span.details["inside"])
            assert replay.start <= span.start <= span.end <= replay.end, seed


async def test_a_bounded_trace_keeps_the_newest_of_the_same_spans(tmp_path):
    def facts(trace):
        return {(span.name, span.track, span.start, span.end, span.outcome) for span in trace.spans}

    whole = facts(await training(ag.Trace(), steps=4))
    for bound in 3, 7, 9, 20, 33:
        trace = await training(ag.Trace(max_spans=bound), steps=4)
        assert bound - 1 <= len(trace.spans) <= bound
        assert facts(trace) <= whole
        assert trace.spans[-1].end == 216
        assert_same(reloaded(trace, tmp_path), trace)


async def test_a_hung_collective_is_unfinished_and_names_the_absent_rank(tmp_path):
    trace = await hang(ag.Trace())
    await settle()
    waits = [(span.track, span.start, span.end, span.outcome) for span in of_kind(trace, "collective-wait")]
    assert waits == [("default", 10, 30, "unfinished"), ("default:1", 20, 30, "unfinished")]
    parts = [(span.duration, span.outcome, span.details["absent"]) for span in of_kind(trace, "collective")]
    assert parts == [(0, "unfinished", "rank 2")] * 2
    assert "default:1  dp            rank 2" in trace.summary().split("Collectives that lack a rank")[1]
    assert_same(reloaded(trace, tmp_path), trace)


async def test_a_collective_and_a_replay_may_be_read_while_under_way():
    async with ag.Device(trace=(trace := ag.Trace())) as first:
        second, side = first.add_peer(), first.stream("side")
        group, stream = ag.Communicator([first, second]), first.stream("s")
        with stream.capture(name="g") as graph:
            group.all_reduce(stream, first.alloc(1))
        stream.replay(graph)
        side.launch(None, duration=7)
        await side.synchronize()
        assert [(span.kind, span.start, span.end) for span in trace.spans if span.outcome != "ok"] == [
            ("replay", 0, 7),
            ("collective-wait", 0, 7),
            ("collective", 7, 7),
        ]
        with (stream := second.stream()).capture() as graph:
            group.all_reduce(stream, second.alloc(1))
        stream.replay(graph)
    assert {span.outcome for span in trace.spans} == {"ok"} and "lack a rank" not in trace.summary()
    assert named(trace, "all_reduce waits for other ranks").blocked_by.track == "side"


async def test_a_run_that_is_given_up_cancels_its_part():
    async def call(device):
        group.all_reduce(device.default_stream, device.alloc(1))
        called.set()
        await asyncio.Event().wait()

    g, trace, called = ag.GraphBuilder(), ag.Trace(), asyncio.Event()
    g.call(call, g.device())
    async with ag.Session(device=(device := ag.Device()), trace=trace) as session:
        group = ag.Communicator([device, device.add_peer()])
        run = asyncio.create_task(session.run(g.build()))
        await called.wait()
        run.cancel()
        await asyncio.wait([run])
    assert named(trace, "all_reduce").outcome == "cancelled"


async def test_a_mismatch_is_marked_on_each_ranks_call():
    trace = ag.Trace()
    with pytest.raises(ag.DeviceError, match="differ in size"):
        async with ag.Device(trace=trace, check=True) as first:
            group = ag.Communicator([first, first.add_peer()])
            for sizes in (4, 4), (4, 5):
                for device, size in zip(group.devices, sizes, strict=True):
                    group.all_reduce(device.default_stream, device.alloc(size))
    assert len(first.findings) == 1
    parts = [(span.outcome, "finding" in span.details) for span in of_kind(trace, "collective")]
    assert parts == [("ok", False)] * 2 + [("failed", True)] * 2
    assert "lack a rank" not in trace.summary()


async def test_a_race_in_a_replay_is_marked_on_that_replays_operation():
    async with ag.Device(trace=(trace := ag.Trace()), check=True) as device:
        a, b, x = device.stream("a"), device.stream("b"), device.alloc(4)
        with a.capture() as graph:
            a.launch(None, writes=[x], duration=5, name="write")
        a.replay(graph)
        await a.synchronize()
        a.replay(graph)
        b.launch(None, reads=[x], name="read")
    assert len(device.findings) == 1
    assert [(span.name, span.start) for span in trace.spans if "finding" in span.details] == [
        ("write", 5),
        ("read", 5),
    ]


async def test_each_device_is_a_process_with_its_own_memory(tmp_path):
    trace = ag.Trace()
    for _ in range(2):
        async with ag.Device(trace=trace) as first:
            for device in first, first.add_peer():
                device.stream("s").launch(None)
                device.free(device.alloc(device.index + 1))
    trace.save(tmp_path / "run.json")
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    processes = {each["pid"]: each["args"]["name"] for each in events if each["name"] == "process_name"}
    found = {}
    for each in events:
        if each["ph"] in "XC":
            fact = each["args"].get("track") or (each["name"], each["args"]["bytes"])
            found.setdefault(processes[each["pid"]].removesuffix(" (virtual clock)"), []).append(fact)
    assert found == {
        "device": ["s", ("memory", 4), ("memory", 0)],
        "device:1": ["s:1", ("memory:1", 8), ("memory:1", 0)],
        "device 2": ["s (device 2)", ("memory (device 2)", 4), ("memory (device 2)", 0)],
        "device 2:1": ["s:1 (device 2)", ("memory:1 (device 2)", 8), ("memory:1 (device 2)", 0)],
    }


def test_the_first_format_gets_its_devices_from_the_names_of_tracks(tmp_path):
    path = tmp_path / "old.json"
    path.write_text(SAMPLE.read_text().replace('"track":"b"', '"track":"b (device 2)"'))
    trace = ag.Trace.load(path)
    assert [named(trace, name).device for name in ("holder", "produce", "consume")] == [
        None,
        "device",
        "device 2",
    ]
    assert_same(reloaded(trace, tmp_path), trace)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (', "device:2"]', "]", "4 is not one of its devices, in 'pid'"),
        ('"device:2"]', '""]', "is not a list of names"),
        ('"communicator":"dp"', '"communicator":[]', "is not text, in 'communicator'"),
    ],
)
async def test_a_damaged_device_is_refused(tmp_path, old, new, cause):
    (await training(ag.Trace())).save(path := tmp_path / "run.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ag.TraceError, match=cause):
        ag.Trace.load(path)
