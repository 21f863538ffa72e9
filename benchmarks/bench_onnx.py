"""Real models against onnxruntime, on one thread each."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack

from threadpoolctl import threadpool_limits

import asyncgert as ag
from benchmarks.harness import Figure, interleave, ratio, timed
from tests import models


def figures() -> Iterator[Figure]:
    minilm, resnet, inception = models.minilm_path(), models.resnet50(), models.inception_v1()
    yield from compare("MiniLM 1x16", minilm, models.minilm_feeds(1, 16), rounds=200, target=2.5)
    yield from compare("MiniLM 8x128", minilm, models.minilm_feeds(8, 128), rounds=8, target=2)
    yield from compare("ResNet-50", resnet, models.image_feeds(resnet), rounds=8)
    yield from compare("Inception v1", inception, models.image_feeds(inception), rounds=8)


def compare(name, model, feeds, rounds: int, target: float | None = None) -> Iterator[Figure]:
    onnxruntime = models.oracle(model)
    with threadpool_limits(1), asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            session = runner.run(stack.enter_async_context(ag.Session(threads=1)))
            executor = runner.run(session.load(ag.lower(ag.load_onnx(model))))
            run = runner.get_loop().run_until_complete
            engines = {
                "asyncgert": lambda: run(executor.run(feeds)),
                "onnxruntime": lambda: onnxruntime(feeds),
            }
            samples = interleave({engine: timed(work) for engine, work in engines.items()}, rounds)
        finally:
            runner.run(stack.aclose())
    yield Figure(f"{name}: one run", 1000 * min(samples["asyncgert"]), "ms")
    yield Figure(
        f"{name}: time over onnxruntime's", ratio(samples, "asyncgert", "onnxruntime"), at_most=target
    )
