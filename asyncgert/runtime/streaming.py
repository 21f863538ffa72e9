"""A run's outputs, one by one as they are ready."""

from __future__ import annotations

import asyncio
import dataclasses
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Self

from asyncgert.errors import KernelError
from asyncgert.graph import MISSING, ExecuteGraph, Frame, Kernel, Node, Phase
from asyncgert.runtime.background import Background
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.flow import Attention, Reader
from asyncgert.scheduler.run import Run
from asyncgert.source import Location
from asyncgert.waiting.outlast import wait_out


def flow_outputs(graph: ExecuteGraph) -> list[str]:
    flows = {node.outputs[0] for node in graph.main.nodes if node.flow is not None}
    return [name for name, slot in zip(graph.outputs, graph.main.results, strict=True) if slot in flows]


def with_emitters(graph: ExecuteGraph) -> Frame:
    """The main graph with a NetOutput node for each output, and one more parameter: their `Outputs`.

    Ordinary runs keep the graph without them, and pay nothing.
    """
    frame, emit_slot = graph.main, len(graph.main.initial)
    producers, flows = frame.producers(), flow_outputs(graph)
    emitters: defaultdict[int, list[Node]] = defaultdict(list)
    for name, slot in zip(graph.outputs, frame.results, strict=True):
        producer = frame.nodes[producers[slot]] if slot in producers else None
        emitter = Node(
            name=f"NetOutput_{name}",
            type="NetOutput",
            location=producer.location if producer else Location(graph.name, 0),
            action=Kernel(partial(_emit_items if name in flows else _emit, name)),
            inputs=(slot, emit_slot),
            flow_inputs=(0,) if name in flows else (),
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
        results=tuple(
            slot for name, slot in zip(graph.outputs, frame.results, strict=True) if name not in flows
        ),
    )


async def _emit(name: str, value: Any, outputs: Outputs) -> None:
    outputs.add((name, value, None))


async def _emit_items(name: str, reader: Reader, outputs: Outputs) -> None:
    assert outputs.attention is not None
    reader.hand_over(outputs.attention, partial(outputs.add, (name, None, reader)))


class Outputs:
    """Yields `(name, value)`. It ends when the whole run has, and then raises the run's error, if any."""

    def __init__(self, has_flows: bool) -> None:
        # A flow's item stays with its reader until it is yielded, so that it holds the generator back.
        self._ready: deque[tuple[str, Any, Reader | None]] = deque()
        self.background = Background("`executor.stream`", has_flows)
        self._has_started = self._has_ended = self._is_left = self._is_reported = False
        who = "the reader of `executor.stream`"
        self.attention = Attention(asyncio.get_running_loop(), who) if has_flows else None

    def add(self, output: tuple[str, Any, Reader | None]) -> None:
        if not self._ready:
            self.background.changed.set()
        self._ready.append(output)

    @asynccontextmanager
    async def of(self, run: Run, execution: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
        """Carry out the run for the length of the block."""
        self._task = self.background.start(self._carry_out(run, execution))
        self._task.add_done_callback(self._end)
        self._follow_current_task()
        try:
            yield
        except BaseException as error:
            await self._close(error)
            raise
        await self._close(None)

    def _end(self, task: object) -> None:
        self._has_ended = True
        self.background.end()
        self.background.changed.set()

    def _follow_current_task(self) -> None:
        if self.attention is not None:
            self.attention.follow_current_task()

    async def _carry_out(self, run: Run, execution: Coroutine[Any, Any, None]) -> None:
        self._has_started = True
        if self._is_left:
            run.stop()
            self._task.cancel()
        await execution

    def __aiter__(self) -> Self:
        self._follow_current_task()
        return self

    async def __anext__(self) -> tuple[str, Any]:
        while not (self._ready or self._has_ended):
            self._follow_current_task()
            await self.background.wait(None if self.attention is None else self.attention.progress)
        if self._ready:
            name, value, reader = self._ready.popleft()
            return name, value if reader is None else reader.take()
        try:
            self._report()
        except StopAsyncIteration as error:  # it would pass for the end of the outputs
            raise KernelError("a kernel raised StopAsyncIteration; raise ag.EndOfSequence instead") from error
        raise StopAsyncIteration

    def _report(self) -> None:
        if not self._is_reported:
            self._is_reported = True
            self._task.result()

    async def _close(self, leaving_with: BaseException | None) -> None:
        try:
            self._is_left = True
            if self.attention is not None:
                self.attention.end()
            if self._has_started:  # or the task would never run, and the run would never end
                self._task.cancel()
            await wait_out(self._task)
            if self._is_reported or self._task.cancelled():
                return
            if leaving_with is None:
                self._report()
            elif (error := self._task.exception()) is not None:
                add_note(leaving_with, f"the streamed run had failed too: {summary(error, with_notes=True)}")
        finally:
            self._is_reported = True
            del self._task  # it holds the error, whose traceback leads back here
