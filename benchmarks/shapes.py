"""The graphs and kernels that every engine gets. A shape lists each node's inputs, in topological order."""

import asyncio
import random

import asyncgert as ag

Shape = list[tuple[int, ...]]


def chain(size: int) -> Shape:
    return [(), *((index,) for index in range(size - 1))]


def fan(size: int) -> Shape:
    return [(), *[(0,)] * (size - 2), tuple(range(1, size - 1))]


def layered(size: int, width: int = 20) -> Shape:
    rng = random.Random(0)
    starts = [(index // width - 1) * width for index in range(width, size)]
    return [()] * width + [tuple(rng.sample(range(start, start + width), 2)) for start in starts]


SHAPES = {"chain": chain, "fan": fan, "layered": layered}


def sinks(shape: Shape) -> list[int]:
    read = {source for inputs in shape for source in inputs}
    return [index for index in range(len(shape)) if index not in read]


def add(*inputs: int) -> int:
    return (sum(inputs) + 1) & 0xFFFFFF


async def never_suspends(*inputs: int) -> int:
    return (sum(inputs) + 1) & 0xFFFFFF


async def suspends_once(*inputs: int) -> int:
    await asyncio.sleep(0)
    return (sum(inputs) + 1) & 0xFFFFFF


def expected(shape: Shape) -> list[int]:
    values: list[int] = []
    for inputs in shape:
        values.append(add(*[values[source] for source in inputs]))
    return [values[index] for index in sinks(shape)]


def build(shape: Shape, kernel) -> ag.ExecuteGraph:
    g = ag.GraphBuilder("benchmark")
    holders: list[ag.ValueHolder] = []
    for inputs in shape:
        holders.append(g.call(kernel, *[holders[source] for source in inputs]))
    return g.build({f"n{index}": holders[index] for index in sinks(shape)})
