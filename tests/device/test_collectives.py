"""Collectives, sends and receives: their values, their order, and how they fail."""

import asyncio
import itertools
from contextlib import asynccontextmanager, nullcontext, suppress

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import boom, fill, filled, idle, kinds, line, lines, peers, read, small
from tests.ordering.support import on_new_loop

REDUCTIONS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max, "avg": np.mean}


@asynccontextmanager
async def ranks(count, profile="cuda", **options):
    """A communicator on checked peers, and a stream of each."""
    async with ag.Device(profile, **{"check": True, "wait_timeout": 0, **options}) as first:
        group = ag.Communicator(peers(first, count), "world")
        yield group, *(device.stream("s") for device in group.devices)


async def values(*buffers):
    return [(await read(buffer.allocation.device.handle, buffer)).tolist() for buffer in buffers]


def expected(kind, data, op, root):
    """What each rank's output holds, where `data` has a row for each."""
    count = len(data)
    reduced = REDUCTIONS[op](data, axis=0).astype(data.dtype)
    return {
        "all_reduce": [reduced] * count,
        "reduce": [reduced if rank == root else data[rank] for rank in range(count)],
        "broadcast": [data[root]] * count,
        "all_gather": [data.ravel()] * count,
        "reduce_scatter": np.split(reduced, count),
        "all_to_all": data.reshape(count, count, -1).swapaxes(0, 1).reshape(count, -1),
    }[kind]


def operand(stream, row, form):
    """`row` in one of the forms that a call takes."""
    if form == "array":
        return row.copy()
    whole = stream.device.alloc(2 * row.size, row.dtype, stream)
    view = {
        "slice": whole[row.size :],
        "strided": whole[::-2],
        "indexed": whole[np.roll(np.arange(row.size), 1)],
        "matrix": whole.reshape((row.size, 2))[:, :1],
    }[form]
    stream.copy(row, view)
    return view


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize(
    "kind", ["all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"]
)
def test_values_equal_numpys(kind, count):
    async def compare(seed, op, dtype):
        rng = np.random.default_rng(seed)
        data, root = rng.integers(0 if dtype == "uint16" else -3, 4, (count, 2 * count)), rng.integers(count)
        wanted, results = expected(kind, data.astype(dtype), op, root), {}
        async with ranks(count, seed=seed or None) as (group, *streams):
            for rank in rng.permutation(count):
                stream, forms = (
                    streams[rank],
                    rng.choice(["array", "slice", "strided", "indexed", "matrix"], 2),
                )
                operands = [operand(stream, data[rank].astype(dtype), forms[0])]
                if kind not in ("all_reduce", "reduce", "broadcast"):
                    operands.append(operand(stream, np.full_like(wanted[rank], 99), forms[1]))
                options = {"op": op} if "reduce" in kind else {}
                options |= {"root": root} if kind in ("reduce", "broadcast") else {}
                getattr(group, kind)(stream, *operands, **options)
                results[rank] = np.empty_like(wanted[rank])
                stream.copy(operands[-1], results[rank])
        np.testing.assert_allclose([results[rank] for rank in range(count)], wanted, rtol=1e-6)
        assert group.devices[0].findings == []

    async def compare_all():
        dtypes = ["float32", "float16", "float64", "int32", "uint16"]
        for seed, case in enumerate(itertools.product(REDUCTIONS if "reduce" in kind else ["sum"], dtypes)):
            await compare(seed, *case)

    on_new_loop(compare_all())


@pytest.mark.parametrize(
    ("inputs", "dtype", "op", "result"),
    [
        ([100, 100], "int8", "sum", -56),
        ([60000, 60000], "float16", "sum", np.inf),
        ([-3, 0], "int64", "avg", -1),
        ([2**63, 2], "uint64", "avg", 2**62 + 1),
        ([0] * 129 + [1], "int8", "avg", 0),
        ([True, False], "bool", "max", True),
        ([1j, 1j], "complex64", "prod", -1),
    ],
)
async def test_a_reduction_stays_in_its_dtype(inputs, dtype, op, result):
    arrays = [np.array(value, dtype) for value in inputs]
    async with ranks(len(inputs)) as (group, *streams):
        for stream, array in zip(streams, arrays, strict=True):
            group.all_reduce(stream, array, op)
    assert {array.item() for array in arrays} == {result}


async def test_gathering_in_place_and_nothing_at_all():
    async with ranks(3) as (group, *streams):
        buffers = [filled(stream, [rank] * 3) for rank, stream in enumerate(streams)]
        for rank, stream in enumerate(streams):
            group.all_gather(stream, buffers[rank][rank : rank + 1], buffers[rank])
            group.all_to_all(stream, buffers[rank][:0], stream.device.alloc(0))
        assert await values(*buffers) == [[0, 1, 2]] * 3
    assert group.devices[0].findings == []


async def test_a_collective_starts_when_the_last_rank_arrives():
    async with ranks(2, small(link_bandwidth=4, launch_overhead=2)) as (group, a, b):
        for stream, duration in (a, 5), (b, 9):
            stream.launch(None, duration=duration)
            group.broadcast(stream, stream.device.alloc(3), 0)
        await a.synchronize()
        assert a.device.now == 9 + 2 + 12 / 4


async def test_a_ranks_calls_run_in_order_whatever_their_streams():
    async with ranks(2) as (group, a, b):
        a.launch(None, duration=50)
        x, y = filled(a, [1]), filled(b, [2])
        for first, buffer in (a, x), (b, y):
            group.all_reduce(first, buffer)
            group.all_reduce(first.device.stream(), buffer)
        assert await values(x, y) == [[6], [6]]
    assert a.device.findings == []


def one_way(group, stream, rank, x):
    group.recv(stream, x, 0) if rank else group.send(stream, x, 1)


@pytest.mark.parametrize(
    ("call", "ordered"),
    [
        (lambda group, stream, rank, x: group.all_reduce(stream, x), [0, 1]),
        (lambda group, stream, rank, x: group.broadcast(stream, x, 0), [0]),
        (lambda group, stream, rank, x: group.reduce(stream, x, 0), [1]),
        (one_way, [0]),
    ],
)
@pytest.mark.parametrize("writer", [0, 1])
async def test_ranks_are_ordered_only_along_the_data_flow(call, ordered, writer):
    async with ranks(2) as (group, *streams):
        shared = streams[0].device.alloc_host(1)
        streams[writer].launch(None, writes=[shared])
        for rank, stream in enumerate(streams):
            call(group, stream, rank, stream.device.alloc(1))
        streams[1 - writer].launch(None, reads=[shared])
    assert kinds(group.devices[0]) == ([] if writer in ordered else ["race"])


@pytest.mark.parametrize("reader", [0, 1])
@pytest.mark.parametrize("waits", [False, True])
async def test_another_stream_must_wait_for_a_result_but_may_read_a_roots_input(reader, waits):
    async with ranks(2) as (group, *streams):
        buffers = [stream.device.alloc(1) for stream in streams]
        for stream, buffer in zip(streams, buffers, strict=True):
            group.broadcast(stream, buffer, 0)
        other = group.devices[reader].stream()
        if waits:
            other.wait_stream(streams[reader])
        other.launch(None, reads=[buffers[reader]])
    assert kinds(other.device) == ([] if waits or reader == 0 else ["race"])


# Sends and receives


@pytest.mark.parametrize("seed", [None, 1, 2, 3])
async def test_transfers_pair_in_order_for_each_pair_and_apart_from_collectives(seed):
    async with ranks(3, seed=seed) as (group, a, b, c):
        got = [c.device.alloc(1, stream=c) for _ in range(3)]
        for buffer, source in zip(got, [1, 0, 0], strict=True):
            group.recv(c, buffer, source)
        for stream, value in (a, 1), (a, 2), (b, 3):
            group.send(stream, filled(stream, [value]), 2)
        for stream in a, b, c:
            group.all_reduce(stream, total := filled(stream, [1]))
        assert await values(*got, total) == [[3], [1], [2], [3]]
    assert a.device.findings == []


def shift(group, streams, batch):
    """Each rank sends its number to the next, and only then receives."""
    got = [stream.device.alloc(1, stream=stream) for stream in streams]
    for rank, stream in enumerate(streams):
        with batch():
            group.send(stream, filled(stream, [rank]), (rank + 1) % len(streams))
            group.recv(stream, got[rank], (rank - 1) % len(streams))
    return got


@pytest.mark.parametrize("count", [1, 2, 4])
async def test_sending_first_on_every_rank_hangs_unless_batched(count):
    async with ranks(count) as (group, *streams):
        with group.batch() if count == 2 else nullcontext():  # one around them all is as good
            got = shift(group, streams, group.batch)
        assert await values(*got) == [[(rank - 1) % count] for rank in range(count)]
        assert streams[0].device.findings == []
        shift(group, streams, nullcontext)
        with pytest.raises(ag.DeadlockError, match=r"(?s)each of these waits.*whose recv is queued.*batch"):
            await streams[0].synchronize()
    assert kinds(streams[0].device) == ["deadlock"]


async def test_a_batch_across_streams_follows_and_holds_up_each_of_them():
    async with ranks(2) as (group, *streams):
        seen = np.zeros((2, 1), "float32")
        for rank, sender in enumerate(streams):
            receiver = sender.device.stream()
            x, y = filled(sender, [rank + 1]), receiver.device.alloc(1)
            with group.batch():
                group.recv(receiver, y, 1 - rank)
                group.send(sender, x, 1 - rank)
            sender.launch(fill(0), writes=[x])
            receiver.copy(y, seen[rank])
    assert (seen.tolist(), sender.device.findings, sender.device.warnings) == ([[2], [1]], [], [])


async def test_a_batchs_own_waits_are_never_needless():
    async with ranks(2) as (group, *streams):
        for rank, sender in enumerate(streams):
            x, receiver = filled(sender, [1]), sender.device.stream()
            receiver.wait_stream(sender)
            with group.batch():
                group.recv(receiver, sender.device.alloc(1), 1 - rank)
                group.send(sender, x, 1 - rank)
    assert sender.device.warnings == []


async def test_a_batch_takes_only_its_own_tasks_transfers():
    async with ranks(2) as (group, a, b):
        go, y = asyncio.Event(), b.device.alloc(2, stream=b)

        async def receive(part):
            await go.wait()
            group.recv(b, y[part], 0)

        outside = asyncio.create_task(receive(0))
        with group.batch():
            inside = asyncio.create_task(asyncio.wait_for(outside, 5))
            group.send(a, filled(a, 1), 1)
            go.set()
            await inside
            assert (a.query(), a.query(), b.query()) == (False, True, False)  # only the receive is queued
            outlives = asyncio.create_task(receive(1))
        await outlives
        group.send(a, filled(a, 2), 1)
        assert await values(y) == [[1, 2]]


@pytest.mark.parametrize("spoil", [lambda stream: 1 / 0, ag.Stream.close])
async def test_a_batch_that_fails_enqueues_nothing(spoil):
    async with ranks(2) as (group, a, b):
        with pytest.raises((ZeroDivisionError, ag.StateError)), group.batch():
            group.send(a, a.device.alloc(1), 1)
            group.recv(b, b.device.alloc(1), 0)
            spoil(b)
        assert a.query()


@pytest.mark.parametrize(("profile", "overlaps"), [("ascend", False), ("cuda", False), ("cuda", True)])
async def test_two_receives_from_one_rank_in_a_batch(profile, overlaps):
    async with ranks(2, profile) as (group, a, b):
        x, y = filled(a, [1, 2]), b.device.alloc(2, stream=b)
        refusal = pytest.raises(ag.DeviceArgumentError, match="only one `recv` for rank 0")
        with refusal if profile == "ascend" else nullcontext(), group.batch():
            for part in 0, 1:
                group.recv(b, y[0 if overlaps else part], 0)
                group.send(a, x[part], 1)
        assert (await values(y) == [[1, 2]]) == (profile == "cuda" and not overlaps)
    assert kinds(a.device) == ["race"] * overlaps


# Mismatches and hangs


async def assert_usable(group, *streams):
    buffers = [filled(stream, [1]) for stream in streams]
    for stream, buffer in zip(streams, buffers, strict=True):
        group.all_reduce(stream, buffer)
    assert await values(*buffers) == [[len(streams)]] * len(streams)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("difference", "first", "second"),
    [
        ("kind", lambda g, s, x: g.all_reduce(s, x), lambda g, s, x: g.broadcast(s, x, 0)),
        ("size", lambda g, s, x: g.all_reduce(s, x), lambda g, s, x: g.all_reduce(s, x[:1])),
        ("dtype", lambda g, s, x: g.all_reduce(s, x), lambda g, s, x: g.all_reduce(s, np.zeros(2, "int32"))),
        ("root", lambda g, s, x: g.broadcast(s, x, 0), lambda g, s, x: g.broadcast(s, x, 1)),
        ("op", lambda g, s, x: g.all_reduce(s, x), lambda g, s, x: g.all_reduce(s, x, "max")),
        ("size", lambda g, s, x: g.send(s, x, 1), lambda g, s, x: g.recv(s, x[:1], 0)),
    ],
)
async def test_a_mismatch_fails_every_rank_once(difference, first, second, check):
    async with ranks(2, "ascend", check=check) as (group, a, b):
        first(group, a, a.device.alloc(2))
        second(group, b, b.device.alloc(2))
        for stream in a, b:
            with pytest.raises(
                ag.DeviceError, match=rf"(?s)differ in {difference}\n.*rank 0 .*rank 1 "
            ) as got:
                await stream.synchronize()
        await assert_usable(group, a, b)
    assert got.value.finding.kind == "collective-mismatch"
    assert not check or a.device.findings == [got.value.finding]


async def test_a_mismatch_shows_each_call_and_the_odd_one_among_many():
    with pytest.raises(ag.DeviceError, match="differ in size"):  # nobody synchronises, so the close does
        async with ranks(40) as (group, *streams, odd):
            for stream in streams:
                usual, _ = line(), group.all_reduce(stream, stream.device.alloc(8))
            other, _ = line(), group.all_reduce(odd, odd.device.alloc(4))
    [finding] = odd.device.findings
    assert lines(finding) == [usual] * 39 + [other]
    assert "collective 1 of 'world'" in finding.message
    assert "rank 0 calls all_reduce(size=8, dtype=float32, op=sum)" in finding.message
    assert "rank 39 calls all_reduce(size=4, dtype=float32, op=sum)" in finding.message
    assert "rank 38" not in finding.message


async def test_a_hang_names_who_has_not_called_and_a_late_call_ends_it():
    async with ranks(4) as (group, *streams):
        buffers = [filled(stream, [1]) for stream in streams]
        at, _ = line(), [group.all_reduce(streams[rank], buffers[rank]) for rank in (0, 2)]
        with pytest.raises(ag.DeadlockError) as got:
            await streams[0].synchronize()
        assert "collective 1 of 'world', which waits for ranks 1, 3, which have not called it" in str(
            got.value
        )
        assert (streams[0].device.findings, lines(got.value.finding)) == ([got.value.finding], [at])
        for rank in 1, 3:
            group.all_reduce(streams[rank], buffers[rank])
        assert await values(*buffers) == [[4]] * 4


async def test_a_call_that_is_never_matched_fails_the_close():
    with pytest.raises(ag.DeadlockError, match=r"transfer 1 from rank 0 to rank 1.*has not called"):
        async with ranks(2, wait_timeout=None) as (group, a, _):
            group.send(a, a.device.alloc(1), 1)
    assert kinds(a.device) == ["deadlock"]


async def test_a_rank_may_wait_for_a_peer_whose_task_calls_later():
    async def rank(stream):
        group.all_reduce(stream, x := filled(stream, [2]))
        return await values(x)

    async with ranks(2, wait_timeout=None) as (group, a, b):
        early = asyncio.create_task(rank(a))
        await idle()
        assert not early.done()
        assert (await rank(b), await early) == ([[4]], [[4]])
    assert a.device.findings == []


async def test_a_wait_for_what_follows_the_peers_collective_is_a_cycle():
    async with ranks(2, wait_timeout=None) as (group, a, b):
        group.all_reduce(a, a.device.alloc(1))
        b.wait_stream(a)
        group.all_reduce(b, b.device.alloc(1))
        with pytest.raises(ag.DeadlockError, match="rank 1, whose all_reduce is queued"):
            await a.synchronize()


@pytest.mark.parametrize("own_streams", [False, True])
@pytest.mark.parametrize("is_opposite", [False, True])
async def test_two_communicators_need_one_order_even_if_this_timing_gets_through(is_opposite, own_streams):
    async with ranks(2) as (world, *streams):
        groups, has_ended = [world, ag.Communicator(world.devices, "other")], False
        for rank, stream in enumerate(streams):
            for group in groups[::-1] if rank and is_opposite else groups:
                group.all_reduce(stream.device.stream() if own_streams else stream, stream.device.alloc(1))
        with suppress(ag.DeadlockError):
            await stream.device.synchronize()
            has_ended = True
    assert has_ended == (own_streams or not is_opposite)
    assert kinds(stream.device) == ["deadlock"] * is_opposite
    for finding in stream.device.findings:
        assert "device 0 first calls all_reduce as collective 1 of 'world'" in finding.message
        assert "device 1 first calls all_reduce as collective 1 of 'other'" in finding.message


@pytest.mark.parametrize("is_cyclic", [False, True])
async def test_overlapping_communicators(is_cyclic):
    async with ag.Device(check=True) as first:
        devices = peers(first, 3)
        pairs = [ag.Communicator([devices[rank], devices[rank - 1]]) for rank in range(3)]
        for rank, device in enumerate(devices):
            mine = [rank, (rank + 1) % 3]
            for pair in (mine if is_cyclic else sorted(mine)) * 2:
                pairs[pair].all_reduce(device.stream(), device.alloc(1))
    assert set(kinds(first)) == ({"deadlock"} if is_cyclic else set())


async def test_a_collective_spreads_what_a_failed_launch_left():
    async with ranks(2, "ascend") as (group, a, b):
        a.launch(boom, writes=[x := a.device.alloc(1)])
        group.all_reduce(a, x), group.all_reduce(b, filled(b, [1]))
        for stream in a, b:
            with pytest.raises(ag.DeviceError, match="boom"):
                await stream.synchronize()
        await assert_usable(group, a, b)


@pytest.mark.parametrize("calls_before", [(), (0,), (1,), (0, 1), (1, 1)])
async def test_nobody_waits_for_a_device_that_has_halted(calls_before):
    async with ranks(2, wait_timeout=None) as (group, *streams):
        streams[1].launch(boom)
        for rank in calls_before:
            group.all_reduce(streams[rank], np.zeros(1))
        with pytest.raises(ag.DeviceError, match="boom"):
            await streams[1].synchronize()
        for count in range(3):
            if count or 0 not in calls_before:
                group.all_reduce(streams[0], np.zeros(1))
            with pytest.raises(ag.DeviceError, match=r"(?s)rank 1 has failed.*boom"):
                await streams[0].synchronize()
        assert await values(filled(streams[0], [5])) == [[5]]
    assert streams[0].device.findings == []


async def test_the_order_of_calls_is_still_judged_after_a_peer_has_halted():
    async with ranks(3) as (world, a, b, halted):
        halted.launch(boom)
        world.all_reduce(a, np.zeros(1))
        for stream in halted, a:
            with pytest.raises(ag.DeviceError, match="boom"):
                await stream.synchronize()
        groups = [ag.Communicator([a.device, b.device]) for _ in range(2)]
        for device, order in (a.device, groups), (b.device, groups[::-1]):
            for group in order:
                group.all_reduce(device.stream(), np.zeros(1))
    assert kinds(a.device) == ["deadlock"]


READ_ONLY = np.broadcast_to(np.float32(0), 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, s, x: ag.Communicator([]), "a list of devices"),
        (lambda g, s, x: ag.Communicator(s.device), "a list of devices"),
        (lambda g, s, x: ag.Communicator([0, 1]), "a list of devices"),
        (lambda g, s, x: ag.Communicator([s.device, s.device]), "list each once"),
        (lambda g, s, x: ag.Communicator([s.device, ag.Device()]), "must be peers"),
        (lambda g, s, x: g.all_reduce(s.device.add_peer().stream(), x), "not in <Communicator 'world'>"),
        (lambda g, s, x: g.all_reduce(ag.Device().stream(), x), "not in <Communicator 'world'>"),
        (lambda g, s, x: g.all_reduce(x, s), "takes a Stream first"),
        (lambda g, s, x: g.all_reduce(s, g.devices[1].alloc(2)), "the peer 1"),
        (lambda g, s, x: g.all_reduce(s, [1.0]), "not on a list"),
        (lambda g, s, x: g.all_reduce(s, None), "not None"),
        (lambda g, s, x: g.all_gather(s, None, x), "not None"),
        (lambda g, s, x: g.all_to_all(s, x, None), "not None"),
        (lambda g, s, x: g.all_reduce(s, x, "mean"), "`op` is one of"),
        (lambda g, s, x: g.all_reduce(s, np.zeros(1, "V4")), "use a number type"),
        (lambda g, s, x: g.all_reduce(s, np.array(["a"])), "use a number type"),
        (lambda g, s, x: g.recv(s, READ_ONLY, 1), "read-only"),
        (lambda g, s, x: g.broadcast(s, READ_ONLY, 1), "read-only"),
        (lambda g, s, x: g.broadcast(s, x, 2), "`root` must be a rank .* from 0 to 1, not 2"),
        (lambda g, s, x: g.reduce(s, x, -1), "`root` must be a rank"),
        (lambda g, s, x: g.send(s, x, 2), "`to` must be a rank"),
        (lambda g, s, x: g.recv(s, x, g.devices[1]), "`source` must be a rank"),
        (lambda g, s, x: g.all_gather(s, x, x), "room for 1 and 2 parts"),
        (lambda g, s, x: g.all_gather(s, x, np.zeros(4, "int32")), "one dtype"),
        (lambda g, s, x: g.reduce_scatter(s, np.zeros(5, "float32"), x), "room for 2 and 1 parts"),
        (lambda g, s, x: g.all_to_all(s, x[:1], x[1:]), "room for 2 and 2 parts"),
    ],
)
async def test_a_bad_call_is_refused_and_takes_no_turn(call, message):
    async with ranks(2) as (group, a, b):
        with pytest.raises(ag.DeviceArgumentError, match=message):
            call(group, a, a.device.alloc(2))
        await assert_usable(group, a, b)
    assert a.device.findings == []


async def test_a_result_that_cannot_be_written_is_that_ranks_fault():
    async with ranks(2, "ascend") as (group, a, b):
        arrays = np.ones(2), np.ones(2)
        group.all_reduce(a, arrays[0]), group.all_reduce(b, arrays[1])
        arrays[0].flags.writeable = False
        with pytest.raises(ag.DeviceError, match="read-only"):
            await a.synchronize()
        await b.synchronize()
        assert arrays[1].tolist() == [2, 2]
