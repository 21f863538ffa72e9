"""A run's outputs, one by one as they are ready."""

from __future__ import annotations

import asyncio
import contextvars
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

from asyncgert.graph import MISSING, ExecuteGraph, Frame, Kernel, Node, Phase
from asyncgert.graph.execute_graph import Location
from asyncgert.ordering import holding
from asyncgert.ordering.waiting import wait_out

Emit = Callable[[tuple[str, Any]], None]


def with_emitters(graph: ExecuteGraph) -> Frame:
    """The main graph with a NetOutput node for each output, and one more parameter: the function they call.

    Ordinary runs keep the graph without them, and pay nothing.
    """
    frame, emit_slot = graph.main, len(graph.main.initial)
    producers = {slot: index for index, node in enumerate(frame.nodes) for slot in node.outputs}
    emitters: defaultdict[int, list[Node]] = defaultdict(list)
    for name, slot in zip(graph.outputs, frame.results, strict=True):
        producer = frame.nodes[producers[slot]] if slot in producers else None
        emitter = Node(
            name=f"NetOutput_{name}",
            type="NetOutput",
            location=producer.location if producer else Location(graph.name, 0),
            action=Kernel(partial(_emit, name)),
            inputs=(slot, emit_slot),
            phase=producer.phase if producer else Phase.BODY,
        )
        emitters[producers.get(slot, -1)].append(emitter)

    # Each comes straight after its producer, and so runs before the value's other consumers.
    nodes, positions = emitters[-1], []
    for index, node in enumerate(frame.nodes):
        positions.append(len(nodes))
        nodes.append(dataclasses.replace(node, after=tuple(positions[before] for before in node.after)))
        nodes += emitters.get(index, ())
    return dataclasses.replace(
        frame,
        nodes=tuple(nodes),
        initial=(*frame.initial, MISSING),
        parameters=(*frame.parameters, emit_slot),
    )


async def _emit(name: str, value: Any, emit: Emit) -> None:
    emit((name, value))


class Outputs:
    """Yields `(name, value)`. It ends when the whole run has, and then raises the run's error, if any."""

    def __init__(self, start: Callable[[Emit], Coroutine[Any, Any, None]]) -> None:
        self._ready: asyncio.Queue[tuple[str, Any] | None] = asyncio.Queue()
        context = contextvars.copy_context()
        context.run(holding.delegate)
        self._run = asyncio.create_task(start(self._ready.put_nowait), context=context)
        self._run.add_done_callback(lambda _: self._ready.put_nowait(None))
        self._is_over = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        if (output := await self._ready.get()) is not None:
            return output
        self._ready.put_nowait(None)
        if not self._is_over:
            self._is_over = True
            self._run.result()
        raise StopAsyncIteration


@asynccontextmanager
async def streaming(start: Callable[[Emit], Coroutine[Any, Any, None]]) -> AsyncIterator[Outputs]:
    outputs = Outputs(start)
    run = outputs._run
    try:
        yield outputs
    finally:
        run.cancel()
        await wait_out(run)
    if not outputs._is_over and not run.cancelled():
        run.result()  # it had failed before the block was left, and nobody has been told
