"""What goes where on the device placement, and what its failures look like."""

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.lowering.device import DeviceLowering
from asyncgert.lowering.stream_work import PlannedBuffer
from tests import models
from tests.lowering.support import Watcher, floats, serve, types
from tests.ops.support import assert_same, parse, run


def dense():
    model = ag.ComputeGraph()
    product = model.op("MatMul", model.input("x", "float32", ("rows", 64)), floats(64, 64), name="product")
    model.output("y", model.op("Relu", product, name="relu"))
    return model


def agrees_with_onnxruntime(text, *requests):
    """Returns the main graph's kernels."""
    source = parse(text)
    for feeds in requests:
        assert_same(run(source, feeds, "device", streams=3), models.oracle(source)(feeds))
    return types(ag.lower(ag.load_onnx(source), "device").main)


def test_an_operators_kernels_and_their_keys():
    graph = ag.lower(dense(), "device")
    assert {node.type: node.keys for node in graph.nodes if node.compute_node == "product"} == {
        "CopyH2D": (ag.USE_MEMORY, ag.LAUNCH),
        "InferShape": (),
        "CalcTensorSizeFromShape": (),
        "AllocMemory": (ag.USE_MEMORY,),
        "Tiling": (),
        "LaunchKernelWithHandle": (ag.LAUNCH,),
        "FreeMemory": (ag.USE_MEMORY,),
    }
    assert next(node for node in graph.nodes if node.type == "Tiling").location.file == __file__


async def test_weights_go_up_once_and_the_host_runs_ahead_of_the_device():
    device, enqueued = ag.Device(), []

    class Clock(ag.Observer):
        def submitted(self, op):
            if op.kind in ("launch", "copy"):
                enqueued.append((op.name, device.now))

    device.add_observer(Clock())
    async with ag.Session(device=device) as session:
        executor = await session.load(ag.lower(dense(), "device"))
        assert [name for name, _ in enqueued] == ["upload constant_0"]
        for _ in range(2):
            enqueued.clear()
            start = device.now
            await executor.run({"x": floats(2, 64)})
            assert enqueued == [(name, start) for name in ("upload x", "product", "relu", "download y")]
        await executor.unload()
        assert device.usage().memory.allocated == 0


async def test_a_feeds_default_is_a_weight_until_it_is_given():
    model = ag.ComputeGraph()
    model.output("y", model.op("Neg", model.input("w", "float32", (2,), default=np.float32([1, 2]))))
    results, watcher = await serve(ag.lower(model, "device"), [{}, {"w": [3, 4]}, {}])
    assert [result["y"].tolist() for result in results] == [[-1, -2], [-3, -4], [-1, -2]]
    assert [seen.name for seen in watcher.seen].count("upload w") == 1


def test_shape_arithmetic_stays_on_the_host():
    kernels = agrees_with_onnxruntime(
        """g (float[a, b] x) => (float[] y) <int64[1] one = {1}> {
            r = Relu(x)
            shape = Shape(r)
            rank = Shape(shape)
            ones = ConstantOfShape<value = int64[1] {1}>(rank)
            wider = Mul(shape, ones)
            target = Concat<axis = 0>(one, wider)
            y = Expand(r, target)
        }""",
        {"x": floats(2, 3)},
        {"x": floats(0, 3)},
    )
    assert (kernels["LaunchKernelWithHandle"], kernels["CopyD2H"], kernels["CopyH2D"]) == (2, 0, 1)


def test_data_dependent_shapes_and_operators_without_a_rule_fall_back():
    kernels = agrees_with_onnxruntime(
        """g (float[n] x, int64[1] k) => (float[] y, float[] z) {
            r = Relu(x)
            at = NonZero(r)
            picked = Gather(r, at)
            y = Sqrt(picked)
            length = Abs(k)
            start = Sub(k, k)
            z = Slice(r, start, length)
        }""",
        {"x": floats(9), "k": np.array([-3])},
        {"x": -np.ones(4, np.float32), "k": np.array([0])},
    )
    assert (kernels["NonZero"], kernels["CopyD2H"], kernels["LaunchKernelWithHandle"]) == (1, 3, 6)


def test_strings_and_sequences_stay_on_the_host():
    kernels = agrees_with_onnxruntime(
        """g (string[2] words, int64[2] x) => (string[] all, int64[] y) <int64 first = {0}> {
            n = Neg(x)
            digits = Cast<to = 8>(n)
            row = Identity(words)
            all = Concat<axis = 0>(row, digits)
            pair = SequenceConstruct(n, x)
            same = Identity(pair)
            head = SequenceAt(same, first)
            y = Abs(head)
        }""",
        {"words": np.array(["a", "b"], object), "x": np.array([1, -2])},
    )
    assert kernels["LaunchKernelWithHandle"] == 2


@pytest.mark.parametrize("trips", [0, 1, 4])
def test_subgraphs_launch_too_and_read_what_other_streams_wrote(trips):
    kernels = agrees_with_onnxruntime(
        """g (float[3] x, int64 n) => (float[3] y, float[] each) <float[3] w = {1, 2, 3}, float zero = {0}> {
            a = Tanh(x)
            b = Exp(x)
            c = Mul(b, w)
            last, each = Loop(n, "", a) <body = body (int64 i, bool go, float[3] s) => (bool more, float[3] t, float[3] u) {
                more = Identity(go)
                total = ReduceSum<keepdims = 0>(s)
                high = Greater(total, zero)
                t = If(high) <
                    then_branch = down () => (float[3] d) { d = Sub(s, c) },
                    else_branch = up () => (float[3] e) { p = Mul(b, w) e = Add(s, p) }
                >
                u = Neg(t)
            }>
            y = Add(last, b)
        }""",  # noqa: E501
        {"x": floats(3), "n": np.array(trips)},
    )
    assert kernels["LaunchKernelWithHandle"] == 10


def with_variable():
    model = ag.ComputeGraph()
    model.output(
        "y", model.op("Add", model.op("Neg", model.variable("v")), model.input("x", "float32", (2, 3)))
    )
    model.output("v", model.variable("v"))
    return model


@pytest.mark.parametrize("placement", ["host", "device"])
async def test_a_variable_is_read_in_place_in_its_origin_shape(placement):
    graph, device = ag.lower(with_variable(), placement), ag.Device(check=True)
    assert types(graph.init)["SplitVariable"] == 1
    async with ag.Session(device=device) as session:
        storage = device.alloc((1, 1, 2, 4)) if placement == "device" else np.empty((1, 1, 2, 4), np.float32)
        session.variables.bind("v", storage, origin_shape=(2, 3))
        executor = await session.load(graph)
        for seed in range(2):
            device.default_stream.copy(floats(8, seed=seed), storage)
            await device.synchronize()
            v = floats(8, seed=seed)[:6].reshape(2, 3)
            assert_same(await executor.run({"x": np.ones((2, 3))}), {"y": 1 - v, "v": v})
    assert not device.findings


@pytest.mark.parametrize(("memcheck", "error"), [(True, ag.KernelError), (False, ag.DeviceError)])
async def test_a_launch_never_reaches_beyond_too_small_a_buffer(memcheck, error):
    model, device = ag.ComputeGraph(), ag.Device()
    model.output("y", model.op("Neg", model.variable("v")))
    async with ag.Session(device=device) as session:
        session.variables.bind("v", device.alloc(16), origin_shape=(8, 8))
        watcher = Watcher(device)
        with pytest.raises(error, match="has 64 bytes, but the launch uses 256" if memcheck else "too small"):
            await session.run(ag.lower(model, "device", memcheck=memcheck))
        assert ("Neg" in watcher.launches()) != memcheck


@pytest.mark.parametrize("dtype", [object, None])
async def test_a_variable_of_strings_stays_on_the_host_if_it_is_declared(dtype):
    model = ag.ComputeGraph()
    best = model.op("ArgMax", model.input("x", "float32", (2,)))
    model.output("word", model.op("Gather", model.variable("words", dtype), best))
    graph, feeds = ag.lower(model, "device", streams=2), {"x": np.float32([0, 1])}
    async with ag.Session(device=ag.Device(check=True)) as session:
        session.variables["words"] = np.array(["no", "yes"], object)
        if dtype is None:
            with pytest.raises(ag.KernelError, match="declare the dtype of the variable"):
                await session.run(graph, feeds)
        else:
            assert (await session.run(graph, feeds))["word"].tolist() == ["yes"]
        assert not session.device.findings


async def test_a_tensor_filled_with_a_string_stays_on_the_host():
    model = ag.ComputeGraph()
    shape = model.input("shape", "int64", (1,))
    model.output("y", model.op("ConstantOfShape", shape, attrs={"value": np.array(["a"], object)}))
    [results], _ = await serve(ag.lower(model, "device"), [{"shape": np.array([2])}])
    assert results["y"].tolist() == ["a", "a"]


async def test_memcheck_catches_a_buffer_that_is_one_element_short():
    model, device = ag.ComputeGraph(), ag.Device()
    model.output("y", model.op("Neg", model.variable("v")))
    async with ag.Session(device=device) as session:
        session.variables.bind("v", device.alloc(7), origin_shape=(8,))
        with pytest.raises(ag.KernelError, match="has 28 bytes, but the launch uses 32"):
            await session.run(ag.lower(model, "device", memcheck=True))


async def test_a_failed_launch_shows_its_tiling_and_fails_only_its_run():
    device = ag.Device()
    async with ag.Session(device=device) as session:
        executor = await session.load(ag.lower(dense(), "device"))
        device.inject.launch_failure("product")
        with pytest.raises(
            ag.DeviceError, match=r"(?s)'product'.*tiling key 3, block dim 1, tiling data 0200"
        ):
            await executor.run({"x": floats(2, 64)})
        assert_same(
            (await executor.run({"x": floats(2, 64)}))["y"], np.maximum(floats(2, 64) @ floats(64, 64), 0)
        )


async def test_shapes_that_do_not_fit_fail_the_run_on_the_host():
    model = ag.ComputeGraph()
    model.output("y", model.op("MatMul", model.input("x", "float32"), floats(4, 4), name="product"))
    with pytest.raises(ValueError, match=r"cannot multiply float32\[2, 3\] by float32\[4, 4\]") as caught:
        await serve(ag.lower(model, "device"), [{"x": floats(2, 3)}])
    assert "'product'" in caught.value.__notes__[0]


async def test_too_big_a_model_or_run_says_the_sizes_and_the_session_lives_on():
    device, big = ag.Device(ag.DeviceProfile(memory=1 << 16)), dense()
    big.output("z", big.op("MatMul", big.inputs["x"], floats(64, 512)))
    async with ag.Session(device=device) as session:
        with pytest.raises(ag.ExhaustedError, match="needs 131,072 bytes, and the limit is 65,536"):
            await session.load(ag.lower(big, "device"))
        assert device.usage().memory.allocated == 0
        executor = await session.load(ag.lower(dense(), "device"))
        with pytest.raises(ag.ExhaustedError, match="needs 32,768 bytes"):
            await executor.run({"x": floats(128, 64)})
        assert (await executor.run({"x": floats(8, 64)}))["y"].shape == (8, 64)


@pytest.mark.parametrize(
    ("step", "bug", "message"),
    [
        ("_on_host", lambda self, value: self._forms(value).buffer.data, "'inputs' expects .* host"),
        (
            "_upload",
            lambda self, value, forms, stream: PlannedBuffer(forms.host),
            "'tensors' expects .* device",
        ),
    ],
)
def test_a_lowering_that_left_out_a_copy_would_be_refused(monkeypatch, step, bug, message):
    model = ag.ComputeGraph()
    on_host = model.op("Sign", model.op("Neg", model.input("x", "float32", (2,))))
    model.output("y", model.op("Neg", on_host))
    ag.lower(model, "device")
    monkeypatch.setattr(DeviceLowering, step, bug)
    with pytest.raises(ag.GraphError, match=message):
        ag.lower(model, "device")
