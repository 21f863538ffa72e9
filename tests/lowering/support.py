"""Running lowered graphs on a watched device, and making random models."""

import asyncio
import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.ops import registry


class Seen(NamedTuple):
    kind: str
    name: str
    stream: str
    start: float
    end: float


class Watcher(ag.Observer):
    def __init__(self, device):
        self.seen = []
        device.add_observer(self)

    def finished(self, op):
        self.seen.append(Seen(op.kind, op.name, op.stream.name, op.start, op.end))

    def launches(self):
        return {seen.name: seen for seen in self.seen if seen.kind == "launch"}


async def serve(graph, requests, device=None, **options):
    """Run the requests at once. Returns their results and what the device did for them."""
    device = device or ag.Device(check=True)
    async with ag.Session(device=device) as session:
        executor = await session.load(graph)
        loaded, watcher = device.usage().memory.allocated, Watcher(device)
        results = await asyncio.gather(*(executor.run(feeds, **options) for feeds in requests))
        assert device.usage().memory.allocated == loaded
    return results, watcher


def types(frame):
    return Counter(node.type for node in frame.walk())


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


@pytest.fixture
def own_operators(monkeypatch):
    """What a test registers is gone after it."""
    monkeypatch.setattr(registry, "_definitions", {k: list(v) for k, v in registry._definitions.items()})
    monkeypatch.setattr(registry, "_device_rules", dict(registry._device_rules))


def random_model(seed, operators=24, labels=(), mixed=False, window=8):
    """A branching model over float32[rows, 8], and a plain NumPy function that computes the same.

    A `mixed` one also falls back to the host, and has outputs that other operators read.
    """
    rng = random.Random(seed)
    model = ag.ComputeGraph(f"random{seed}")
    values, steps, unread = [model.input("x", "float32", ("rows", 8))], [], {}
    for number in range(operators):
        weight = floats(8, 8, seed=number) / 3
        type, reads, constants, function = rng.choice(
            [
                ("Tanh", 1, [], np.tanh),
                ("Identity", 1, [], np.copy),
                ("MatMul", 1, [weight], lambda a, weight=weight: a @ weight),
                ("Sub", 2, [], np.subtract),
                ("Mean", 3, [], lambda *parts: sum(parts) / 3),
                *[("Atan", 1, [], np.arctan)] * mixed,
            ]
        )
        chosen = [rng.randrange(max(0, len(values) - window), len(values)) for _ in range(reads)]
        attrs = {"_stream_label": rng.choice(labels)} if labels and rng.random() < 0.5 else {}
        values.append(
            model.op(type, *(values[i] for i in chosen), *constants, name=f"op{number}", attrs=attrs)
        )
        steps.append((function, chosen))
        for index in chosen:
            unread.pop(index, None)
        unread[len(values) - 1] = None
    unread |= dict.fromkeys(rng.sample(range(len(values)), 4) if mixed else ())
    for index in unread:
        model.output(f"y{index}", values[index])

    def compute(x):
        arrays = [x]
        for function, chosen in steps:
            arrays.append(function(*(arrays[i] for i in chosen)))
        return {f"y{index}": arrays[index] for index in unread}

    return model, compute
