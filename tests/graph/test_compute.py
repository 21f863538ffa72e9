import numpy as np
import pytest

import asyncgert as ag


def test_nodes_are_found_by_name_and_own_their_attributes():
    model, attrs = ag.ComputeGraph("by_hand"), {"_stream_label": "side"}
    x = model.input("x", "float32", ("batch", 8))
    model.output("y", model.op("Relu", x, name="relu1", attrs=attrs))
    model.node("relu1").attrs["_extra"] = 1

    assert model.node("relu1").attrs == {"_stream_label": "side", "_extra": 1}
    assert attrs == {"_stream_label": "side"}
    assert repr(model) == "<ComputeGraph by_hand(x: float32[batch, 8]) -> y; 1 operators>"


def test_made_up_names_avoid_chosen_ones_even_in_subgraphs():
    model = ag.ComputeGraph()
    x = model.op("Relu", model.input("x"), name="Relu_2")
    branch = model.subgraph("branch")
    branch.output("y", branch.op("Relu", branch.op("Relu", x)))
    model.op("If", x, attrs={"then_branch": branch})

    assert [node.name for node in model.walk()] == ["Relu_2", "If", "Relu", "Relu_3"]


def test_several_outputs_come_as_a_tuple():
    model = ag.ComputeGraph()
    parts = model.op("Split", model.input("x"), outputs=3, name="split")
    assert parts == model.node("split").outputs
    assert len(set(parts)) == 3


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (0.5, "float32"),
        ([1, 2], "int64"),
        (np.ones(2), "float64"),
        (np.float64(1), "float64"),
        ("a", "object"),
    ],
)
def test_constants_take_onnx_dtypes(data, dtype):
    assert ag.ComputeGraph().constant(data).data.dtype == dtype


def test_a_constant_is_a_snapshot():
    weights = np.zeros(3)
    view = weights[:]
    view.flags.writeable = False
    constant = ag.ComputeGraph().constant(view)
    weights[:] = 1

    assert constant.data.tolist() == [0, 0, 0]
    assert not constant.data.flags.writeable


def nest_forever(model, x):
    while True:
        model = model.subgraph("deeper")


def hold_itself(model, x):
    model.op("If", x, attrs={"then_branch": model})
    list(model.walk())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, x: m.input("x"), "already has an input named 'x'"),
        (lambda m, x: [m.output("y", x), m.output("y", x)], "already has an output named 'y'"),
        (lambda m, x: [m.op("Relu", x, name="a"), m.op("Neg", x, name="a")], "already has a node named 'a'"),
        (lambda m, x: m.op("Relu", x, outputs=0), "no outputs"),
        (lambda m, x: m.op("Concat", [x, x]), "each value as an input of its own"),
        (lambda m, x: m.op("Relu", ag.ComputeGraph("other").input("z")), "reads 'z' of 'other'"),
        (lambda m, x: m.output("y", m.subgraph("inner").input("z")), "reads 'z' of 'inner'"),
        (lambda m, x: m.input("z", "float33"), "'z' needs a dtype"),
        (lambda m, x: m.input("z", "float32", (-1, 2)), "a size, a name or None"),
        (lambda m, x: m.node("nope"), "no node named 'nope'"),
        (lambda m, x: m.input("z", shape=(2,)), "needs a dtype beside it"),
        (lambda m, x: m.op(x, "Relu"), "takes a name first"),
        (lambda m, x: m.output(x, "y"), "takes a name first"),
        (lambda m, x: m.input(np.float32), "takes a name first"),
        (lambda m, x: m.input("z", "int64", "batch"), r"Write \('batch',\)"),
        (lambda m, x: m.op("Add", x, [[1], [1, 2]]), "rectangular"),
        (nest_forever, "more than 64 deep"),
        (hold_itself, "not a subgraph of"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    model = ag.ComputeGraph()
    with pytest.raises(ag.ModelError, match=message):
        mistake(model, model.input("x"))
