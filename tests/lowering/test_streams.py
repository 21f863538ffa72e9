"""Stream assignment, events and memory, judged by the checker, by NumPy and by onnxruntime."""

import asyncio

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.lowering import mutation, stream_work
from benchmarks import bench_lowering
from tests.lowering import sweep
from tests.lowering.support import floats, random_model, serve, types
from tests.ops.support import assert_same


def findings_of(graph, requests, seed=None):
    device = ag.Device(check=True, seed=seed)
    asyncio.run(serve(graph, requests, device))
    return device.findings


@pytest.mark.parametrize("seed", range(24))
def test_random_models_are_right_and_have_no_needless_wait(seed):
    model, compute = random_model(seed, labels=["a", "b"] * (seed % 2))
    graph = ag.lower(model, "device", streams=2 + seed % 5)
    arrays = [floats(rows, 8) for rows in (0, 1, 5, 40)]
    device = ag.Device(check=True, seed=seed)
    results, _ = asyncio.run(serve(graph, [{"x": x} for x in arrays], device))
    assert_same(results, list(map(compute, arrays)))
    assert (device.findings, device.warnings) == ([], [])


@pytest.mark.parametrize("seed", range(24))
def test_random_models_with_fallbacks_fill_their_out_arrays(seed):
    model, compute = random_model(seed, labels=["a"] * (seed % 2), mixed=True)
    graph = ag.lower(model, "device", streams=1 + seed % 4, trust_shape_on_out_tensor=seed % 3 == 0)
    x, device = floats(5, 8), ag.Device(check=True, seed=seed)
    out = {name: np.empty_like(x) for name in model.outputs}
    asyncio.run(serve(graph, [{"x": x}], device, out=out))
    assert_same(out, compute(x))
    assert (device.findings, device.warnings) == ([], [])


@pytest.mark.parametrize("seed", range(10))
def test_deleting_any_one_wait_gives_a_finding(seed):
    graph = ag.lower(random_model(seed, labels=["a"] * (seed % 2))[0], "device", streams=4)
    assert mutation.waits(graph)
    for wait in mutation.waits(graph):
        assert "race" in {f.kind for f in findings_of(mutation.without(graph, wait), [{"x": floats(3, 8)}])}


def test_a_free_that_ignored_other_streams_would_be_found(monkeypatch):
    monkeypatch.setattr(
        stream_work.StreamWork, "_free", lambda self, m, pool: self._g.guard(m.data, "FreeMemory")
    )
    graph = ag.lower(random_model(0, 60)[0], "device", streams=4)
    assert "use-after-free" in {finding.kind for finding in findings_of(graph, [{"x": floats(3, 8)}])}


def fan(labels, sizes):
    """One MatMul for each label and size, on one input."""
    model = ag.ComputeGraph()
    x = model.op("Relu", model.input("x", "float32", ("batch", 64)), name="first")
    parts = [
        model.op("MatMul", x, floats(64, size), name=f"m{i}", attrs={"_stream_label": label})
        for i, (label, size) in enumerate(zip(labels, sizes, strict=True))
    ]
    model.output("y", model.op("Concat", *parts, name="last", attrs={"axis": 1}))
    return model


async def launches(model, streams):
    _, watcher = await serve(ag.lower(model, "device", streams=streams), [{"x": floats(1, 64)}])
    return watcher.launches()


async def test_each_label_has_a_stream_to_itself_and_the_users_label_wins():
    model = fan(["a", "a", "b", "b", ""], [8] * 5)
    model.node("m3").attrs["_user_stream_label"] = "a"
    on = {name: seen.stream for name, seen in (await launches(model, 4)).items()}
    assert on["m0"] == on["m1"] == on["m3"] != on["m2"]
    assert {on["m0"], on["m2"]}.isdisjoint({on["first"], on["m4"], on["last"]})
    assert len({seen.stream for seen in (await launches(model, 1)).values()}) == 1


async def test_the_long_branch_gets_a_stream_and_the_short_ones_share_the_other():
    seen = await launches(fan([""] * 3, [32, 32, 500]), 2)
    assert seen["m0"].stream == seen["m1"].stream != seen["m2"].stream
    assert (seen["m2"].start, seen["m2"].end) == pytest.approx((seen["first"].end, seen["last"].start))


def test_no_wait_is_added_where_the_host_has_waited_already():
    model = ag.ComputeGraph()
    x = model.op("Relu", model.input("x", "float32", (4,)), attrs={"_stream_label": "a"})
    model.output("y", model.op("Add", x, model.op("Sign", x), attrs={"_stream_label": "b"}))
    graph = ag.lower(model, "device", streams=2)
    assert (types(graph.main)["SelectStream"], mutation.waits(graph)) == (2, [])
    assert not [finding for seed in range(8) for finding in findings_of(graph, [{"x": floats(4)}], seed)]


async def test_32_runs_share_a_device_that_has_room_for_two():
    model, compute = random_model(1)
    graph = ag.lower(model, "device", streams=3)
    profile = ag.DeviceProfile(max_streams=8, max_events=2 * types(graph.main)["SendEvents"], memory=1 << 16)
    device, arrays = ag.Device(profile, check=True, seed=5), [floats(8, 8, seed=n) for n in range(32)]
    results, watcher = await serve(graph, [{"x": x} for x in arrays], device)
    assert_same(results, list(map(compute, arrays)))
    assert len({seen.stream for seen in watcher.seen}) == 6 and not device.findings


async def test_a_long_chain_reuses_its_blocks_across_streams():
    model = ag.ComputeGraph()
    x = model.input("x", "float32", (1 << 19,))  # one segment
    for number in range(40):
        x = model.op("Neg", x, attrs={"_stream_label": "ab"[number % 2]})
    model.output("y", x)
    device = ag.Device()
    await serve(ag.lower(model, "device", streams=2), [{"x": floats(1 << 19)}], device)
    assert device.usage().memory.peak_reserved <= 4 * (2 << 20)


async def test_cancelling_at_any_turn_leaves_nothing_behind():
    model, compute = random_model(2, labels=["a"])
    feeds, device = {"x": floats(4, 8)}, ag.Device(check=True, seed=1)
    async with ag.Session(device=device) as session:
        executor = await session.load(ag.lower(model, "device", streams=4))
        idle = device.usage()
        for turns in range(1, 30):
            run = asyncio.create_task(executor.run(feeds))
            for _ in range(turns):
                await asyncio.sleep(0)
            run.cancel()
            await asyncio.wait([run])
            now = device.usage()
            assert (now.streams, now.events, now.memory.allocated) == (1, 0, idle.memory.allocated)
        assert_same(await executor.run(feeds), compute(feeds["x"]))
    assert not device.findings


@pytest.mark.parametrize(
    ("make", "streams"), [(sweep.minilm, 8), (sweep.resnet50, 2), (sweep.inception_v1, 4)]
)
def test_real_models_equal_onnxruntime_with_no_finding(make, streams):
    sweep.check(make, [streams], [streams])


def test_inception_meets_its_targets_for_virtual_time_events_and_memory():
    figures = list(bench_lowering.inception())
    assert len(figures) == 5 and [str(figure) for figure in figures if not figure.met] == []


@pytest.mark.parametrize("streams", [0, 1.5, "4", True])
def test_a_bad_stream_count_is_refused(streams):
    with pytest.raises(ag.ModelError, match="streams must be"):
        ag.lower(ag.ComputeGraph(), "device", streams=streams)


@pytest.mark.parametrize("option", ["trust_shape_on_out_tensor", "deterministic", "memcheck", "dump"])
def test_an_option_of_the_wrong_type_is_named(option):
    with pytest.raises(ag.ModelError, match=f"{option} must be .*, not 'no'"):
        ag.lower(ag.ComputeGraph(), "device", **{option: "no"})


def test_a_numpy_boolean_serves_as_a_flag():
    model = ag.ComputeGraph()
    model.output("y", model.op("Neg", model.input("x", "float32", (2,))))
    graph = ag.lower(model, "device", trust_shape_on_out_tensor=np.True_)
    assert "InferShape" not in {node.type for node in graph.nodes}


def test_streams_without_the_device_are_refused():
    with pytest.raises(ag.ModelError, match="placement='device'"):
        ag.lower(ag.ComputeGraph(), streams=np.int64(2))
