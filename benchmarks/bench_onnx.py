"""Real models on the host, with each backend, against onnxruntime alone on as many threads."""

import asyncio
import tempfile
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

    short = models.minilm_feeds(1, 16)
    with tempfile.TemporaryDirectory() as folder:
        for name, model, feeds, rounds in [
            ("MiniLM 1x16", minilm, short, 200),
            ("MiniLM 8x128", minilm, models.minilm_feeds(8, 128), 8),
            ("optimised MiniLM 1x16", models.optimised_minilm(folder), short, 200),
            ("int8 MiniLM 1x16", models.int8_minilm_path(), short, 200),
            ("A forest, 2,000 rows", models.FOREST, models.forest_feeds(2000), 200),
            ("ResNet-50", resnet, models.image_feeds(resnet), 16),
            ("Inception v1", inception, models.image_feeds(inception), 16),
        ]:
            options = {"backend": "onnxruntime", "threads": 1}
            yield from compare(f"{name}, onnxruntime backend", model, feeds, rounds, 1.1, **options)


def compare(name, model, feeds, rounds: int, target: float | None = None, **options) -> Iterator[Figure]:
    """`options` are for `lower`."""
    onnxruntime = models.oracle(model, threads=options.get("threads", 1))
    with threadpool_limits(1), asyncio.Runner() as runner:
        stack = AsyncExitStack()
        try:
            session = runner.run(stack.enter_async_context(ag.Session(threads=1)))
            executor = runner.run(session.load(ag.lower(ag.load_onnx(model), **options)))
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
