"""`make models`: the real models against onnxruntime, on 1, 2, 4 and 8 streams and under many seeds."""

import asyncio
import sys

import asyncgert as ag
from tests import models
from tests.lowering.support import serve
from tests.ops.support import assert_same


def minilm():
    return models.minilm_path(), [models.minilm_feeds(*shape) for shape in [(1, 1), (1, 16), (3, 7), (2, 48)]]


def resnet50():
    return _with_images(models.resnet50())


def inception_v1():
    return _with_images(models.inception_v1())


def _with_images(source):
    return source, [models.image_feeds(source, seed) for seed in range(2)]  # their shapes are fixed


def check(make, stream_counts, seeds):
    source, requests = make()
    model, expected = ag.load_onnx(source), list(map(models.oracle(source), requests))
    for streams in stream_counts:
        graph = ag.lower(model, "device", streams=streams)
        for seed in seeds:
            device = ag.Device(check=True, seed=seed)
            results, _ = asyncio.run(serve(graph, requests, device))
            assert_same(results, expected, rtol=0, atol=1e-4)
            assert (device.findings, device.warnings) == ([], []), (streams, seed)


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 8
    for make in minilm, resnet50, inception_v1:
        check(make, [1, 2, 4, 8], [None, *range(count)])
        print(
            f"{make.__name__}: equal to onnxruntime with no finding, unseeded and under {count} seeds",
            flush=True,
        )
