"""Leases in the wait-for graph: a deadlock is raised exactly when no holder can ever release."""

import asyncio
import random

import pytest

import asyncgert as ag
from tests.device.support import idle, small
from tests.kernels.test_device_graphs import NOTHING_HELD, holdings
from tests.kernels.test_device_runs import graph_of, open_session


def lending(streams):
    return open_session(profile=small(max_streams=streams + 1), wait_timeout=None)


async def outcomes(*runs):
    return await asyncio.wait_for(asyncio.gather(*runs, return_exceptions=True), 20)


def kinds(results):
    return sorted(type(result).__name__ for result in results)


async def test_runs_that_hold_leases_and_want_more_do_not_wait_for_each_other_for_ever():
    both_hold = asyncio.Barrier(2)

    async def greedy(device):
        await device.lease(1)
        await both_hold.wait()
        await device.lease(1)

    async with lending(2) as session:
        graph = graph_of(greedy)
        assert kinds(await outcomes(session.run(graph), session.run(graph))) == ["DeadlockError", "dict"]


@pytest.mark.parametrize("last_to_wait", ["lease", "key"])
@pytest.mark.parametrize("held", ["by the run", "by a block", "over a nested run"])
async def test_a_cycle_between_a_lease_and_a_key_is_raised_at_once(held, last_to_wait):
    both_hold = asyncio.Barrier(2)

    async def hold_then(wait):
        await both_hold.wait()
        if wait == last_to_wait:
            await idle()

    async def wants_lease(device):
        await hold_then("lease")
        await device.lease(1)

    async def wants_key(*_):
        return None

    async def in_block(device):
        with await device.lease(1):
            await hold_then("key")
            async with session.critical_section("K"):
                pass

    async def nesting(device):
        await device.lease(1)
        await hold_then("key")
        await session.run(graph_of(wants_key, keys=["K"]))

    g = ag.GraphBuilder("lease first")
    g.call(wants_key, g.call(hold_then, "key", after=[g.call("LeaseStreams", g.device(), 1)]), keys=["K"])
    graph = {"by the run": g.build({}), "by a block": graph_of(in_block)}.get(held, graph_of(nesting))
    async with lending(1) as session:
        results = await outcomes(session.run(graph), session.run(graph_of(wants_lease, keys=["K"])))
        assert (kinds(results), holdings(session.device)) == (["DeadlockError", "dict"], NOTHING_HELD)
    [error] = [result for result in results if isinstance(result, ag.DeadlockError)]
    for line in "wants a lease of 1 streams", "holds a lease of 1 streams", "wants 'K'", "holds 'K'":
        assert line in str(error)


async def test_a_lease_that_a_block_will_return_is_no_deadlock_though_its_run_waits_for_the_key():
    both_hold, gate = asyncio.Barrier(3), asyncio.Event()

    async def borrows(device):
        with await device.lease(1):
            await both_hold.wait()
            await gate.wait()

    async def wants_lease(device):
        await both_hold.wait()
        await device.lease(1)

    g = ag.GraphBuilder("g")
    g.call(borrows, g.device()), g.call(idle, keys=["K"], after=[g.call(both_hold.wait)])
    async with lending(1) as session:
        runs = asyncio.gather(session.run(g.build({})), session.run(graph_of(wants_lease, keys=["K"])))
        await idle()
        gate.set()
        assert await runs == [{}, {"result": None}]


async def test_the_items_of_a_map_take_turns_at_the_streams():
    async def item(device, number):
        with await device.lease(2) as lease:
            lease.streams[0].launch(None, duration=10)
            await lease.streams[0].synchronize()
        return number

    g = ag.GraphBuilder("g")
    device = g.device()
    graph = g.build({"all": g.map(lambda number: g.call(item, device, number), g.const(range(6)))})
    async with lending(4) as session:
        assert (await session.run(graph), session.device.now) == ({"all": [*range(6)]}, 30)


@pytest.mark.parametrize(("streams", "expected"), [(2, ["DeadlockError", "dict"]), (4, ["dict", "dict"])])
async def test_a_run_whose_two_requests_queue_round_another_runs(streams, expected):
    async def lease_after(device, turns, count):
        for _ in range(turns):
            await asyncio.sleep(0)
        await device.lease(count)

    twice, once = ag.GraphBuilder("twice"), ag.GraphBuilder("once")
    twice.call(lease_after, twice.device(), 0, 2), twice.call(lease_after, twice.device(), 20, 2)
    once.call(lease_after, once.device(), 10, streams)
    async with lending(streams) as session:
        with await session.device.lease(streams):
            runs = [asyncio.create_task(session.run(g.build({}), detached=True)) for g in (twice, once)]
            await idle()
        assert kinds(await outcomes(*runs)) == expected


async def test_a_run_returns_all_of_its_leases_together():
    gate = asyncio.Event()

    async def two(device):
        await device.lease(1), await device.lease(1), await gate.wait()

    async with lending(2) as session:
        running = asyncio.create_task(session.run(graph_of(two)))
        await idle()
        waiting = asyncio.create_task(session.device.lease(2))
        await idle()
        gate.set()
        assert kinds(await outcomes(running, waiting)) == ["Lease", "dict"]


async def test_random_mixes_of_leases_and_keys_always_end_and_give_everything_back():
    async def mixed(device, rng, depth=0):
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(0)
        match rng.randrange(5) if depth < 3 else None:
            case 0:
                await device.lease(rng.randint(1, 2))
                await mixed(device, rng, depth + 1)
            case 1:
                with await device.lease(rng.randint(1, 2)):
                    await mixed(device, rng, depth + 1)
            case 2 | 3:
                async with session.critical_section(*rng.sample("JKL", rng.randint(1, 2))):
                    await mixed(device, rng, depth + 1)

    g, seen = ag.GraphBuilder("mixed"), set()
    device, rng = g.device(), g.feed("rng")
    g.call(mixed, device, rng), g.call(mixed, device, rng)
    graph = g.build({})
    for seed in range(160):
        async with lending(3) as session:
            runs = [session.run(graph, {"rng": random.Random(f"{seed}/{number}")}) for number in range(4)]
            seen.update(kinds(await outcomes(*runs)))
            assert holdings(session.device) == NOTHING_HELD, seed
    assert seen == {"DeadlockError", "dict"}
