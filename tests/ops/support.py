"""Making, running and comparing small models."""

import asyncio
import functools
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper, parser
from onnx.backend.test.loader import load_model_tests

import asyncgert as ag


def run(model, feeds=None, placement="host", **options):
    """Run a ComputeGraph, a ModelProto or a file once. On the device, the checker must stay silent."""

    async def once(graph):
        device = ag.Device(check=True, seed=0) if placement == "device" else None
        async with ag.Session(device=device) as session:
            results = await session.run(graph, feeds)
        if device and (device.findings or device.warnings):
            raise RuntimeError(str([*device.findings, *device.warnings][0]))
        return results

    model = model if isinstance(model, ag.ComputeGraph) else ag.load_onnx(model)
    return asyncio.run(once(ag.lower(model, placement, **options)))


def parse(text, opset=18, ir_version=10):
    """A model from ONNX's text format. Local functions go in the domain `local`."""
    return parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "local": 1]>\n{text}')


def one_node(type, opset, *inputs, outputs=1, **attrs):
    """Return a model of one node, and its feeds. An input of None is left out."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    node = helper.make_node(type, names, [f"y{index}" for index in range(outputs)], **attrs)
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    graph = helper.make_graph([node], type, declared, [onnx.ValueInfoProto(name=y) for y in node.output])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), feeds


@functools.cache
def node_cases():
    """onnx's own cases, each as (case, feeds, expected outputs by name)."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")

    def by_name(declared, values):
        return {info.name: _plain(value) for info, value in zip(declared, values, strict=False)}

    return [
        (case, by_name(case.model.graph.input, inputs), by_name(case.model.graph.output, outputs))
        for case in cases
        for inputs, outputs in case.data_sets
    ]


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    """Compare structure, shape, dtype and values."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[name] for name in expected], list(expected.values()), rtol, atol)
    elif isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, rtol, atol)
    elif expected is not None:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "biuO":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol)
