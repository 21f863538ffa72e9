import asyncio

import numpy as np
import pytest

import asyncgert as ag
from tests.helpers import settle


async def test_a_variable_is_split_once_in_init_and_shares_the_sessions_memory():
    g = ag.GraphBuilder()
    g.call(np.add, g.variable("w"), 1, kwargs={"out": g.variable("w")})
    graph = g.build({"w": g.variable("w")})
    assert [(node.type, node.keys) for node in graph.init.nodes] == [("SplitVariable", (ag.USE_MEMORY,))]
    async with ag.Session() as session:
        session.variables["w"] = weights = np.zeros(2)
        async with session.critical_section(ag.USE_MEMORY):
            loading = asyncio.create_task(session.load(graph))
            await settle()
            assert not loading.done()
        executor = await loading
        await executor.run()
        session.variables["w"] = np.zeros(2)
        assert (await executor.run())["w"] is weights
    assert weights.tolist() == [2, 2]


@pytest.mark.parametrize("known", [[], ["bias", "weight"]])
async def test_an_unknown_variable_fails_the_load_and_lists_the_known(known):
    """GE's case 27, (a) and (b). A session always has its variables, so "no manager" is an empty one."""
    g = ag.GraphBuilder()
    g.variable("wieght")
    async with ag.Session() as session:
        session.variables.update({name: [1.0] for name in known})
        with pytest.raises(ag.GraphError, match="no variable 'wieght'") as caught:
            await session.load(g.build())
    assert f"it has {known}" in str(caught.value)


async def test_a_device_variable_gives_both_shapes_and_the_same_storage():
    """GE's case 27 (c). The kernel has two inputs, not three, as it needs no allocator."""
    g, storage = ag.GraphBuilder(), np.zeros((1, 1, 2, 3))
    data = g.variable("v", placement="device")
    graph = g.build({"shape": g.variable_shape("v"), "data": data})
    [split] = graph.init.nodes
    assert (len(split.inputs), len(split.outputs), data.placement) == (2, 2, "device")
    async with ag.Session() as session:
        session.variables.bind("v", storage, origin_shape=[2, 3])
        session.variables["v"] += 1
        result = await session.run(graph)
        del session.variables["v"]
        assert len(session.variables) == 0
    assert result["shape"] == ((2, 3), (1, 1, 2, 3))
    assert result["data"] is storage
