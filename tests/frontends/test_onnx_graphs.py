import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import asyncgert as ag
from tests.ops.support import assert_same, parse, run

FUNCTION = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def unary(body, *functions, opset=18):
    return parse(f"g (float[2] x) => (float[2] y) {{ {body} }}" + FUNCTION.join(["", *functions]), opset)


@pytest.mark.parametrize("theirs", [(), ("MaxRoiPool", "Multinomial")], ids=["with onnxruntime", "without"])
def test_all_unknown_operators_are_listed_at_load(theirs, monkeypatch):
    if theirs:
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = unary("""a = Frob(x)  b = acme.Blend(a)  c = acme.Blend(b)  d = Multinomial(c)
        y = If(d) <then_branch = t () => (float r) { r = MaxRoiPool<pooled_shape = [1, 1]>(x, x) },
                   else_branch = e () => (float r) { r = Relu(x) }>""")
    with pytest.raises(ag.ModelError) as caught:
        ag.load_onnx(model)
    standard = ", ".join(f"{type} (opset 18, 1x)" for type in ("Frob", *theirs))
    assert f"operators: {standard}, acme.Blend (opset 1, 2x)." in str(caught.value)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add(x, x)", 6, r"Add \(opset 6, 1x\).*version_converter"),
        ('y = Scan<num_scan_inputs = 1>("", x)', 8, r"Scan \(opset 8"),
        ("y = Gelu(x)", 19, r"Gelu \(opset 19"),
        ("y = Relu(x)", 999, "opset 999.*Upgrade onnx"),
        ("a = Relu(ghost)  y = Relu(a)", 18, "reads 'ghost', which nothing defines"),
        ("a = Relu(y)  y = Relu(a)", 18, "part of a cycle"),
        ("y = Relu(x)  y = Neg(x)", 18, "defines 'y' a second time"),
        ("a = Relu(x)", 18, "Nothing defines the output 'y'"),
    ],
)
def test_bad_graphs_are_refused(body, opset, message):
    with pytest.raises(ag.ModelError, match=message):
        ag.load_onnx(unary(body, opset=opset))


def test_nodes_may_be_unsorted_and_share_a_name():
    model = unary("""
        y = If(c) <then_branch = t () => (float[2] r) { r = Neg(late) },
                   else_branch = e () => (float[2] x) {}>
        c = Constant<value = bool {1}>()
        late = Add(early, early)
        early = Relu(x)""")
    for node in model.graph.node:
        node.name = "same"
    assert run(model, {"x": [-1, 2]})["y"].tolist() == [0, -4]


def test_functions_bind_attributes_defaults_and_missing_inputs():
    model = unary(
        "a = local.Outer<slope = 0.5>(x)  b = local.Outer(a)  y = local.Limit(b)",
        "Outer <slope> (x) => (y) { y = local.Leak<rate: float = @slope>(x) }",
        "Leak <rate: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @rate>(x) }",
        "Limit (x, low) => (y) { high = Constant<value_float = 3.0>()  y = Clip(x, low, high) }",
    )
    assert run(model, {"x": [-8, 8]})["y"].tolist() == [-1, 3]
    assert ag.load_onnx(model).node("Outer/Leak/LeakyRelu").attrs == {"alpha": 0.5}


def test_calls_share_a_functions_constants():
    model = ag.load_onnx(
        unary("a = local.K(x)  y = local.K(a)", "K (x) => (y) { y = Constant<value = float {1}>() }")
    )
    first, second = (node.attrs["value"] for node in model.nodes)
    assert first is second


def test_a_function_keeps_its_own_opset():
    model = parse(
        "g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = local.Old(x) }"
        '<domain: "local", opset_import: ["": 11]> Old (x) => (y) { y = Softmax(x) }'
    )
    assert run(model, {"x": np.ones((1, 2, 2))})["y"].ravel().tolist() == [0.25] * 4


def test_recursive_functions_are_refused():
    model = unary("y = local.A(x)", "A (x) => (y) { y = local.B(x) }", "B (x) => (y) { y = local.A(x) }")
    with pytest.raises(ag.ModelError, match=r"calls itself \(A -> B -> A\)"):
        ag.load_onnx(model)


@pytest.mark.parametrize(
    ("levels", "body", "message"),
    [(60, "t = {0}(x)  y = {0}(t)", "more than 1,000,000 nodes"), (2000, "y = {0}(x)", "more than 64 deep")],
)
def test_runaway_functions_are_refused_before_any_is_inlined(monkeypatch, levels, body, message):
    functions = [f"F{i} (x) => (y) {{ {body.format(f'local.F{i + 1}')} }}" for i in range(levels)]
    model = unary("y = local.F0(x)", *functions, f"F{levels} (x) => (y) {{ y = Relu(x) }}")
    monkeypatch.delattr(ag.ComputeGraph, "op")
    with pytest.raises(ag.ModelError, match=message):
        ag.load_onnx(model)


def test_subgraphs_nested_beyond_protobuf(tmp_path):
    model = unary("y = Relu(x)")
    graph = model.graph
    for _ in range(70):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    (tmp_path / "deep.onnx").write_bytes(model.SerializeToString())
    for source in model, tmp_path / "deep.onnx":
        with pytest.raises(ag.ModelError, match=r"nests .* Flatten"):
            ag.load_onnx(source)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_initializers(indices):
    model = parse("g () => (float[2, 2] y) { y = Identity(w) }")
    values = numpy_helper.from_array(np.float32([5, 6]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), (2, 2))
    model.graph.sparse_initializer.append(sparse)
    assert_same(run(model), {"y": np.float32([[0, 5], [6, 0]])})


@pytest.mark.parametrize(
    ("indices", "dims", "message"),
    [
        ([[0.0, 0.0]], (2, 2), "not integers"),
        ([0], (-2, -2), "negative dimensions"),
        ([-1], (2, 2), "one index, 0 or more, for each value"),
        ([0, 1], (2, 2), "one index, 0 or more, for each value"),
        ([4], (2, 2), "out of bounds"),
        ([0], (2**20, 2**20), "over the limit"),
    ],
)
def test_damaged_sparse_initializers(indices, dims, message):
    model = parse("g () => (float[2, 2] y) { y = Identity(w) }")
    values = numpy_helper.from_array(np.float32([5]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)
    model.graph.sparse_initializer.append(sparse)
    with pytest.raises(ag.ModelError, match=message):
        ag.load_onnx(model)


def test_an_output_in_the_middle_may_be_left_out():
    model = parse('g (float[3] x) => (int64[N] n) { y, "", "", n = Unique(x) }')
    assert run(model, {"x": [2, 1, 2]})["n"].tolist() == [1, 2]


def test_minus_one_is_any_size():
    model = unary("y = Relu(x)")
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [-1]))
    assert run(model, {"x": [1, 2, 3]})["y"].shape == (3,)


def test_nodes_point_to_the_line_that_loaded_the_model():
    model = ag.load_onnx(unary("y = local.F(x)", "F (a) => (b) { b = Relu(a) }"))
    assert [node.location.file for node in model.walk()] == [__file__]
