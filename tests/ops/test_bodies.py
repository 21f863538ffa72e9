import math
import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import asyncgert as ag
from asyncgert import ops
from asyncgert.ops import registry
from asyncgert.ops.reference import Reference
from tests.ops.support import assert_same, run


def call(type, *inputs, opset=23, **attrs):
    return ops.bind(ops.OpSpec(type, opset, attrs, (True,) * len(inputs)))(*map(np.asarray, inputs))


def test_erf_is_accurate_over_all_of_float32():
    magnitudes = np.concatenate(
        [np.linspace(0, 6, 70_001), np.geomspace(1e-30, 3e38, 5000), [np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    np.testing.assert_allclose(call("Erf", x), [math.erf(value) for value in x], rtol=5e-7)
    assert abs(call("Erf", x[abs(x) > 5])).min() == abs(call("Erf", x[~np.isnan(x)])).max() == 1


def test_erf_keeps_double_precision():
    assert call("Erf", 0.3) == math.erf(0.3)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_accumulate_in_float32(dtype):
    x = np.full((1, 4096), 64, dtype)
    assert_same(call("ReduceMean", x), np.full((1, 1), 64, dtype))
    assert_same(call("MatMul", x, np.full((4096, 1), 2**-6, dtype)), np.full((1, 1), 4096, dtype))


def test_integer_division_is_exact_beyond_double_precision():
    assert call("Div", -(2**62) - 1, 1) == -(2**62) - 1


@pytest.mark.parametrize(
    ("type", "x", "expected"), [("Log", 0, -np.inf), ("Sigmoid", -1e4, 0), ("Acos", 2, np.nan)]
)
def test_floating_point_trouble_is_silent(type, x, expected):
    assert_same(call(type, np.float32(x)), np.array(expected, np.float32))


def test_a_case_that_a_body_declines_goes_to_the_reference():
    assert call("Cast", np.float32(1.5), to=16).dtype == ml_dtypes.bfloat16


def test_overlapping_calls_never_share_a_reference_evaluator(monkeypatch):
    body = Reference(ops.OpSpec("Atan", 22, {}, (True,)))
    barrier, seen, original = threading.Barrier(3), set(), ReferenceEvaluator.run

    def meet(evaluator, *args):
        seen.add(evaluator)
        barrier.wait(60)
        return original(evaluator, *args)

    monkeypatch.setattr(ReferenceEvaluator, "run", meet)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(body, np.arange(6.0).reshape(6, 1)))

    assert_same(np.concatenate(results), np.arctan(np.arange(6.0)))
    assert len(seen) == 3


def test_users_register_operators(monkeypatch):
    monkeypatch.setattr(registry, "_definitions", {})

    @ops.operator("Scale", domain="acme")
    def scale(x, /, *, factor):
        return x * factor

    model = ag.ComputeGraph()
    model.output("y", model.op("Scale", model.input("x", "int64"), domain="acme", attrs={"factor": 3}))
    assert_same(run(model, {"x": 2}), {"y": np.array(6)})
