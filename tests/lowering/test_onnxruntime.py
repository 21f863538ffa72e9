"""`backend="onnxruntime"` on small models, against NumPy and onnxruntime alone."""

import asyncio
import logging
import os
import subprocess
import sys
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import asyncgert as ag
from asyncgert import ops
from tests.helpers import assert_nothing_left
from tests.lowering.support import floats, own_operators, random_model, serve, types  # noqa: F401
from tests.models import oracle
from tests.ops.support import assert_same, run

pytestmark = pytest.mark.usefixtures("own_operators")
placements = pytest.mark.parametrize("placement", ["host", "device"])
X = floats(3, 8)


def lower(model, placement="host", **options):
    return ag.lower(model, placement, backend="onnxruntime", threads=1, **options)


def run_there(model, feeds, placement="host"):
    return run(model, feeds, placement, backend="onnxruntime", threads=1)


def parse(text, opset=18, ir_version=10):
    imports = f'"": {opset}, "local": 1, "com.microsoft": 1, "ai.onnx.ml": 3'
    return onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")


def with_x(dtype="float32"):
    model = ag.ComputeGraph()
    return model, model.input("x", dtype, dtype and ("rows", 8))


@pytest.fixture
def on_numpy(caplog):
    """The nodes that onnxruntime has refused so far."""
    caplog.set_level(logging.INFO, "asyncgert")
    return lambda: [record.args[0] for record in caplog.records]


@placements
@pytest.mark.parametrize("seed", range(4))
async def test_overlapping_runs_of_random_models_cut_by_a_users_operator(seed, placement, on_numpy):
    calls = []
    ops.operator("Atan")(lambda x, /: calls.append(x) or np.arctan(x))
    model, compute = random_model(seed, mixed=True)
    requests, device = [floats(rows, 8) for rows in (1, 5, 5)], ag.Device(check=True)
    graph = lower(model, placement, streams=3 if placement == "device" else 1)
    results, _ = await serve(graph, [{"x": x} for x in requests], device)
    assert_same(results, list(map(compute, requests)))
    assert len(calls) == 3 * sum(node.type == "Atan" for node in model.nodes) > 0
    assert device.findings == on_numpy() == []


def test_stretches_are_as_few_as_the_users_operators_allow():
    ops.operator("Twice", domain="acme")(lambda x, /: 2 * x)
    model, x = with_x()
    weight = model.op("Transpose", floats(8, 8), name="fold")
    branches = [model.op("Twice", model.op(type, x, name=type), domain="acme") for type in ("Abs", "Neg")]
    model.output("y", model.op("MatMul", model.op("Add", *branches), weight, name="last"))
    assert [node.name for node in lower(model).nodes if node.type != "Twice"] == [
        "Abs to Neg",
        "fold to last",
    ]
    assert_same(run_there(model, {"x": X})["y"], 2 * (abs(X) - X) @ floats(8, 8).T)


async def test_each_operator_is_one_launch_that_onnxruntime_computes(monkeypatch):
    model, x = with_x()
    product = model.op("MatMul", model.op("Neg", x), floats(8, 4))
    model.output("y", model.op("BiasGelu", product, floats(4), domain="com.microsoft"))
    real, computed = onnxruntime.InferenceSession.run, set()
    monkeypatch.setattr(
        onnxruntime.InferenceSession,
        "run",
        lambda session, outputs, *rest: computed.update(outputs) or real(session, outputs, *rest),
    )
    _, watcher = await serve(lower(model, "device"), [{"x": X}])
    assert [seen.name for seen in watcher.seen if seen.kind == "launch"] == ["Neg", "MatMul", "BiasGelu"]
    assert computed == {"Neg:0", "MatMul:0", "BiasGelu:0"}


async def test_a_users_device_rule_is_kept():
    blocks = []
    ops.on_device(
        "Relu", shape=lambda op, x: x, block=lambda work, index: blocks.append(work.outputs[0].fill(7))
    )
    model, x = with_x()
    model.output("y", model.op("Relu", x))
    [outputs], _ = await serve(lower(model, "device"), [{"x": X}])
    assert blocks and (outputs["y"] == 7).all()


async def test_a_deterministic_level_keeps_our_own_sums():
    model = ag.ComputeGraph()
    model.output("y", model.op("ReduceSum", model.input("x", "float32"), [1]))
    feeds = [{"x": floats(2, 100_000)}]
    [ours], _ = await serve(ag.lower(model, "device", deterministic=2), feeds)
    [theirs], _ = await serve(lower(model, "device", deterministic=2), feeds)
    assert ours["y"].tobytes() == theirs["y"].tobytes()


ENDLESS = """g (int64 trips, float x) => (float y) {
    y = Loop(trips, "", x) <body = b (int64 i, bool go, float a) => (bool on, float b) {
        on = Identity(go)  b = Sin(a) }> }"""


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_cancellation_interrupts_a_stretch(how, monkeypatch, caplog):
    loop, started, ended = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    real = onnxruntime.InferenceSession.run

    def watched(*arguments):
        loop.call_soon_threadsafe(started.set)
        try:
            return real(*arguments)
        finally:
            ended.set()

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", watched)
    graph = lower(ag.load_onnx(parse(ENDLESS)))
    assert types(graph.main) == {"OnnxRuntime": 1}
    async with ag.Session(threads=2) as session:
        executor = await session.load(graph)
        endless = asyncio.create_task(executor.run({"trips": 2**62, "x": 1.0}))
        await started.wait()
        if how == "cancel":
            endless.cancel()
            await asyncio.wait([endless])
            assert endless.cancelled() and ended.is_set()
            assert_same((await executor.run({"trips": 1, "x": 1.0}))["y"], np.array(np.sin(1), np.float32))
            assert_nothing_left(session)
    if how == "close":
        with pytest.raises(ag.StateError):
            await endless
    assert ended.is_set() and not caplog.records


FILES = {
    "function": (
        """g (float[n, 8] x) => (float[n, 8] y) { a = local.f<k = 2.0>(x)  y = local.f<k = 0.5>(a) }
        <domain: "local", opset_import: ["": 18]> f <k> (a) => (b) { b = Elu<alpha: float = @k>(a) }""",
        {"x": X},
    ),
    "strings": (
        """g (string[n] x) => (string[m] y, int64[n] id) {
            y = Concat<axis = 0>(x, x)
            id = ai.onnx.ml.CategoryMapper<cats_strings = ["é", "b"], cats_int64s = [4, 5]>(x) }""",
        {"x": np.array(["b", "é", ""], object)},
    ),
    "sequence": (
        """g (seq(float[n]) s, float[n] x) => (seq(float[n]) y, float[m] z) {
            y = SequenceInsert(s, x)  z = ConcatFromSequence<axis = 0>(y) }""",
        {"s": [X[0], X[1]], "x": X[2]},
    ),
    "map": (
        """g (map(string, float) x) => (float[1, 2] y) {
            y = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) }""",
        {"x": {"b": 2.5}},
    ),
    "outputs left out": (
        """g (float[1, n, 8] x, float[8] w) => (float[1, n, 8] y, float[1, n, 8] sum) {
            y, "", "", sum = com.microsoft.SkipLayerNormalization(x, x, w, w) }""",
        {"x": X[None], "w": X[0]},
    ),
    "an operator that must know its weights' sizes": (
        """g (int32[b, n] ids, float[3, 8] x, float[8] w) => (float[b, n, 8] y, int32[b] mask) {
            y, mask = com.microsoft.EmbedLayerNormalization(ids, "", x, x, "", w, w) }""",
        {"ids": np.int32([[2, 0]]), "x": X, "w": X[0]},
    ),
    "branches that return outer values": (
        """g (bool flag, float[n, 8] x) => (float[n, 8] y, float[n, 8] z) { a = Neg(x)
            y, z = If(flag) <
                then_branch = t () => (float[n, 8] p, float[n, 8] q) { p = Identity(a)  q = Identity(x) },
                else_branch = e () => (float[n, 8] p, float[n, 8] q) <float w = {3}> {
                    p = com.microsoft.Gelu(a)  q = Mul(p, w) }> }""",
        {"flag": np.array(False), "x": X},
    ),
    "default": ("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }", {"x": X[0, :2]}),
    "default replaced": (
        "g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Mul(x, w) }",
        {"x": X[0, :2], "w": X[1, :2]},
    ),
}


@placements
@pytest.mark.parametrize("name", FILES)
def test_odd_files_agree_with_onnxruntime_alone(name, placement, on_numpy):
    text, feeds = FILES[name]
    assert_same(run_there(parse(text), feeds, placement), oracle(parse(text))(feeds))
    assert on_numpy() == []


@placements
def test_each_node_keeps_the_meaning_of_its_own_opset(placement, on_numpy):
    model = ag.ComputeGraph()
    x = model.op("Relu", model.op("Neg", model.input("x", "float32")))
    model.output("new", model.op("Softmax", x, attrs={"axis": 1}))
    model.output("old", model.op("Softmax", x, attrs={"axis": 1}, opset=11))
    feeds = {"x": floats(2, 3, 4)}
    assert_same(run_there(model, feeds, placement), run(model, feeds))
    assert on_numpy() == []


@placements
def test_only_the_operator_that_onnxruntime_lacks_for_a_type_runs_on_numpy(placement, on_numpy):
    model = ag.ComputeGraph()
    x = model.op("Neg", model.input("x", "float64", (1, 1, 4)))
    model.output("y", model.op("Abs", model.op("Conv", model.op("Relu", x), np.ones((1, 1, 2)))))
    assert run_there(model, {"x": [[[-1, -2, 3, -4]]]}, placement)["y"].tolist() == [[[3, 2, 4]]]
    assert on_numpy() == ["Conv"]


@pytest.mark.parametrize("shape", [(3, 8), (1, 3, 8)])
def test_gemm_takes_the_ranks_of_its_newest_version(shape, on_numpy):
    model, x = with_x()
    reshaped = model.op("Reshape", x, model.input("shape", "int64", ("rank",)))
    model.output("y", model.op("Gemm", reshaped, floats(8, 2)))
    assert_same(run_there(model, {"x": X, "shape": shape})["y"], X.reshape(shape) @ floats(8, 2))
    assert on_numpy() == ["Gemm"] * (len(shape) > 2)


@pytest.mark.parametrize(("inside", "dtype"), [("Own", "float32"), ("Erf", "float64"), ("Tanh", None)])
def test_a_loop_that_onnxruntime_cannot_take_whole_becomes_a_while_loop(inside, dtype):
    ops.operator("Own")(lambda x, /: x + 1)
    model, x = with_x(dtype)
    body = model.subgraph("body")
    _, go, carried = (body.input(name) for name in ("trip", "go", "carried"))
    body.output("go", go)
    body.output("carried", body.op("Add", body.op(inside, carried), x))
    body.output("kept", carried)
    for name, value in zip("yz", model.op("Loop", 3, None, x, outputs=2, attrs={"body": body}), strict=True):
        model.output(name, value)
    assert types(lower(model).main)["While"] == 1
    assert_same(run_there(model, {"x": X}), run(model, {"x": X}))


async def test_undeclared_feeds_may_change_their_type_and_axes_of_one_name_their_size():
    model = ag.ComputeGraph()
    a, b = (model.input(name, "float32", ("n",)) for name in "ab")
    model.output("sum", model.op("Neg", model.op("Add", model.op("Abs", a), model.op("Exp", b))))
    model.output("x", model.op("Neg", model.input("x")))
    requests = [{"a": [1], "b": X[0], "x": X}, {"a": X[0], "b": X[1], "x": np.arange(3)}]
    assert_same((await serve(lower(model), requests))[0], (await serve(ag.lower(model), requests))[0])


@placements
async def test_outputs_are_the_callers_own_and_may_be_given(placement):
    model, x = with_x()
    negated = model.op("Neg", x)
    folded = model.op("Add", floats(64, 64), 1.0)
    for name, value in {
        "a": negated,
        "b": negated,
        "x": x,
        "same": model.op("Identity", x),
        "w": folded,
    }.items():
        model.output(name, value)
    expected = {"a": -X, "b": -X, "x": X, "same": X, "w": floats(64, 64) + 1}
    async with ag.Session(device=ag.Device()) as session:
        executor = await session.load(lower(model, placement))
        outputs = await executor.run({"x": X.copy()})
        for name, array in outputs.items():
            assert_same(array, expected[name])
            array.fill(9)
        out = np.empty_like(X)
        outputs = await executor.run({"x": np.asfortranarray(X)}, out={"a": out})
    assert outputs["a"] is out
    assert_same(outputs, expected)


@pytest.mark.parametrize("default", [np.array([2.0]), 2.0, [2.0, 2.0], [2.0]], ids=repr)
def test_a_default_need_not_have_the_declared_type(default):
    model = ag.ComputeGraph()
    flat = model.op("Reshape", model.input("x", "float32", (1,), default=default), [-1])
    model.output("y", model.op("Transpose", flat, attrs={"perm": None}))
    for feeds in {}, {"x": [3]}:
        assert_same(run_there(model, feeds), run(model, feeds))


@placements
async def test_each_run_sees_what_a_variable_holds_then(placement):
    model, device = ag.ComputeGraph(), ag.Device(check=True)
    model.output("y", model.op("Abs", model.op("Neg", model.variable("v"))))
    async with ag.Session(device=device) as session:
        session.variables["v"] = storage = (
            device.alloc(8) if placement == "device" else np.empty(8, "float32")
        )
        executor = await session.load(lower(model, placement))
        for row in X:
            device.default_stream.copy(row, storage)
            await device.synchronize()
            assert_same((await executor.run())["y"], abs(row))


@placements
def test_a_node_that_nothing_can_run_is_named(placement):
    model, x = with_x(None)
    model.output("y", model.op("Gelu", model.op("Neg", x), domain="com.microsoft", name="bad"))
    with pytest.raises(ag.ModelError, match=r"Node 'bad': onnxruntime cannot run it: .*int64"):
        run_there(model, {"x": np.arange(3)}, placement)


def test_a_later_edit_of_the_model_does_not_reach_the_graph():
    model, x = with_x(None)
    model.output("y", model.op("LeakyRelu", x, attrs={"alpha": 2}, name="leak"))
    graph = lower(model)
    model.node("leak").attrs["alpha"] = 5
    [outputs], _ = asyncio.run(serve(graph, [{"x": -abs(X)}]))
    assert_same(outputs["y"], -2 * abs(X))


def test_a_failed_run_names_its_operator_and_prints_nothing(capfd):
    model, x = with_x()
    model.output("y", model.op("Gather", model.op("Neg", x), [7], name="pick"))
    with pytest.raises(Exception, match=r"Name:'pick'.*out of data bounds"):
        run_there(model, {"x": X})
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("type", "options", "message"),
    [
        ("Relu", {"attrs": {"slope": 1}}, "Node 'bad': Relu of opset 29 has no attribute 'slope'"),
        ("Add", {}, "Node 'bad': Add of opset 29 cannot have 1 inputs"),
        ("LeakyRelu", {"attrs": {"alpha": "much"}}, "Node 'bad': The attribute 'alpha' .* must be float"),
        ("BiasGelu", {"domain": "com.microsoft"}, "onnxruntime refuses the model: .*bad.* input size 1"),
        ("Frob", {"domain": "com.microsoft"}, r"unsupported operators: com.microsoft.Frob \(opset 1"),
    ],
)
def test_a_bad_node_is_refused_at_lowering(type, options, message):
    model, x = with_x()
    model.output("y", model.op(type, x, name="bad", **options))
    with pytest.raises(ag.ModelError, match=message):
        lower(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "ort"}, "The backend 'ort' is not supported. Use 'numpy' or 'onnxruntime'"),
        ({"backend": "onnxruntime", "threads": 0}, "threads must be an integer from 1 to 1024"),
        ({"backend": "onnxruntime", "threads": 2**40}, "threads must be an integer from 1 to 1024"),
        ({"threads": 2}, "Only onnxruntime takes a number of threads"),
        ({"backend": "onnxruntime", "threads": 2, "placement": "device"}, "computed by one thread"),
        ({}, r"com.microsoft.Gelu \(opset 1, 1x\). onnxruntime has them: pass backend='onnxruntime'"),
    ],
)
def test_bad_options_are_refused(options, message):
    model, x = with_x()
    model.output("y", model.op("Gelu", x, domain="com.microsoft"))
    with pytest.raises(ag.ModelError, match=message):
        ag.lower(model, **options)


def test_without_the_extra_the_errors_say_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ag.MissingExtraError, match=r"needs the onnxruntime extra.*onnxruntime>="):
        lower(with_x()[0])
    with pytest.raises(ag.ModelError, match=r"com.microsoft.Gelu.*needs the onnxruntime extra"):
        ag.load_onnx(parse("g (float x) => (float y) { y = com.microsoft.Gelu(x) }"))


def test_numpy_never_imports_onnxruntime_and_the_backend_imports_it_without_telemetry():
    program = """if True:
        import os, sys
        import asyncgert as ag
        model = ag.ComputeGraph()
        model.output("y", model.op("Relu", model.input("x")))
        ag.lower(model), ag.lower(model, "device")
        assert "onnxruntime" not in sys.modules
        class StopsTheImport:
            def find_spec(name, *_):
                if name == "onnxruntime":
                    sys.exit(print(os.environ.get("ORT_DISABLE_TELEMETRY")))
        sys.meta_path.insert(0, StopsTheImport)
        ag.lower(model, backend="onnxruntime")
    """
    env = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, text=True) == "1\n"
