import asyncio
import weakref

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import ThreadGate, add, identity, release, run_once, settle


def mapping(kernel, **options):
    g = ag.GraphBuilder()
    return g.build({"out": g.map(lambda item: g.call(kernel, item, name="each"), g.feed("items"), **options)})


@pytest.mark.parametrize(("limit", "most"), [(None, 10), (3, 3), (1, 1)])
async def test_items_overlap_up_to_the_limit_and_keep_their_order(limit, most):
    running, seen = set(), []

    async def finishes_in_reverse(item):
        running.add(item)
        await settle(100 - 5 * item)
        seen.append(len(running))
        running.remove(item)
        return -item

    result = await run_once(mapping(finishes_in_reverse, limit=limit), {"items": range(10)})
    assert result == {"out": [-item for item in range(10)]}
    assert max(seen) == most


@pytest.mark.parametrize("make", [list, iter, np.array, dict.fromkeys])
@pytest.mark.parametrize("items", [[], [1, 2]])
async def test_any_iterable_will_do(make, items):
    assert await run_once(mapping(identity), {"items": make(items)}) == {"out": items}


async def test_the_callers_list_is_left_alone_and_bodies_may_return_tuples_or_nothing():
    g, items = ag.GraphBuilder(), [1, 2]
    feed = g.feed("items")
    graph = g.build(
        {
            "pairs": g.map(lambda item: (item, g.call(add, item, 10)), feed),
            "nothing": g.map(lambda item: g.call(identity, item, outputs=0), feed),
            "of holders": g.map(lambda item: g.call(len, item), [feed, "abc"]),
        }
    )
    result = await run_once(graph, {"items": items})
    assert result == {"pairs": [(1, 11), (2, 12)], "nothing": [None, None], "of holders": [2, 3]}
    assert items == [1, 2]


async def test_an_error_names_the_item_in_each_enclosing_map():
    g = ag.GraphBuilder()
    g.map(lambda row: g.map(lambda cell: g.call(int, cell, name="parse"), row), [["1"], ["2", "3", "x"]])
    with pytest.raises(ValueError, match=r"node 'parse' .* for item \[1\]\[2\]"):
        await run_once(g.build())


@pytest.mark.parametrize("items", ["text", b"bytes", 7, None, np.array(3)], ids=type)
async def test_items_that_are_no_list_name_the_node(items):
    with pytest.raises(ag.KernelError, match=r"^node 'crawl'.* maps over"):
        await run_once(mapping(identity, name="crawl"), {"items": items})


@pytest.mark.parametrize("limit", [0, -1, 1.5])
def test_a_bad_limit_names_the_node(limit):
    with pytest.raises(ag.GraphError, match=r"'crawl'.*limit must be a positive"):
        mapping(identity, limit=limit, name="crawl")


@pytest.mark.interpreted
async def test_only_the_limits_worth_of_items_is_alive(monkeypatch):
    live, counts = weakref.WeakSet(), []

    class Counted(ag.scheduler.control.Activation):
        def __init__(self, *args):
            super().__init__(*args)
            live.add(self)
            counts.append(len(live))

    monkeypatch.setattr(ag.scheduler.control, "Activation", Counted)
    g, log = ag.GraphBuilder(), []

    def body(item):
        page = g.call(asyncio.sleep, 0, item)
        g.guard(page, release, log)
        return g.call(add, page, 1)

    assert await run_once(g.build({"out": g.map(body, range(200), limit=4)})) == {"out": list(range(1, 201))}
    assert len(log) == 200
    assert max(counts) <= 2 * 4  # a worker may still refer to the item that it has just finished


async def test_guarded_results_last_as_long_as_the_list_is_needed():
    def body(item):
        handle = g.call(identity, item)
        g.guard(handle, release, log)
        return handle

    g, log = ag.GraphBuilder(), []
    handles = g.map(body, ["a", "b"])
    g.call(log.extend, handles)
    await run_once(g.build())
    assert log == ["a", "b", "release b", "release a"]
    with pytest.raises(ag.GraphError, match="is released by"):
        g.build({"handles": handles})


async def test_a_list_whose_items_all_return_after_a_cancellation_is_released():
    g, gate, log = ag.GraphBuilder(), ThreadGate(), []
    g.guard(g.map(lambda item: g.call(gate.wait, item), ["late"]), release, log)
    task = asyncio.create_task(run_once(g.build()))
    await gate.entered.wait()
    task.cancel()
    await settle()
    gate.open()
    await asyncio.wait([task])
    assert log == ["release ['late']"]
