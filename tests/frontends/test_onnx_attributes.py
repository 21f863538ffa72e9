import onnx
import pytest
from onnx import helper

import asyncgert as ag
from tests.ops.support import one_node, parse, run

SCAN = """g (float[1] s, float[2, 1] x) => (float[1] y) {
    y = Scan<num_scan_inputs = 1, scan_input_axes = [0],
             body = b (float[1] p, float[1] q) => (float[1] r) { r = Add(p, q) }>(s, x)
}"""


@pytest.mark.parametrize(
    ("type", "attrs", "message"),
    [
        ("Softmax", {"axis": "last"}, "'axis' .* INT, not STRING"),
        ("Softmax", {"axis": 0.5}, "'axis' .* INT, not FLOAT"),
        ("Transpose", {"perm": 0}, "'perm' .* INTS, not INT"),
        ("LeakyRelu", {"alpha": [0.5]}, "'alpha' .* FLOAT, not FLOATS"),
        ("If", {"then_branch": 1}, "'then_branch' .* GRAPH, not INT"),
        ("Scan", {"num_scan_inputs": onnx.GraphProto(name="g")}, "'num_scan_inputs' .* INT, not GRAPH"),
    ],
)
def test_a_wrong_type_is_refused_at_load(type, attrs, message):
    with pytest.raises(ag.ModelError, match=message):
        ag.load_onnx(one_node(type, 18, [1.0], **attrs)[0])


@pytest.mark.parametrize("position", range(3))
def test_a_damaged_type_is_refused_at_load(position):
    model = parse(SCAN)
    assert run(model, {"s": [1], "x": [[2], [3]]})["y"].tolist() == [6]
    attribute = model.graph.node[0].attribute[position]
    for type in set(onnx.AttributeProto.AttributeType.values()) - {attribute.type}:
        attribute.type = type
        with pytest.raises(ag.ModelError, match=f"'{attribute.name}' of node 'Scan' is corrupt"):
            ag.load_onnx(model)


def test_a_whole_number_serves_as_either_kind():
    assert run(*one_node("LeakyRelu", 18, [-1.0], alpha=2))["y0"].tolist() == [-2]
    assert run(*one_node("Transpose", 18, [[1, 2]], perm=[1.0, 0.0]))["y0"].tolist() == [[1], [2]]


def test_a_functions_attribute_is_checked_where_it_is_used():
    model = parse("""g (float[2] x) => (float[2] y) { y = local.F<rate = "high">(x) }
        <domain: "local", opset_import: ["": 18]> F <rate> (x) => (y) { y = Elu<alpha: float = @rate>(x) }""")
    with pytest.raises(ag.ModelError, match="'alpha' of node 'F/Elu' must have the type FLOAT"):
        ag.load_onnx(model)


@pytest.mark.parametrize("name", ["num_scan_inputs", "scan_input_axes"])
def test_an_edited_scan_is_checked_when_it_is_lowered(name):
    model = ag.load_onnx(parse(SCAN))
    model.node("Scan").attrs[name] = None
    with pytest.raises(ag.ModelError, match=f"'{name}' must be"):
        ag.lower(model)


def test_an_opset_of_another_domain_that_is_too_new():
    model, _ = one_node("Binarizer", 18, [1.0], domain="ai.onnx.ml")
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 99))
    with pytest.raises(ag.ModelError, match=r"opset 99 of ai\.onnx\.ml.*Upgrade onnx"):
        ag.load_onnx(model)
