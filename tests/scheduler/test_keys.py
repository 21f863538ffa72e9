"""Promise 2."""

import asyncio

import pytest

import asyncgert as ag
from tests.helpers import Gate, assert_nothing_left, cancel, forever, identity, note, settle, single


async def start(session, graph, **options):
    task = asyncio.create_task(session.run(graph, **options))
    await settle()
    return task


@pytest.mark.parametrize(("limits", "most"), [({}, 1), ({"db": 3}, 3)])
async def test_a_key_admits_its_limit_across_runs_graphs_and_sections(limits, most):
    inside, seen = [], []

    async def query():
        inside.append(1)
        seen.append(len(inside))
        await settle(5)
        inside.pop()

    async def by_hand():
        async with session.critical_section("db"):
            await query()

    graphs = [single(query, keys=["db"]), single(query, keys=["db", "other"])]
    async with ag.Session(limits=limits) as session:
        await asyncio.gather(*[session.run(graph) for graph in graphs * 4], by_hand(), by_hand())
    assert (len(seen), max(seen)) == (10, most)


async def test_a_waiter_for_two_keys_is_not_starved_by_waiters_for_one():
    log, gate = [], Gate()
    async with ag.Session() as session:
        tasks = [
            await start(session, single(gate.wait, keys=["a"])),
            await start(session, single(note, log, "both", keys=["a", "b"])),
            await start(session, single(note, log, "only b", keys=["b"])),
            await start(session, single(note, log, "unrelated", keys=["c"])),
        ]
        assert log == ["unrelated"]
        gate.open()
        await asyncio.gather(*tasks)
    assert log == ["unrelated", "both", "only b"]


async def test_a_waiter_reserves_only_one_slot():
    log = []
    async with ag.Session(limits={"b": 2}) as session, session.critical_section("a"):
        both = await start(session, single(note, log, "both", keys=["a", "b"]))
        await session.run(single(note, log, "only b", keys=["b"]))
        await cancel(both)
    assert log == ["only b"]


async def test_keys_in_opposite_orders_never_deadlock():
    g = ag.GraphBuilder()
    outputs = {str(i): g.call(asyncio.sleep, 0, i, keys=["a", "b"][:: (-1) ** i]) for i in range(20)}
    async with ag.Session() as session:
        assert list((await session.run(g.build(outputs))).values()) == list(range(20))


async def test_waiting_for_a_key_takes_no_worker_and_no_thread():
    g, log = ag.GraphBuilder(), []
    for _ in range(5):
        g.call(log.append, "keyed", keys=["k"])
    free = Gate()
    g.call(free.wait, g.call(log.append, "free"))
    async with ag.Session(threads=1) as session:
        executor = await session.load(g.build(), max_concurrency=1)
        async with session.critical_section("k"):
            task = asyncio.create_task(executor.run())
            await free.entered.wait()
            assert log == ["free"]
        free.open()
        await task
    assert log == ["free"] + ["keyed"] * 5


async def test_a_node_without_a_worker_does_not_sit_on_a_key_that_the_worker_needs():
    log, gate = [], Gate()

    async def late_section():
        await gate.wait()
        async with ag.current_session().critical_section("k"):
            log.append("section")

    g = ag.GraphBuilder()
    for number in range(3):
        g.call(note, log, number, keys=["k"])
    g.call(late_section)
    async with ag.Session() as session:
        executor = await session.load(g.build(), max_concurrency=1)
        async with session.critical_section("k"):
            task = asyncio.create_task(executor.run())
            await gate.entered.wait()
        gate.open()
        await task
    assert log == ["section", 0, 1, 2]


async def test_a_node_without_a_worker_is_not_held_up_by_one_that_waits_for_another_key():
    g, log, gate = ag.GraphBuilder(), [], Gate()
    g.call(note, log, "both", keys=["a", "b"])
    g.call(note, log, "first", keys=["a"])
    g.call(note, log, "second", keys=["a"])
    g.call(gate.wait)
    async with ag.Session(limits={"a": 2}) as session:
        executor = await session.load(g.build(), max_concurrency=1)
        other = Gate()
        holder = await start(session, single(other.wait, keys=["a"]))
        async with session.critical_section("a"):
            task = asyncio.create_task(executor.run())
            await gate.entered.wait()
        async with session.critical_section("b"):
            gate.open()
            await settle()
            assert not log
            other.open()
            await settle()
            assert log == ["first", "second"]
        await asyncio.gather(holder, task)
        assert_nothing_left(session)


async def test_a_request_under_held_keys_goes_ahead_of_waiters_that_hold_nothing():
    log, gate = [], Gate()

    async def outer():
        await gate.wait()
        await ag.current_session().run(single(note, log, "nested", keys=["b"]))

    async with ag.Session() as session:
        first = await start(session, single(outer, keys=["a"]))
        second = await start(session, single(note, log, "reserver", keys=["a", "b"]))
        gate.open()
        await asyncio.gather(first, second)
    assert log == ["nested", "reserver"]


@pytest.mark.parametrize("how", ["directly", "in a task"])
async def test_asking_for_an_ancestors_key_is_a_deadlock_that_names_the_cycle(how):
    async def parent():
        run = ag.current_session().run(single(identity, keys=["k"], name="child"))
        await (run if how == "directly" else asyncio.create_task(run))

    async with ag.Session() as session:
        with pytest.raises(ag.DeadlockError) as caught:
            await session.run(single(parent, keys=["k"], name="parent"))
        assert_nothing_left(session)
    wants, holds = caught.value.cycle
    assert "'child'" in wants and "wants 'k'" in wants
    assert "'parent'" in holds and "holds 'k'" in holds


async def test_a_detached_run_or_section_just_waits_its_turn():
    background = []

    async def section():
        async with ag.current_session().critical_section("k", detached=True):
            return "section"

    async def parent():
        run = ag.current_session().run(single(identity, 7, keys=["k"]), detached=True)
        background.extend(map(asyncio.create_task, [run, section()]))
        await settle()
        assert not any(task.done() for task in background)

    async with ag.Session() as session:
        await session.run(single(parent, keys=["k"]))
        assert await asyncio.gather(*background) == [{"out": 7}, "section"]


async def test_only_the_last_free_slot_makes_a_deadlock():
    gates = [Gate(), Gate()]

    async def twice(gate):
        await gate.wait()
        async with ag.current_session().critical_section("k"):
            return "done"

    async with ag.Session(limits={"k": 2}) as session:
        first, second = [await start(session, single(twice, gate, keys=["k"])) for gate in gates]
        gates[0].open()
        await settle()
        assert not first.done()
        gates[1].open()
        with pytest.raises(ag.DeadlockError):
            await second
        assert await first == {"out": "done"}


async def test_crossed_critical_sections_outside_any_graph_are_a_deadlock():
    async def crossed(outer, inner):
        async with session.critical_section(outer):
            await settle(3)
            async with session.critical_section(inner):
                return "done"

    async with ag.Session() as session:
        done, error = await asyncio.gather(crossed("a", "b"), crossed("b", "a"), return_exceptions=True)
    assert done == "done"
    assert len(error.cycle) == 4
    assert __file__ in str(error)


async def test_outside_a_graph_a_section_waits_for_its_own_run_but_not_for_a_task():
    graph = single(identity, 1, keys=["k"])
    async with ag.Session() as session:
        async with session.critical_section("k"):
            task = await start(session, graph)
            assert not task.done()
            with pytest.raises(ag.DeadlockError):
                await session.run(graph)
        assert await task == {"out": 1}


async def test_a_deadlock_spares_a_guarder_if_it_can():
    log, gate = [], Gate()
    g = ag.GraphBuilder()
    g.guard(g.call(gate.wait, "released"), log.append, keys=["b"], runs_on="loop")

    async def holds_a():
        await ag.current_session().run(g.build())

    async def holds_b():
        async with ag.current_session().critical_section("a"):
            pass

    async with ag.Session() as session:
        first = await start(session, single(holds_a, keys=["a"]))
        second = await start(session, single(holds_b, keys=["b"]))
        gate.open()
        with pytest.raises(ag.DeadlockError):
            await second
        await first
    assert log == ["released"]


@pytest.mark.parametrize("turns", range(8))
async def test_a_timeout_or_cancellation_strands_no_key(turns):
    log, timeouts = [], []

    async def k1():
        async with asyncio.timeout(None) as timeout:
            timeouts.append(timeout)
            await forever()

    async with ag.Session() as session:
        first = await start(session, single(k1, keys=["K"]))
        second = await start(session, single(forever, keys=["K"]))
        fourth = await start(session, single(forever, keys=["J", "K"]))
        third = await start(session, single(note, log, "k3", keys=["K"]))
        timeouts[0].reschedule(0)
        await settle(turns)
        await cancel(second)
        await cancel(fourth)
        await third
        with pytest.raises(TimeoutError):
            await first
        assert_nothing_left(session)
    assert log == ["k3"]


async def test_nested_runs_finish_although_their_parents_fill_every_worker():
    async def descend(depth):
        return (await executor.run({"depth": depth - 1}))["total"] if depth else 1

    g = ag.GraphBuilder()
    depth = g.feed("depth")
    graph = g.build({"total": g.call(sum, [g.call(descend, depth), g.call(descend, depth)])})
    async with ag.Session(threads=2) as session:
        executor = await session.load(graph, max_concurrency=2)
        assert await executor.run({"depth": 3}) == {"total": 16}


async def test_a_reservation_made_under_an_unrelated_section_does_not_stall_a_holder():
    async def wants_k():
        await gate.wait()
        async with session.critical_section("k"):
            log.append("holder of j")

    log, gate, holds_k = [], Gate(), Gate()
    async with ag.Session() as session:
        tasks = [await start(session, single(holds_k.wait, keys=["k"]))]
        tasks.append(await start(session, single(wants_k, keys=["j"])))
        async with session.critical_section("unrelated"):
            tasks.append(await start(session, single(note, log, "reserver", keys=["j", "k"])))
        gate.open()
        await settle()
        holds_k.open()
        await asyncio.gather(*tasks)
    assert log == ["holder of j", "reserver"]


async def test_waiting_for_another_tasks_load_is_part_of_the_wait_for_graph():
    async def holds_db():
        await gate.wait()
        await session.run(inner)

    g, gate = ag.GraphBuilder("inner"), Gate()
    with g.init():
        g.call(identity, keys=["db"])
    inner = g.build()
    async with ag.Session() as session:
        holder, loader = await start(session, single(holds_db, keys=["db"])), await start(session, inner)
        gate.open()
        with pytest.raises(ag.DeadlockError, match="the load of graph 'inner'"):
            await holder
        assert await loader == {}


async def test_a_detached_first_run_loads_detached_too():
    g, background = ag.GraphBuilder(), []
    with g.init():
        loaded = g.call(identity, 7, keys=["k"])

    async def parent():
        run = ag.current_session().run(g.build({"out": loaded}), detached=True)
        background.append(asyncio.create_task(run))
        await settle()

    async with ag.Session() as session:
        await session.run(single(parent, keys=["k"]))
        assert await background[0] == {"out": 7}
