"""GE's cases 6 to 12, and the passes on whole models.

This design has no Data, Const or NetOutput nodes, so the cases count the kernels that are left.
"""

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.graph.builder import LoweringBuilder
from asyncgert.lowering import passes
from asyncgert.lowering.passes.editor import Editor
from asyncgert.lowering.passes.pruner import prune
from tests.lowering.support import floats, types

ENSURE = "EnsureTensorAtOutMemory"
LAUNCH = "LaunchKernelWithHandle"


def trust(g, outputs):
    dumps = []
    graph = passes.run(g, outputs, [passes.trust_out_tensor], dumps.append)
    return graph, [dump.changed for dump in dumps[1:]], dumps[-1].replaced


def out_data(g, count):
    outs = g.call("OutputData", (), (), (), True, outputs=count, name="out")
    return outs if count > 1 else (outs,)


def inferred_outputs(shapes, copied, tiled):
    g = LoweringBuilder()
    with g.init():
        function = g.call("FindInferShapeFunc", g.const_data("op"))
    specs = g.call("InferShape", function, g.feed("x"), outputs=shapes, name="infer")
    specs, outs, stream = specs if shapes > 1 else (specs,), out_data(g, copied), g.feed("stream")
    g.call("Tiling", g.feed("tiler"), *specs[:tiled])
    for index, out in enumerate(outs):
        g.call(ENSURE, specs[index], g.feed(f"data{index}"), stream, out, "y")
    return g, {f"y{index}": out for index, out in enumerate(outs)}


def test_case_6_the_out_array_takes_the_place_of_infer_shape():
    graph, changes, replaced = trust(*inferred_outputs(shapes=1, copied=1, tiled=1))
    assert changes == [True, False] and replaced == {"infer:0": "out:0"}
    [slot] = graph.main.results
    readers = [(node.type, i) for node in graph.nodes for i, read in enumerate(node.inputs) if read == slot]
    assert sorted(readers) == [(ENSURE, 0), (ENSURE, 3), ("Tiling", 1)]


def test_cases_7_and_11_an_unused_shape_does_not_keep_infer_shape_nor_its_function():
    graph, _, replaced = trust(*inferred_outputs(shapes=3, copied=2, tiled=2))
    assert types(graph.main) == {"OutputData": 1, "Tiling": 1, ENSURE: 2}
    assert not graph.init.nodes
    assert replaced == {"infer:0": "out:0", "infer:1": "out:1"}


def test_case_8_a_shape_that_is_no_output_keeps_infer_shape():
    graph, changes, _ = trust(*inferred_outputs(shapes=3, copied=2, tiled=3))
    assert changes == [False] and types(graph.main)["InferShape"] == 1


@pytest.mark.parametrize("is_shape_from_out", [True, False])
def test_cases_9_and_10_the_size_goes_and_the_copy_too_if_its_shape_is_the_outs(is_shape_from_out):
    g = LoweringBuilder()
    [out], stream = out_data(g, 1), g.feed("stream")
    data = g.call("SplitTensorForOutputData", out, stream, "y", g.call("CalcTensorSizeFromShape", out))
    launch = g.call(LAUNCH, stream, g.feed("args"), (), (), data)
    shape = out if is_shape_from_out else g.feed("shape")
    copy = g.call(ENSURE, shape, data, stream, out, "y", after=[launch], name="copy")
    graph, changes, replaced = trust(g, {"y": g.call("SyncStream", stream, copy)})

    left = [
        "OutputData",
        "SplitTensorForOutputData",
        LAUNCH,
        *[ENSURE] * (not is_shape_from_out),
        "SyncStream",
    ]
    assert [node.type for node in graph.nodes] == left
    assert changes == [True, False]
    assert (len(graph.nodes[1].inputs), graph.nodes[1].after) == (3, (0,))
    if is_shape_from_out:
        assert replaced == {"copy:0": "out:0"} and 2 in graph.nodes[-1].after


def test_case_12_an_allocation_goes_with_its_guarder_and_a_launch_cannot_go():
    g = LoweringBuilder()
    first = g.call("NoOp", name="first")
    memory = g.call("AllocMemory", g.feed("stream"), g.feed("size"), after=[first])
    launch = g.call("LaunchKernel", None, None, after=[g.guard(memory, "FreeMemory")])
    editor = Editor(g.main_frame)
    prune(editor, memory.node)
    editor.commit()
    assert [(node.type, node.after) for node in g.build().nodes] == [("NoOp", ()), ("LaunchKernel", (0,))]
    with pytest.raises(ag.GraphError, match="cannot be pruned"):
        prune(editor, launch.node)


def test_a_pass_that_breaks_the_graph_or_never_settles_is_named():
    def tie_a_knot(editor):
        editor.order(editor.main.nodes[1:], editor.main.nodes[0])
        return True

    def fidget(editor):
        return True

    for broken, problem in (tie_a_knot, "invalid graph: the graph has a cycle"), (fidget, "11 rounds"):
        g = LoweringBuilder()
        with pytest.raises(ag.GraphError, match=f"{broken.__name__}.*{problem}"):
            passes.run(g, {"y": g.call("NoOp", g.call("NoOp"))}, [broken])


def two_layers():
    model = ag.ComputeGraph()
    weights = model.op("Transpose", floats(3, 4))
    hidden = model.op("MatMul", model.input("x", "float32", ("rows", 4)), weights)
    model.output("hidden", hidden)
    model.output("y", model.op("Flatten", model.op("Relu", hidden), attrs={"axis": 0}))
    return model


def test_trust_removes_infer_shape_and_the_copy_of_each_output():
    plain, trusted = (
        types(ag.lower(two_layers(), "device", trust_shape_on_out_tensor=flag).main) for flag in (False, True)
    )
    assert (plain["InferShape"], plain[ENSURE]) == (3, 2)
    assert (trusted["InferShape"], trusted[ENSURE]) == (1, 0)


def test_each_pass_can_be_dumped_and_hoisting_takes_the_upload_and_its_guarder_along():
    dumps = []
    graph = ag.lower(two_layers(), "device", dump=dumps.append)
    assert [(dump.name, dump.changed) for dump in dumps] == [
        ("lowering", True),
        *[(name, changed) for changed in (True, False) for name in ("hoist_constants", "zero_copy")],
    ]
    before, hoisted, _ = (types(dump.graph.main) for dump in dumps[:3])
    assert before - hoisted == {"Transpose": 1, "UploadConstant": 1, "FreeMemory": 1}
    assert before - hoisted <= types(graph.init) and graph is dumps[-1].graph


async def test_an_output_that_decides_anothers_shape_is_copied_after_the_check():
    model = ag.ComputeGraph()
    positive = model.op("Relu", model.input("x", "float32", (4,)))
    model.output("positive", positive)
    model.output("twice", model.op("Mul", model.op("NonZero", positive), 2))
    graph = ag.lower(model, "device")
    assert types(graph.main)["SplitTensorForOutputData"] == 1

    feeds, out = (
        {"x": [1, -1, 2, -2]},
        {"positive": np.full(4, 7, np.float32), "twice": np.zeros((1, 3), int)},
    )
    async with ag.Session(device=ag.Device()) as session:
        with pytest.raises(ag.FeedError, match=r"int64\[1, 2\]"):
            await session.run(graph, feeds, out=out)
        assert (out["positive"] == 7).all()
        out["twice"] = np.zeros((1, 2), int)
        await session.run(graph, feeds, out=out)
    assert (out["positive"].tolist(), out["twice"].tolist()) == ([1, 0, 2, 0], [[0, 4]])
