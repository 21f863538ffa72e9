import asyncio

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.lowering import loop_kernels
from tests.models import oracle
from tests.ops.support import assert_same, parse, run

# A branch inside a loop, reading values of both graphs around it.
COLLATZ = """
g (int64 start, int64 limit, bool go) => (int64 last, int64[N] path, int64[N] trips)
<int64 one = {1}, int64 two = {2}, int64 three = {3}> {
    last, path, trips = Loop(%s, %s, start) <body = body (int64 i, bool c, int64 n)
                                                      => (bool more, int64 next, int64 seen, int64 trip) {
        rest = Mod(n, two)
        odd = Equal(rest, one)
        next = If(odd) <
            then_branch = up () => (int64 r) { t = Mul(n, three)  r = Add(t, one) },
            else_branch = down () => (int64 r) { r = Div(n, two) }>
        more = Greater(next, one)
        seen = Identity(next)
        trip = Identity(i)
    }>
}
"""


@pytest.mark.parametrize("inputs", [("limit", "go"), ('""', "go"), ("limit", '""')])
@pytest.mark.parametrize(("limit", "go"), [(100, True), (3, True), (0, True), (-1, True), (5, False)])
def test_loop_agrees_with_onnxruntime(inputs, limit, go):
    model = parse(COLLATZ % inputs)
    feeds = {"start": np.array(6), "limit": np.array(limit), "go": np.array(go)}
    assert_same(run(model, feeds), oracle(model)(feeds))


async def test_overlapping_runs_keep_their_own_scan_outputs():
    graph = ag.lower(ag.load_onnx(parse(COLLATZ % ("limit", "go"))))
    assert [node.type for node in graph.nodes].count("While") == 1
    async with ag.Session() as session:
        executor = await session.load(graph)
        runs = (executor.run({"start": start, "limit": 99, "go": True}) for start in (8, 5, 2))
        paths = [result["path"].tolist() for result in await asyncio.gather(*runs)]
    assert paths == [[4, 2, 1], [16, 8, 4, 2, 1], [1]]


def test_an_endless_loop_can_be_cancelled():
    model = parse(COLLATZ.replace("Greater(next, one)", "Identity(c)") % ('""', '""'))

    async def main():
        async with ag.Session() as session:
            executor = await session.load(ag.lower(ag.load_onnx(model)))
            task = asyncio.create_task(executor.run({"start": 6, "limit": 0, "go": True}))
            for _ in range(100):
                await asyncio.sleep(0)
            task.cancel()
            await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())


def test_keeping_a_trip_copies_nothing_and_nothing_recurses():
    kept, value = None, np.array(1)
    for _ in range(200_000):
        previous, kept = kept, loop_kernels.append(kept, value)
    assert kept[0] is previous
    assert loop_kernels.stack(kept, None).sum() == 200_000


@pytest.mark.parametrize("opset", [9, 11, 21])
@pytest.mark.parametrize(
    "attrs",
    [
        "",
        ", scan_input_directions = [1, 0]",
        ", scan_input_axes = [1, 0], scan_output_axes = [1]",
        ", scan_output_directions = [1]",
    ],
)
def test_scan_agrees_with_onnxruntime(opset, attrs):
    text = f"""g (float[3] s, float[3, 3] a, float[3] b) => (float[3] last, float[3, 3] all) {{
        last, all = Scan(s, a, b) <num_scan_inputs = 2 {attrs},
            body = body (float[3] state, float[3] row, float k) => (float[3] next, float[3] out) {{
                scaled = Mul(state, k)  next = Add(scaled, row)  out = Neg(next)
            }}>
    }}"""
    rng = np.random.default_rng(0)
    feeds = {name: rng.random(shape, np.float32) for name, shape in {"s": 3, "a": (3, 3), "b": 3}.items()}
    assert_same(run(parse(text, opset), feeds), oracle(parse(text, opset))(feeds))


def test_a_loop_without_trips_gives_the_declared_shape():
    model = parse("""g (int64 n, int32[2, 3] x) => (int32[N, 2, 3] y) {
        y = Loop(n, "") <body = body (int64 i, bool c) => (bool c, int32[2, 3] out) { out = Neg(x) }>
    }""")
    assert_same(run(model, {"n": 0, "x": np.ones((2, 3))}), {"y": np.empty((0, 2, 3), np.int32)})


def test_a_branch_that_is_not_taken_may_be_invalid():
    model = ag.ComputeGraph()
    good, bad = model.subgraph("good"), model.subgraph("bad")
    good.output("y", good.op("Gather", [10, 20], 1))
    bad.output("y", bad.op("Gather", [10, 20], 7))
    branches = {"then_branch": good, "else_branch": bad}
    model.output("y", model.op("If", model.input("pick", "bool"), attrs=branches))

    assert run(model, {"pick": [True]})["y"] == 20
    with pytest.raises(IndexError):
        run(model, {"pick": False})


def test_branches_nest_to_the_limit():
    def nested(graph, depth):
        if depth == 0:
            return graph.op("Not", flag)
        then, otherwise = graph.subgraph("then"), graph.subgraph("otherwise")
        then.output("y", nested(then, depth - 1))
        otherwise.output("y", flag)
        return graph.op("If", flag, attrs={"then_branch": then, "else_branch": otherwise})

    model = ag.ComputeGraph()
    flag = model.input("flag", "bool")
    model.output("y", nested(model, 64))
    assert_same(run(model, {"flag": True}), {"y": np.array(False)})


def test_sequence_map_takes_sequences_tensors_and_outer_values():
    model = parse("""g (seq(float[N]) a, float b, seq(float[N]) c, float outer) => (seq(float[N]) y) {
        y = SequenceMap(a, b, c) <body = body (float[N] p, float q, float[N] r) => (float[N] s) {
            s = Sum(p, q, r, outer)
        }>
    }""")
    feeds = {"a": [[1], [2, 3]], "b": 10, "c": [[100], [200, 300]], "outer": 1000}
    assert_same(run(model, feeds)["y"], [np.float32([1111]), np.float32([1212, 1313])])
    assert run(model, feeds | {"a": [], "c": []})["y"] == []
    with pytest.raises(ValueError, match="one length"):
        run(model, feeds | {"c": [[1]]})


def test_a_body_of_the_wrong_arity_is_refused():
    model = parse(COLLATZ.replace("bool c, ", "") % ("limit", "go"))
    with pytest.raises(ag.ModelError, match="needs 3 inputs and 4 outputs in its body, which has 2 and 4"):
        run(model)
