"""Operators that work by blocks, at sizes that need several, against onnxruntime."""

import dataclasses

import numpy as np
import pytest

from asyncgert.ops import registry
from asyncgert.ops.blocks import Cut
from tests import models
from tests.lowering.support import floats
from tests.ops.support import assert_same, one_node, run

BIG = floats(3, 211, 157)
CASES = [
    ("Add", [BIG, BIG], {}, Cut.FLAT),
    ("Pow", [BIG, np.float32(2)], {}, Cut.FLAT),
    ("Clip", [BIG, None, np.float32(0.5)], {}, Cut.FLAT),
    ("Cast", [BIG], {"to": 6}, Cut.FLAT),
    ("Less", [BIG, floats(157)], {}, Cut.ALONG_AXIS),
    ("Where", [BIG[:, :, :1] > 0, floats(3, 1, 157), floats(211, 1)], {}, Cut.ALONG_AXIS),
    ("MatMul", [floats(3, 211, 9), floats(9, 1100)], {}, Cut.TILES),
    ("MatMul", [floats(600, 4).astype(np.float16), floats(4, 3).astype(np.float16)], {}, Cut.TILES),
    ("MatMul", [floats(7, 1, 50, 40), floats(5, 40, 50)], {}, Cut.ALONG_AXIS),
    ("MatMul", [floats(90, 40), floats(7, 40, 90)], {}, Cut.ALONG_AXIS),
    ("ReduceMean", [BIG, np.array([-1])], {}, Cut.ROWS),
    ("ReduceSum", [BIG, np.array([1])], {"keepdims": 0}, Cut.ATOMIC),
    ("ReduceMean", [BIG], {}, Cut.ATOMIC),
    ("ReduceMean", [BIG, np.array([1, 0])], {}, Cut.STAGED),
]


@pytest.mark.parametrize(("type", "inputs", "attrs", "key"), CASES)
def test_the_blocks_give_the_result_and_none_can_be_left_out(type, inputs, attrs, key, monkeypatch):
    model, feeds = one_node(type, 18, *inputs, **attrs)
    expected, rule, ran = models.oracle(model)(feeds), registry._device_rules["", type], []

    def run_without(skipped):
        def block(work, index):
            ran.append((work.tiling.key, index))
            if index != skipped:
                rule.block(work, index)

        monkeypatch.setitem(registry._device_rules, ("", type), dataclasses.replace(rule, block=block))
        return run(model, feeds, "device", deterministic=key == Cut.STAGED, memcheck=True)

    tolerance = 2e-3 if inputs[0].dtype == np.float16 else 1e-4
    assert_same(run_without(None), expected, tolerance, tolerance)
    assert len(ran) > 1 and ran == [(key, index) for index in range(len(ran))]
    with pytest.raises(AssertionError):
        assert_same(run_without(1), expected, tolerance, tolerance)
