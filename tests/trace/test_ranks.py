"""Merging the traces of ranks, each of which had a device and a clock of its own."""

import pickle
import random
from contextlib import asynccontextmanager

import asyncgert as ag
from asyncgert.hooks import CollectivePart
from asyncgert.trace.layout import meetings
from asyncgert.trace.ranks import merge_ranks, rank_records
from tests.trace.support import assert_same, named, names
from tests.trace.test_files import reloaded


class Launched(CollectivePart):
    def __call__(self):
        pass


def call(stream, rank, *meetings, duration=2, name="sum"):
    stream.launch(Launched("world", rank, meetings), duration=duration, name=name)


@asynccontextmanager
async def process(sent, rank):
    """Gives the last of `rank + 1` peers, as a rank's process would use."""
    async with ag.Device(trace=(trace := ag.Trace())) as first:
        for _ in range(rank):
            first.add_peer()
        yield first.peers[rank], trace
    sent[rank] = pickle.loads(pickle.dumps(rank_records(trace)))


def merged(sent, bound=None, **more):
    merge_ranks(trace := ag.Trace(bound), sent, **more)
    return trace


def times(trace, device):
    return [(span.name, span.start, span.end) for span in trace.spans if span.device == device]


async def two_ranks():
    sent = {}
    for rank, duration in enumerate([10, 30]):
        async with process(sent, rank) as (device, trace):
            main, side = device.stream("main"), device.stream("side")
            main.launch(None, duration=duration, name="forward")
            call(main, rank, "first")
            side.launch(None, duration=13, name="early")
            side.launch(None, duration=1, name="independent")
            await side.synchronize()
            await main.synchronize()  # which takes rank 0 no time, by its own clock
            device.alloc(rank + 1)
            side.launch(None, duration=5, name="update")
            trace.add_finding([main.state.last.id], "in both")
    return sent


async def test_ranks_wait_for_each_other_and_other_work_stays_put(tmp_path):
    trace = merged(await two_ranks())
    assert times(trace, "rank 0") == [
        ("forward", 0, 10),
        ("early", 0, 13),
        ("sum waits for other ranks", 10, 30),
        ("independent", 13, 14),
        ("sum", 30, 32),
        ("update", 32, 37),
    ]
    wait = named(trace, "sum waits for other ranks")
    assert (wait.track, wait.blocked_by.track) == ("main (rank 0)", "main:1 (rank 1)")
    assert wait.details["late_device"] == "rank 1"
    assert names(trace.critical_path()) == ["forward", "sum", "update"]
    assert trace._recording().memory == [
        ("memory (rank 0)", 32, 4, "rank 0"),
        ("memory (rank 1)", 32, 8, "rank 1"),
    ]
    assert_same(reloaded(trace, tmp_path), trace)


async def test_findings_are_listed_once_and_marked_in_their_ranks():
    sent = await two_ranks()
    [update] = [record.id for record in sent[1].records if record.name == "update"]
    trace = merged(sent, findings=[("across", {1: [update], 7: [1]})])
    assert trace._recording().findings == ["in both", "across"]
    marked = {(span.name, span.device, span.details.get("finding")) for span in trace.spans}
    assert {each for each in marked if each[2]} == {
        ("sum waits for other ranks", "rank 0", "in both"),
        ("sum", "rank 0", "in both"),
        ("sum", "rank 1", "in both"),
        ("update", "rank 1", "across"),
    }


async def test_a_trace_keeps_its_own_device_and_takes_several_jobs():
    sent = await two_ranks()
    async with ag.Device(trace=(trace := ag.Trace())) as device:
        merge_ranks(trace, sent)
        merge_ranks(trace, sent)
        device.default_stream.launch(None, name="own")
        trace.add_finding([device.default_stream.state.last.id], "mine")
    assert (named(trace, "own").track, named(trace, "own").details["finding"]) == ("default", "mine")
    assert times(trace, "job 2, rank 0") == times(trace, "rank 0")
    linked = [[trace.spans[id].device for id in ids] for ids in meetings(trace._recording().spans)]
    assert linked == [["rank 0", "rank 1"], ["job 2, rank 0", "job 2, rank 1"]]


async def test_a_bounded_trace_keeps_the_newest_of_all_ranks():
    assert names(merged(await two_ranks(), bound=2).spans) == ["update", "update"]
    assert not merged({}).spans


async def test_a_hung_meeting_leaves_all_that_follows_unfinished(tmp_path):
    sent = await two_ranks()
    trace = merged({0: sent[0]}, hung={"first": [1]})
    unfinished = [span for span in trace.spans if span.outcome == "unfinished"]
    assert names(unfinished) == ["sum waits for other ranks", "sum", "update"]
    assert (unfinished[0].start, unfinished[0].details["absent"]) == (10, "rank 1")
    assert names(merged({0: sent[0]}, bound=2, hung={"first": [1]}).spans) == names(unfinished[:2])
    assert_same(reloaded(trace, tmp_path), trace)


async def test_collectives_in_opposite_orders_are_still_shown():
    sent = {}
    for rank, order in enumerate(["ab", "ba"]):
        async with process(sent, rank) as (device, _):
            for meeting in order:
                call(device.default_stream, rank, meeting, name=meeting)
    trace = merged(sent)
    assert times(trace, "rank 0") == [("a", 0, 2), ("b", 2, 4)]
    assert times(trace, "rank 1") == [("b waits for other ranks", 0, 2), ("b", 2, 4), ("a", 4, 6)]


async def test_merged_ranks_have_the_times_of_real_peers():
    """The device's engine is the oracle. Its one host cannot wait as several would, so none waits."""

    def program(seed, device, rank, size, meet):
        shared, own = random.Random(seed), random.Random(f"{seed} {rank}")
        compute, links = [device.stream("a"), device.stream("b")], device.stream("links")
        with compute[0].capture(name="g") as graph:
            compute[1].wait_stream(compute[0])
            compute[1].launch(None, duration=2)
            compute[0].wait_stream(compute[1])
        for step in range(shared.randint(1, 6)):
            for _ in range(own.randint(0, 4)):
                own.choice(compute).launch(None, duration=own.choice([0, 1, 3, 8]))
                own.choice([*compute, links]).wait_stream(own.choice([*compute, links]))
            if own.random() < 0.3:
                own.choice(compute).replay(graph)
            meet(links, rank, size, step, shared.random() < 0.5)

    def by_launch(stream, rank, size, step, is_ring):
        ring = f"{step} from {rank}", f"{step} from {(rank - 1) % size}"
        call(stream, rank, *(ring if is_ring else [str(step)]), duration=cost)

    def by_communicator(stream, rank, size, step, is_ring):
        with group.batch():
            if is_ring:
                group.send(stream, stream.device.alloc(0), (rank + 1) % size)
                group.recv(stream, stream.device.alloc(0), (rank - 1) % size)
            else:
                group.all_reduce(stream, stream.device.alloc(0))

    def facts(trace):
        return sorted((span.kind, span.track.split(" (")[0], span.start, span.end) for span in trace.spans)

    for seed in range(60):
        size, sent = 2 + seed % 3, {}
        async with ag.Device(trace=(peers := ag.Trace())) as first:
            group = ag.Communicator([first, *(first.add_peer() for _ in range(size - 1))])
            cost = first.profile.launch_overhead
            for rank, device in enumerate(group.devices):
                program(seed, device, rank, size, by_communicator)
        for rank in range(size):
            async with process(sent, rank) as (device, _):
                program(seed, device, rank, size, by_launch)
        assert facts(merged(sent)) == facts(peers), seed
