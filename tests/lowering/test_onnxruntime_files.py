"""`backend="onnxruntime"` on real files, against onnxruntime alone."""

import asyncio

import numpy as np
import pytest

import asyncgert as ag
from tests import models
from tests.lowering.support import serve, types
from tests.ops.support import assert_same, node_cases, run

TEXTS = [models.minilm_feeds(*shape) for shape in [(1, 16), (3, 7)]]


def on_host_and_streams(path, requests):
    """The results of overlapping runs on each placement, and the types of the operators not launched."""
    model = ag.load_onnx(path)
    host = ag.lower(model, backend="onnxruntime", threads=1)
    assert types(host.main) == {"OnnxRuntime": 1}
    on_host, _ = asyncio.run(serve(host, requests))
    device = ag.Device(check=True, seed=0)
    lowered = ag.lower(model, "device", backend="onnxruntime", streams=4)
    on_streams, watcher = asyncio.run(serve(lowered, requests, device))
    assert (device.findings, device.warnings) == ([], [])
    launched = watcher.launches()
    return on_host, on_streams, {node.type for node in model.nodes if node.name not in launched}


def test_a_minilm_that_onnxruntime_optimised(tmp_path):
    path = models.optimised_minilm(tmp_path)
    theirs = {node.type for node in ag.load_onnx(path).nodes if node.domain == "com.microsoft"}
    on_host, on_streams, not_launched = on_host_and_streams(path, TEXTS)
    expected = list(map(models.oracle(path), TEXTS))
    assert_same(on_host, expected, rtol=0, atol=0)
    assert_same(on_streams, expected, rtol=0, atol=1e-4)
    assert theirs and theirs.isdisjoint(not_launched)


def test_an_int8_minilm():
    path = models.int8_minilm_path()
    on_host, on_streams, not_launched = on_host_and_streams(path, TEXTS)
    assert_same(on_host, list(map(models.oracle(path), TEXTS)), rtol=0, atol=0)
    # Fusing operators changes the last bit, which quantising turns into whole steps. Launches are not fused.
    assert_same(on_streams, list(map(models.oracle(path, optimize=False), TEXTS)), rtol=0, atol=1e-4)
    assert not_launched.isdisjoint({"MatMulInteger", "DynamicQuantizeLinear"})


def test_a_scikit_learn_forest():
    with np.load(models.FOREST.with_suffix(".npz")) as saved:
        requests = [{"X": saved["X"]}, models.forest_feeds(1)]
        labels, shares = saved["labels"], saved["shares"]
    on_host, on_streams, not_launched = on_host_and_streams(models.FOREST, requests)
    assert not_launched == {"ZipMap"}
    for results in on_host, on_streams:
        for actual, expected in zip(results, map(models.oracle(models.FOREST), requests), strict=True):
            assert_same(actual["output_label"], expected["output_label"])
            assert actual["output_probability"] == expected["output_probability"]
        assert results[0]["output_label"].tolist() == labels.tolist()
        np.testing.assert_allclose(
            [[*row.values()] for row in results[0]["output_probability"]], shares, 1e-5
        )


ODD_CASES = (
    "test_if test_loop test_scan9 test_sequence test_optional test_string_ test_ai_onnx_ml test_gemm "
    "test_identity test_cast_FLOAT_to_BFLOAT16 test_dequantizelinear_int4 test_lstm test_top_k test_resize_up"
)


@pytest.mark.parametrize("options", [{"threads": 1}, {"placement": "device"}], ids=["host", "device"])
def test_onnxs_own_cases_of_containers_strings_and_rare_types(options):
    chosen = [each for each in node_cases() if each[0].name.startswith(tuple(ODD_CASES.split()))]
    assert len(chosen) > 100
    for case, feeds, expected in chosen:
        assert_same(run(case.model, feeds, backend="onnxruntime", **options), expected, case.rtol, case.atol)
