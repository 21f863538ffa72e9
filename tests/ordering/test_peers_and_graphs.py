"""Hard cases of order among peers and in replays, most of which the random programs turned up."""

from contextlib import suppress

import pytest

import asyncgert as ag
from tests.ordering.support import checked, listed


@pytest.mark.parametrize("waits_for_the_batch", [False, True])
async def test_a_batch_reads_until_its_end_even_if_a_write_is_ordered_inside_it(waits_for_the_batch):
    async def scenario(first):
        second = first.add_peer()
        group, a, b = ag.Communicator([first, second]), first.default_stream, second.default_stream
        sent, answer, other = first.alloc(4), first.alloc(4), second.alloc(4)
        with group.batch():
            group.send(a, sent, 1)
            group.recv(a, answer, 1)
        group.recv(b, other, 0)
        if not waits_for_the_batch:
            b.copy(other, sent, name="refill")
        group.send(b, other, 0)
        if waits_for_the_batch:
            b.wait_stream(a)
            b.copy(other, sent, name="refill")

    found = listed((await checked(scenario)).findings)
    assert found == ([] if waits_for_the_batch else [("race", "batch", "refill")])


@pytest.mark.parametrize("is_fixed", [False, True])
async def test_the_fix_for_a_peers_copy_does_not_wait_for_the_collective_behind_it(is_fixed):
    async def scenario(first):
        second = first.add_peer()
        group, a, b = ag.Communicator([first, second]), first.default_stream, second.default_stream
        x, y, done = first.alloc(4), second.alloc(4), first.event()
        a.copy(x, y)
        a.record(done)
        group.all_reduce(a, x)
        if is_fixed:
            b.wait(done)  # `b.wait_stream(a)` would hang
        group.all_reduce(b, y)

    actions = [finding.edit.action for finding in (await checked(scenario)).findings]
    assert actions == ([] if is_fixed else ["wait_event"])


async def test_a_collective_that_has_failed_still_counts_for_the_order_of_calls():
    first = ag.Device(check=True)
    second = first.add_peer()
    one, other = (ag.Communicator([first, second]) for _ in range(2))
    one.all_reduce(first.stream(), first.alloc(4))
    other.all_reduce(a := first.stream(), first.alloc(4))
    other.all_reduce(second.stream(), second.alloc(8))
    with pytest.raises(ag.DeviceError, match="differ in size"):
        await a.synchronize()
    one.all_reduce(second.stream(), second.alloc(4))
    assert [finding.kind for finding in first.findings] == ["collective-mismatch", "deadlock"]
    with suppress(ag.DeviceError):
        await first.aclose()


async def test_a_replay_that_is_ordered_inside_another_of_its_pool_is_a_race():
    async def scenario(device):
        a, b, started, done = device.stream(), device.stream(), device.notify(), device.notify()
        with a.capture("outer") as outer:
            a.record(started)
            a.wait(done)
        with a.capture("inner", outer.pool) as inner:
            a.launch(None)
        a.replay(outer)
        b.wait(started)
        b.replay(inner)
        b.record(done)

    [finding] = (await checked(scenario)).findings
    assert (finding.kind, sorted(finding.ops)) == ("race", ["replay inner", "replay outer"])


async def test_an_update_in_place_reads_an_output_that_another_graph_has_overwritten():
    async def scenario(device):
        a = device.stream()
        with a.capture() as first:
            a.launch(None, writes=[temporary := device.alloc(4)], name="scribble")
            device.free(temporary)
        with a.capture(pool=first.pool) as second:
            a.launch(None, writes=[output := device.alloc(4)])
        a.replay(second)
        a.replay(first)
        a.launch(None, reads=[output], writes=[output], name="update")

    assert listed((await checked(scenario)).findings) == [("use-after-free", "scribble", "update")]


async def test_work_outside_a_graph_does_not_inherit_the_frees_of_a_replay():
    async def scenario(device):
        a, b = device.stream(), device.stream()
        with a.capture() as graph:
            a.launch(None, writes=[temporary := device.alloc(4)])
            device.free(temporary)
            device.alloc(4)  # which gets that block, in every replay
            spare = device.alloc(4)
        a.replay(graph)
        b.launch(None, writes=[spare])

    assert (await checked(scenario)).findings == []


@pytest.mark.parametrize("joins_before_the_free", [False, True])
async def test_a_replay_may_not_reuse_an_earlier_graphs_output_while_it_reads_that(joins_before_the_free):
    async def scenario(device):
        a, b = device.stream("a"), device.stream("b")
        with a.capture() as first:
            output = device.alloc(4)
        with b.capture(pool=first.pool) as second:
            b.record(fork := device.event())
            b.launch(None, reads=[output], name="use")
            if joins_before_the_free:
                a.wait(fork)
            device.free(output)
            a.wait(fork)
            a.launch(None, writes=[device.alloc(4, stream=a)], name="fill")
            b.wait_stream(a)
        b.replay(second)

    [finding] = (await checked(scenario)).findings
    assert (finding.kind, finding.ops[0], finding.ops[2]) == ("use-after-free", "use", "fill")
    assert "record_stream(b)" in finding.fix


async def test_a_use_on_the_pools_own_stream_in_a_replay_is_fixed_by_a_wait():
    async def scenario(device):
        a, b = device.stream("a"), device.stream("b")
        with a.capture() as graph:
            b.wait_stream(a)
            a.launch(None, writes=[temporary := device.alloc(4)])
            device.free(temporary)
            b.launch(None, writes=[device.alloc(4)])
            a.wait_stream(b)
        device.stream("other").replay(graph)

    [finding] = (await checked(scenario)).findings
    assert "b.wait_stream(a)" in finding.fix


async def test_a_join_that_the_capture_needs_is_not_called_needless():
    async def scenario(device):
        group, a, b = ag.Communicator([device]), device.stream(), device.stream()
        x, y = device.alloc(4), device.alloc(4)
        with a.capture() as graph:
            b.wait_stream(a)
            group.all_reduce(b, x)
            group.all_reduce(a, y)  # in a replay this follows the one on b
            a.wait_stream(b)
        a.replay(graph)

    device = await checked(scenario)
    assert (device.findings, device.warnings) == ([], [])


@pytest.mark.parametrize("is_ordered", [False, True])
async def test_the_replay_of_another_pools_graph_races_for_a_block(is_ordered):
    async def scenario(device):
        a, b = device.stream("a"), device.stream("b")
        with a.capture() as maker:
            a.launch(None, writes=[output := device.alloc(4, stream=a)])
        with b.capture() as reader:
            b.launch(None, reads=[output], name="use")
        device.free(output)
        with a.capture(pool=maker.pool) as taker:
            a.launch(None, writes=[device.alloc(4, stream=a)], name="fill")
        b.replay(reader)
        if is_ordered:
            a.wait_stream(b)
        a.replay(taker)

    found = [(finding.kind, finding.ops) for finding in (await checked(scenario)).findings]
    assert found == ([] if is_ordered else [("race", ("use", "fill"))])
