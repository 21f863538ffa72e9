import weakref

import pytest

import asyncgert as ag
from tests.helpers import fail, identity, note, release, run_once, settle


async def use(log, entry, *_):
    await settle()
    log.append(entry)


def guarded(g, log, value):
    resource = g.call(identity, value)
    g.guard(resource, release, log)
    return resource


async def test_a_guarder_waits_for_consumers_added_before_and_after_it():
    """GE's case 22, except that GE misses the earlier consumer and lets Foo be an output."""
    g, log = ag.GraphBuilder(), []
    foo = g.call(identity, "foo")
    g.call(use, log, "before", foo, name="earlier")
    g.guard(foo, release, log, name="free")
    g.call(use, log, "after", {"nested": [foo]}, name="bar")
    graph = g.build()
    assert [graph.nodes[index].name for index in graph.nodes[-1].after] == ["earlier", "bar"]
    await run_once(graph)
    assert log == ["before", "after", "release foo"]
    with pytest.raises(ag.GraphError, match="output 'foo' is released by node 'free'"):
        g.build({"foo": foo})


async def test_a_guarder_waits_for_the_container_of_a_nested_consumer():
    """GE's case 23."""
    g, log = ag.GraphBuilder(), []
    data, foo = g.feed("data"), guarded(g, log, "foo")
    g.cond(data, lambda: g.call(use, log, "inner", foo, data), lambda: 0, name="bar")
    graph = g.build()
    producer, bar, guarder = graph.nodes
    assert bar.inputs == (*graph.main.parameters, *producer.outputs)
    assert (guarder.type, guarder.after) == ("release", (1,))
    await run_once(graph, {"data": True})
    assert log == ["inner", "release foo"]


async def test_init_runs_at_load_and_its_guarders_at_unload():
    """GE's case 26. GE frees Foo1 during Init; here Foo2 may rely on it, so it lasts until unload too."""
    g, log = ag.GraphBuilder(), []
    with g.init():
        foo1 = guarded(g, log, "foo1")
        first, second = g.call(note, log, ("foo2", "other"), foo1, g.const_data("c"), outputs=2)
    g.guard(first, lambda value, parent: log.append(f"release {value} of {parent}"), foo1)
    with g.deinit():
        g.call(use, log, "deinit", first)
    async with ag.Session() as session:
        executor = await session.load(g.build({"first": first, "second": second}), {"c": 1})
        for _ in range(2):
            assert await executor.run() == {"first": "foo2", "second": "other"}
        assert log == [("foo2", "other")]
        await executor.unload()
        assert log[1:] == ["deinit", "release foo2 of foo1", "release foo1"]


async def test_release_after_ref_from_and_stacked_guarders():
    g, log = ag.GraphBuilder(), []
    block = guarded(g, log, "block")
    g.guard(block, lambda _: log.append("flush"))
    view = g.call(identity, "view", block)
    view.ref_from(block)
    used = g.call(use, log, "use view", view)
    view.release_after(g.call(use, log, "unrelated", after=used))
    await run_once(g.build())
    assert log == ["use view", "unrelated", "flush", "release block"]
    with pytest.raises(ag.GraphError, match="output 'view' is released"):
        g.build({"view": view})


async def test_release_after_reaches_into_and_out_of_branches():
    def branch():
        inner = guarded(g, log, "inner")
        inner.release_after(slow)
        outer.release_after(g.call(use, log, "in branch", inner))

    g, log = ag.GraphBuilder(), []
    slow, outer = g.call(use, log, "slow"), guarded(g, log, "outer")
    g.cond(True, branch, lambda: None)
    await run_once(g.build())
    assert log == ["slow", "in branch", "release inner", "release outer"]


async def test_an_unguarded_value_lives_as_long_as_its_alias():
    g = ag.GraphBuilder()
    owner = g.call(type("Owner", (), {}))
    pointer = g.call(weakref.ref, owner)
    pointer.ref_from(owner)
    result = await run_once(
        g.build({"alive": g.call(lambda ref: ref() is not None, pointer), "ref": pointer})
    )
    assert result["alive"]


@pytest.mark.parametrize("fails", [False, True])
async def test_a_value_that_leaves_two_branches_is_released_after_its_outer_consumers(fails):
    def acquire():
        connection = g.call(identity, "connection")
        g.guard(connection, lambda value, pool: log.append(f"give {value} to {pool}"), pool)
        return connection

    g, log = ag.GraphBuilder(), []
    pool = guarded(g, log, "pool")
    out = g.cond(True, lambda: g.cond(True, acquire, lambda: None or 0), lambda: guarded(g, log, "other"))
    used = g.call(use, log, "use", out)
    if fails:
        g.call(fail, KeyError(), used, out)
        with pytest.raises(KeyError):
            await run_once(g.build())
    else:
        await run_once(g.build())
    assert log == ["use", "give connection to pool", "release pool"]
    with pytest.raises(ag.GraphError, match="output 'out' is released"):
        g.build({"out": out})


async def test_guarded_loop_state_is_released_once_the_next_iteration_is_done_with_it():
    def body(count, previous):
        made = g.call(identity, count, g.call(use, log, previous))
        g.guard(made, release, log)
        return g.call(int.__sub__, count, 1), made

    g, log = ag.GraphBuilder(), []
    _, last = g.while_loop(lambda count, _: count, body, (3, "start"))
    g.call(use, log, last)
    await run_once(g.build())
    assert log == ["start", 3, "release 3", 2, "release 2", 1, "release 1"]


async def test_a_guarded_predicate_is_read_before_its_release():
    def cond(count):
        items = g.call(lambda n: [0] * n, count)
        g.guard(items, lambda items: log.append(len(items)) or items.clear())
        return items

    g, log = ag.GraphBuilder(), []
    g.while_loop(cond, lambda count: (g.call(int.__sub__, count, 1),), (2,))
    await run_once(g.build())
    assert log == [2, 1, 0]


async def test_feeds_and_constants_can_be_guarded():
    g, log = ag.GraphBuilder(), []
    for value in g.feed("x"), g.const("constant"):
        g.guard(value, release, log)
        g.cond(True, lambda value=value: g.call(use, log, value), lambda: 0)
    await run_once(g.build(), {"x": "feed"})
    assert log.index("feed") < log.index("release feed")
    assert log.index("constant") < log.index("release constant")


async def test_a_resource_is_not_made_until_its_guarders_arguments_exist():
    g, log = ag.GraphBuilder(), []
    g.guard(g.call(note, log, "made"), identity, g.call(fail, KeyError(), g.call(settle)))
    with pytest.raises(KeyError):
        await run_once(g.build())
    assert log == []


def test_impossible_guarders_are_refused():
    g = ag.GraphBuilder()
    resource = g.call(identity)
    g.guard(resource, identity, g.call(identity, resource))
    with pytest.raises(ag.GraphError, match="arguments must exist before the resource"):
        g.build()

    g = ag.GraphBuilder()
    g.guard(g.feed("x"), identity, g.call(identity))
    with pytest.raises(ag.GraphError, match="feed 'x' exists before its argument"):
        g.build()

    g = ag.GraphBuilder()
    with g.init():
        resource = g.call(identity)
    with pytest.raises(ag.GraphError, match="not visible in 'Init'"):
        g.guard(resource, identity, g.feed("x"))
    with pytest.raises(ag.GraphError, match="at unload"):
        g.call(identity, after=g.guard(resource, identity))
