"""onnx's own node cases, through the loader, the lowering and the scheduler."""

import itertools
from pathlib import Path

import pytest

import asyncgert as ag
from tests.ops.support import assert_same, node_cases, run


def names(*parts):
    return {"_".join(filter(None, ["test", *choice])) for choice in itertools.product(*parts)}


RANDOM = names(["bernoulli"], ["", "double", "seed"], ["", "expanded"])
NAIVE_LOG_SOFTMAX = names(
    ["logsoftmax_small_log_probability"],
    ["float16", "float32", "float64"],
    ["axis_0", "axis_1", "axis_-1"],
    ["expanded", "expanded_ver18"],
)
NARROW_ROUNDING = names(
    ["attention"],
    [
        "3d_causal_bf16",
        "4d_attn_mask_causal_bf16",
        "4d_causal_bf16",
        "4d_causal_fp16",
        "4d_causal_padded_kv_bf16",
        "4d_padded_kv_bf16",
    ],
    ["expanded"],
)
OVERHANG_COUNTED = {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"}
REFUSED = {"test_scan_sum"}


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"placement": "device", "streams": 3}, marks=pytest.mark.long)],
    ids=["host", "device"],
)
def test_exactly_the_documented_cases_fail(options):
    wrong, refused = set(), set()
    for case, feeds, expected in node_cases():
        try:
            actual = run(case.model, feeds, **options)
        except ag.ModelError:
            refused.add(case.name)
            continue
        try:
            # Random bits can agree by luck, so those cases count as failed, and only their form is checked.
            assert_same(actual, expected, case.rtol, 1 if case.name in RANDOM else case.atol)
        except AssertionError:
            wrong.add(case.name)

    assert refused == REFUSED
    assert wrong == NAIVE_LOG_SOFTMAX | NARROW_ROUNDING | OVERHANG_COUNTED
    total, failed = len(node_cases()), len(wrong | refused | RANDOM)
    assert f"{total - failed:,} of {total:,}" in (Path(__file__).parents[2] / "docs/onnx.md").read_text()
