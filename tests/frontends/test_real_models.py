import asyncio

import pytest

import asyncgert as ag
from tests import models
from tests.ops.support import assert_same, run


def test_overlapping_runs_of_minilm_agree_with_onnxruntime():
    path = models.minilm_path()
    requests = [models.minilm_feeds(*shape) for shape in [(1, 1), (1, 16), (3, 7), (2, 128)]]

    async def embed_all():
        async with ag.Session() as session:
            executor = await session.load(ag.lower(ag.load_onnx(path)))
            return await asyncio.gather(*map(executor.run, requests))

    assert_same(asyncio.run(embed_all()), list(map(models.oracle(path), requests)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("make", [models.resnet50, models.inception_v1])
def test_image_models_agree_with_onnxruntime(make):
    model = make()
    feeds, oracle = models.image_feeds(model), models.oracle(model)
    expected = oracle(feeds)
    assert_same(run(model, feeds), expected, rtol=0, atol=1e-4)

    # The comparison means something only if the image moves the result by far more than the tolerance.
    logits = model.graph.output[-1].name
    assert abs(oracle(models.image_feeds(model, seed=1))[logits] - expected[logits]).max() > 1e-2
