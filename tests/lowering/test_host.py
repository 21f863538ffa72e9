import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest

import asyncgert as ag
from asyncgert import ops
from asyncgert.ops import registry
from tests.ops.support import assert_same, parse, run


def main_types(model):
    return [node.type for node in ag.lower(model).nodes if node.type != "CopyOutput"]


@pytest.fixture
def probe(monkeypatch):
    """Register the operator `test.Probe`, which calls each function of the returned list."""
    monkeypatch.setattr(registry, "_definitions", dict(registry._definitions))
    actions = []

    @ops.operator("Probe", domain="test")
    def body(x, /):
        for action in actions:
            action()
        return x

    return actions


async def test_constants_are_folded_once_at_load_and_off_the_loop(probe):
    threads = []
    probe.append(lambda: threads.append(threading.current_thread()))
    model = ag.ComputeGraph()
    weights = model.op("Probe", model.op("Transpose", np.float32([[1, 2]])), domain="test")
    model.output("y", model.op("MatMul", model.input("x", "float32", (None, 2)), weights))
    assert main_types(model) == ["MatMul"]

    async with ag.Session() as session:
        executor = await session.load(ag.lower(model))
        results = await asyncio.gather(*(executor.run({"x": [[n, 1]] * n}) for n in (1, 2, 3)))

    assert [result["y"].tolist() for result in results] == [[[3]], [[4]] * 2, [[5]] * 3]
    assert len(threads) == 1
    assert threads != [threading.current_thread()]


async def test_random_operators_are_not_folded():
    model = ag.ComputeGraph()
    ones = model.constant(np.ones(64, np.float32))
    model.output("normal", model.op("Neg", model.op("RandomNormal", attrs={"shape": [64]})))
    model.output("like", model.op("RandomUniformLike", ones))
    model.output("coin", model.op("Bernoulli", model.op("Mul", ones, 0.5)))
    model.output("dropped", model.op("Dropout", ones, 0.5, True))

    async with ag.Session() as session:
        executor = await session.load(ag.lower(model))
        first, second = await executor.run(), await executor.run()

    assert [name for name in first if np.array_equal(first[name], second[name])] == []


def test_initializers_that_are_also_inputs():
    text = "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 2}> { n = Neg(w)  y = Add(x, n) }"
    old, new = (ag.load_onnx(parse(text, 9, ir_version)) for ir_version in (3, 4))

    assert (list(old.inputs), main_types(old)) == (["x"], ["Add"])
    assert run(new, {"x": [0, 0]})["y"].tolist() == [-1, -2]
    assert run(new, {"x": [0, 0], "w": [3, 4]})["y"].tolist() == [-3, -4]


def test_the_model_and_its_graph_are_independent():
    model = ag.ComputeGraph()
    model.output(
        "y", model.op("Transpose", model.input("x"), name="t", attrs={"perm": [1, 0], "_stream_label": "a"})
    )
    before = repr((model.nodes, model.constants, model.outputs))
    graph = ag.lower(model)
    assert repr((model.nodes, model.constants, model.outputs)) == before

    async def transposed():
        async with ag.Session() as session:
            return await session.run(graph, {"x": np.ones((2, 3))})

    model.node("t").attrs["perm"].reverse()
    assert asyncio.run(transposed())["y"].shape == (3, 2)


@pytest.mark.parametrize(
    ("type", "inputs", "options", "message"),
    [
        ("Relu", 2, {}, "cannot have 2 inputs: it has at most 1"),
        ("Add", 1, {}, "cannot have 1 inputs: it has at least 2"),
        ("Relu", 1, {"outputs": 2}, "cannot have 2 outputs"),
        ("Concat", 2, {}, "needs the attribute 'axis'"),
        ("Softmax", 1, {"attrs": {"axes": 1}}, "no attribute 'axes'. Its attributes are: axis"),
        ("ArgMax", 1, {"attrs": {"axis": "last"}}, "'axis' of ArgMax must be int"),
        ("If", 1, {}, "needs a subgraph as its attribute 'then_branch'"),
    ],
)
def test_a_malformed_node_is_named(type, inputs, options, message):
    model = ag.ComputeGraph()
    model.op(type, *[model.input("x")] * inputs, name="culprit", **options)
    with pytest.raises(ag.ModelError, match=f"Node 'culprit': .*{message}"):
        ag.lower(model)


def test_a_required_input_cannot_be_left_out():
    model = ag.ComputeGraph()
    model.op("Add", None, model.input("x"))
    with pytest.raises(ag.ModelError, match="needs its input 'A'"):
        ag.lower(model)


def test_other_placements_and_arguments_are_refused():
    with pytest.raises(ag.ModelError, match="placement 'gpu'"):
        ag.lower(ag.ComputeGraph(), placement="gpu")
    with pytest.raises(ag.ModelError, match="load_onnx"):
        ag.lower("model.onnx")


def test_a_failing_operator_is_named():
    model = ag.ComputeGraph()
    model.output("y", model.op("Gather", [1, 2], model.input("i", "int64"), name="lookup"))
    with pytest.raises(IndexError, match="lookup"):
        run(model, {"i": 5})


def test_shapes_may_depend_on_data():
    model = parse("g (float[N] x) => (float[M] y) { i = NonZero(x)  j = Squeeze(i)  y = Gather(x, j) }")
    assert_same(run(model, {"x": [0, 3, 0, 4]}), {"y": np.float32([3, 4])})


def test_a_long_chain_does_not_recurse():
    model = ag.ComputeGraph()
    value, one = model.input("x", "int64"), model.constant(1)
    for _ in range(5000):
        value = model.op("Add", value, one)
    model.output("y", value)
    assert run(model, {"x": 0})["y"] == 5000


WITHOUT_ONNX = """
import asyncio, sys
sys.modules["onnx"] = None
import asyncgert as ag

model = ag.ComputeGraph()
x = model.input("x", "float32", ("batch", 2))
model.output("y", model.op("Softmax", model.op("Relu", model.op("MatMul", x, [[1.0, 1.0], [2.0, 2.0]]))))

async def main():
    async with ag.Session() as session:
        print((await session.run(ag.lower(model), {"x": [[1, 2]]}))["y"])

asyncio.run(main())
model.op("Atan", x)
for needs_onnx in lambda: ag.lower(model), lambda: ag.load_onnx("model.onnx"):
    try:
        needs_onnx()
    except ag.MissingExtraError as error:
        print(error)
"""


def test_numpy_bodies_work_without_onnx():
    output = subprocess.run([sys.executable, "-c", WITHOUT_ONNX], capture_output=True, text=True, check=True)
    remedy = (
        "needs the onnx extra (import of onnx halted; None in sys.modules). "
        f'Run `{sys.executable} -m pip install "onnx>=1.24"`.'
    )
    assert output.stdout.splitlines() == [
        "[[0.5 0.5]]",
        f"Atan has no NumPy body, so it {remedy}",
        f"Reading an ONNX model {remedy}",
    ]
