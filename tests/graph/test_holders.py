"""What a holder offers: growing its node, its guarder and its placement."""

import functools

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import identity, run_once


async def echo(*args, **kwargs):
    return args, kwargs


async def test_a_node_gains_inputs_from_later_nodes_and_a_built_graph_does_not():
    g = ag.GraphBuilder()
    result = g.call(echo, 1)
    earlier = g.build({"out": result})
    result.append_inputs(g.call(identity, g.feed("x")), 3)
    assert await run_once(g.build({"out": result}), {"x": 2}) == {"out": ((1, 2, 3), {})}
    assert await run_once(earlier) == {"out": ((1,), {})}


@pytest.mark.parametrize("kwargs", [{}, {"name": "n"}])
async def test_appended_inputs_keep_nested_holders_keywords_and_run_time_keys_apart(kwargs):
    async def held_keys(*args, **kwargs):
        return args, kwargs, list(ag.current_session().snapshot().keys)

    g = ag.GraphBuilder()
    x = g.feed("x")
    result = g.call(held_keys, x, 1, kwargs=kwargs, keys=[g.feed("key")])
    result.append_inputs({"nested": x})
    result.append_inputs(x)
    outputs = await run_once(g.build({"out": result}), {"x": 0, "key": "tenant"})
    assert outputs["out"] == ((0, 1, {"nested": 0}, 0), kwargs, ["tenant"])


async def test_a_guarder_waits_for_a_node_that_gained_its_resource_even_in_a_finished_branch():
    g, log, inner = ag.GraphBuilder(), [], []
    g.cond(True, lambda: inner.append(g.call(lambda *args: log.append(("use", *args)))), lambda: None)
    resource = g.call(identity, "file")
    g.guard(resource, lambda value: log.append(("close", value)))
    inner[0].append_inputs(resource)
    await run_once(g.build())
    assert log == [("use", "file"), ("close", "file")]


@pytest.mark.parametrize("outputs", [0, 1, 2])
async def test_a_node_gains_outputs(outputs):
    g = ag.GraphBuilder()
    made = g.call(lambda: tuple("abc"), outputs=outputs, placement="device")
    first = [[], [made], made][outputs]
    added = (made[0] if outputs > 1 else made).append_outputs(3 - outputs)
    assert {holder.placement for holder in added} == {"device"}
    assert await run_once(g.build(dict(zip("xyz", [*first, *added], strict=True)))) == {
        "x": "a",
        "y": "b",
        "z": "c",
    }


REFUSED = {
    "wrong arguments for abs": lambda g: g.call(abs, 1).append_inputs(2),
    "its fallback is called as": lambda g: g.call(echo, fallback=lambda error: 0).append_inputs(1),
    "belongs to another builder": lambda g: g.call(echo).append_inputs(ag.GraphBuilder().feed("x")),
    "has no output": lambda g: g.call(echo).append_inputs(g.call(echo, outputs=0)),
    "feed 'x' calls no kernel": lambda g: g.feed("x").append_inputs(1),
    "'If'.* calls no kernel": lambda g: g.cond(True, lambda: 1, lambda: 2).append_outputs(),
    "is a guarder": lambda g: g.guard(g.feed("x"), echo).append_outputs(),
    "count must be": lambda g: g.call(echo).append_outputs(-1),
    "'y', which is no parameter of abs": lambda g: g.call(abs, 1, expects={"y": "host"}),
    "expects must be a dict": lambda g: g.call(abs, 1, expects="device"),
    "not 'npu'": lambda g: g.call(abs, 1, expects={"x": "npu"}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_mistakes_are_refused_with_their_line(message):
    with pytest.raises(ag.GraphError, match=message) as caught:
        REFUSED[message](ag.GraphBuilder())
    assert __file__ in str(caught.value)


async def test_refused_inputs_leave_the_node_as_it_was_and_a_cycle_is_found_at_build():
    g = ag.GraphBuilder()
    result = g.call(echo, 1)
    with pytest.raises(ag.GraphError):
        result.append_inputs([g.call(echo, outputs=0)])
    assert await run_once(g.build({"out": result})) == {"out": ((1,), {})}
    result.append_inputs(g.call(echo, result))
    with pytest.raises(ag.GraphError, match="cycle"):
        g.build()


async def test_a_node_after_the_guarder_runs_once_the_resource_is_wholly_released():
    g, log = ag.GraphBuilder(), []
    resource = g.feed("x")
    assert resource.guarder is None
    closed = g.guard(resource, lambda _: log.append("close"))
    g.guard(resource, lambda _: log.append("flush"))
    assert resource.guarder is closed
    g.call(log.append, "reopen", after=[resource.guarder])
    await run_once(g.build(), {"x": 1})
    assert log == ["flush", "close", "reopen"]


@ag.kernel(placement="host", expects={"x": "device", "rest": "device"})
def download(scale, x, *rest):
    return scale


def in_a_loop(g, x):
    g.while_loop(lambda state: g.const(False), lambda state: (g.call(download, 1, state),), (x,))


@pytest.mark.parametrize(
    "use",
    [
        lambda g, x: g.call(download, 1, x),
        lambda g, x: g.call(download, 1, kwargs={"x": x}),
        lambda g, x: g.call(download, 1, None, 2, {"nested": [x]}),
        lambda g, x: g.call(download, 1, None).append_inputs(x),
        lambda g, x: g.call(functools.partial(download, 1, None), x),
        lambda g, x: g.call(download, 1, g.cond(True, lambda: x, lambda: x)),
        lambda g, x: g.call(lambda x, /: x, x, expects={"x": "device"}),
        in_a_loop,
    ],
)
def test_placement_is_checked_where_both_sides_declare_it(use):
    g = ag.GraphBuilder()
    for fitting in g.call("AllocMemory", None, 4), g.variable("v", "device"), g.feed("x"), g.call(echo):
        use(g, fitting)
    with pytest.raises(ag.GraphError, match=r"expects a value on the device, but .* is on the host; copy"):
        use(g, g.call(download, g.call(echo, placement="host"), None))


async def test_the_built_in_kernels_for_hand_built_graphs_take_either_placement():
    g, device = ag.GraphBuilder(), ag.Device(check=True)
    stream, result = g.call("LeaseStreams", g.device(), 1), np.ones(4, np.float32)
    pinned = g.call(device.alloc_host, 4, placement="host", runs_on="loop")
    filled = g.call("LaunchKernel", stream, lambda out: out.fill(7), [], [pinned])
    copied = g.call("CopyMemory", stream, pinned, result, after=[filled])
    g.call("FreeMemory", pinned, after=[g.call("SyncStream", stream, after=[copied])])
    async with ag.Session(device=device) as session:
        await session.run(g.build())
    assert result.tolist() == [7] * 4
