import itertools

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.graph.compute_types import OptionalType, SequenceType, TensorType
from tests.ops.support import assert_same, run

FLOATS = TensorType(np.dtype("float32"), (2,))


def echo(value, dtype, shape=None):
    model = ag.ComputeGraph()
    model.output("y", model.op("Identity", model.input("x", dtype, shape)))
    return run(model, {"x": value})["y"]


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        ([0.1, float("nan"), float("inf")], "float32"),
        (0.1, "float16"),
        ([[1, 2]], "float32"),
        ([], "int64"),
        ([2.0], "int32"),
        (np.array([0.5, np.nan, -np.inf]), "float32"),
        (np.array([1, 2], np.int32), "int64"),
        (np.array([0, 255]), "uint8"),
        (np.array([0, 1]), "bool"),
        (np.array([True]), "int64"),
        (np.array([1, 2], ">f4"), "float32"),
        (["a", "long"], "object"),
        (np.array(["a"]), "object"),
    ],
)
def test_feeds_that_convert_without_loss_are_accepted(value, dtype):
    assert_same(echo(value, dtype), np.array(value).astype(dtype), 0, 0)


@pytest.mark.parametrize(
    ("value", "dtype", "shape", "message"),
    [
        (np.array([0.1]), "float32", None, r"dtype float64.* change 0.1 to 0.100000001.*astype\('float32'\)"),
        ([1e40], "float32", None, "change 1e.40 to inf"),
        ([2**24 + 1], "float32", None, "change 16777217 to 16777216"),
        ([1.5], "int64", None, "change 1.5 to 1"),
        ([float("nan")], "int64", None, "change nan"),
        (np.array([-1]), "uint64", None, "change -1 to"),
        ([256], "uint8", None, "change 256 to 0"),
        ([2], "bool", None, "change 2 to True"),
        (["1"], "int64", None, "holds strings"),
        ([1j], "float32", None, "holds complex128"),
        (None, "float32", None, "holds Python objects"),
        ([1], "string", None, "other than str"),
        ([[1], [1, 2]], "int64", None, "not a rectangular array"),
        ([1, 2], "int64", ("batch", 2), r"int64\[batch, 2\], of rank 2, but has the shape \(2,\)"),
        ([[1, 2, 3]], "int64", ("batch", 2), "size of axis 1 is 3, not 2"),
        (np.ones((1, 2)), SequenceType(FLOATS), None, "must be a list"),
        ([[1, 2], [3]], SequenceType(FLOATS), None, "item 1"),
    ],
)
def test_bad_feeds_are_refused_with_the_cause(value, dtype, shape, message):
    with pytest.raises(ag.FeedError, match=f"The feed 'x'.*{message}"):
        echo(value, dtype, shape)


def test_a_feed_of_the_wrong_name_lists_the_right_ones():
    model = ag.ComputeGraph()
    model.output("y", model.input("pixels", "float32"))
    with pytest.raises(ag.FeedError, match="pixels"):
        run(model, {"image": 1})


def test_an_optional_feed_may_be_left_out():
    model = ag.ComputeGraph()
    model.output("given", model.op("OptionalHasElement", model.input("x", OptionalType(FLOATS))))
    assert [run(model, feeds)["given"] for feeds in ({}, {"x": None}, {"x": [1, 2]})] == [False, False, True]


async def test_outputs_belong_to_the_caller():
    model = ag.ComputeGraph()
    x, weight = model.input("x", "float32"), model.constant([1.0, 2.0])
    computed, folded = model.op("Neg", x), model.op("Neg", weight)
    for name, value in {"feed": x, "weight": weight, "folded": folded, "computed": computed}.items():
        model.output(name, value)
        model.output(f"view of {name}", model.op("Reshape", value, [2, 1]))
    model.output("sequence", model.op("SequenceConstruct", x, folded))
    feed = np.float32([3, 4])

    async with ag.Session() as session:
        executor = await session.load(ag.lower(model))
        first = await executor.run({"x": feed})
        arrays = [*first.pop("sequence"), *first.values()]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([feed, *arrays], 2))
        for array in arrays:
            array.fill(0)
        second = await executor.run({"x": feed})

    assert feed.flags.writeable
    assert [second[name].tolist() for name in ("feed", "weight", "folded")] == [[3, 4], [1, 2], [-1, -2]]
