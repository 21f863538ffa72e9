"""`out=` on the device, with and without trust."""

import numpy as np
import pytest

import asyncgert as ag
from tests.lowering.support import floats, serve
from tests.lowering.test_passes import two_layers
from tests.ops.support import assert_same

X = floats(5, 4, seed=1)
HIDDEN = X @ floats(3, 4).T
EXPECTED = {"hidden": HIDDEN, "y": np.maximum(HIDDEN, 0).reshape(1, -1)}

either_way = pytest.mark.parametrize("trusted", [False, True])


def lowered(trusted):
    return ag.lower(two_layers(), "device", streams=2, trust_shape_on_out_tensor=trusted)


def outs():
    return {name: np.full_like(array, 7) for name, array in EXPECTED.items()}


@either_way
async def test_launches_write_straight_into_the_callers_arrays(trusted):
    out = outs()
    [results], watcher = await serve(lowered(trusted), [{"x": X}], out=out)
    assert all(results[name] is out[name] for name in out)
    assert_same(out, EXPECTED)
    assert [seen.name for seen in watcher.seen if seen.kind == "copy"] == ["upload x"]


@either_way
async def test_a_streamed_or_missing_out(trusted):
    async with ag.Session(device=ag.Device()) as session:
        executor = await session.load(lowered(trusted))
        if trusted:
            with pytest.raises(ag.FeedError, match=r"missing \['y'\]"):
                await executor.run({"x": X}, out={"hidden": outs()["hidden"]})
            return
        async with executor.stream({"x": X}) as outputs:
            assert_same({name: value.copy() async for name, value in outputs}, EXPECTED)


@either_way
@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y.view(np.int32),
        lambda y: y[:, :-1],
        lambda y: np.full((1, 16), 7, np.float32),
        lambda y: np.broadcast_to(y, y.shape),
        lambda y: y.tolist(),
    ],
    ids=["dtype", "too small", "too large", "read-only", "a list"],
)
async def test_a_wrong_out_is_refused_before_anything_is_written(trusted, spoil):
    out = outs()
    async with ag.Session(device=ag.Device()) as session:
        executor = await session.load(lowered(trusted))
        for _ in "with nothing cached", "with the tiling cached":
            with pytest.raises(ag.FeedError):
                await executor.run({"x": X}, out=out | {"y": spoil(out["y"])})
            assert all((array == 7).all() for array in out.values())
            assert_same(await executor.run({"x": X}, out=outs()), EXPECTED)


async def test_trust_takes_another_shape_of_the_same_size_and_the_default_does_not():
    out = outs() | {"y": np.empty((3, 5), np.float32)}
    await serve(lowered(True), [{"x": X}], out=out)
    assert_same(out["y"].reshape(1, -1), EXPECTED["y"])
    with pytest.raises(ag.FeedError, match=r"float32\[1, 15\]"):
        await serve(lowered(False), [{"x": X}], out=out)


@either_way
@pytest.mark.parametrize("how", ["strided", "the feed"])
async def test_an_out_that_a_launch_cannot_take_is_filled_afterwards_or_refused(trusted, how):
    model = ag.ComputeGraph()
    x = model.input("x", "float32", (4, 4))
    model.output("y", model.op("Transpose", x))
    model.output("z", model.op("Neg", x))
    graph = ag.lower(model, "device", streams=2, trust_shape_on_out_tensor=trusted)
    feed = floats(4, 4)
    out = {"y": feed if how == "the feed" else np.empty((4, 8), np.float32)[:, ::2], "z": np.empty_like(feed)}
    if trusted:
        with pytest.raises(ag.FeedError, match="in place"):
            await serve(graph, [{"x": feed}], out=out)
    else:
        await serve(graph, [{"x": feed}], out=out)
        assert_same(out, {"y": floats(4, 4).T, "z": -floats(4, 4)})


@either_way
async def test_feeds_constants_shapes_and_repeats_as_outputs(trusted):
    model = ag.ComputeGraph()
    x = model.input("x", "float32", (2,))
    negative = model.op("Neg", x)
    values = {"x": x, "one": np.ones(2), "shape": model.op("Shape", negative), "a": negative, "b": negative}
    for name, value in values.items():
        model.output(name, value)
    feed = floats(2)
    expected = {"x": feed, "one": np.ones(2), "shape": np.array([2]), "a": -feed, "b": -feed}
    out = {name: np.empty_like(array) for name, array in expected.items()} if trusted else None
    graph = ag.lower(model, "device", trust_shape_on_out_tensor=trusted)
    [results], _ = await serve(graph, [{"x": feed}], out=out)
    assert_same(results, expected)
    arrays = [feed, *results.values()]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
