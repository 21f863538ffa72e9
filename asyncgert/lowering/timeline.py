"""The work of one frame on its streams, and the events, order and frees that make it safe.

Kernels run in any order that their edges allow, so each stream's tasks are chained by control edges.
A vector clock for each task says what has ended before it, which decides both the events and the frees.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from asyncgert.graph.builder import GraphBuilder
from asyncgert.graph.draft import ValueHolder


@dataclass(eq=False, slots=True)
class Task:
    """Kernels that enqueue on one stream: none before `heads` have run, and all once `tail` has."""

    number: int  # in a topological order of all streams' tasks
    stream: int
    name: str
    heads: Sequence[ValueHolder]
    tail: ValueHolder
    clock: dict[int, int]  # for each stream, the number of the last task that has ended when this has
    waits_for: list[Task]


@dataclass(eq=False, slots=True)
class Memory:
    """A buffer. The timeline of the task that writes it frees it. Weights and variables have none."""

    data: ValueHolder
    borrowed: ValueHolder | None = None  # what `data` may turn out to be, in place of an allocation
    users: dict[int, Task] = field(default_factory=dict)  # the last on each stream


class Timeline:
    def __init__(self, g: GraphBuilder, streams: Sequence[ValueHolder]) -> None:
        self.streams = streams
        self._g = g
        self._tasks: list[Task] = []
        self._by_stream: defaultdict[int, list[Task]] = defaultdict(list)
        self._owned: dict[Memory, Task] = {}

    def add(
        self,
        stream: int,
        name: str,
        heads: Sequence[ValueHolder],
        tail: ValueHolder,
        reads: Iterable[Memory] = (),
        writes: Iterable[Memory] = (),
        synchronised: Iterable[Task] = (),
    ) -> Task:
        """`synchronised` are tasks that the host has waited for before it enqueues this one."""
        chain = self._by_stream[stream]
        task = Task(len(self._tasks), stream, name, heads, tail, {}, [])
        for earlier in (*chain[-1:], *filter(self._is_own, synchronised)):
            _merge(task.clock, earlier.clock)
        # A subgraph's reads of outer memory are ordered by the task of its container.
        reads = [memory for memory in reads if memory in self._owned]
        # Latest first, since only a later writer can imply an earlier one.
        for writer in sorted({self._owned[memory] for memory in reads}, key=lambda task: -task.number):
            if task.clock.get(writer.stream, -1) < writer.number:
                task.waits_for.append(writer)
                _merge(task.clock, writer.clock)
        task.clock[stream] = task.number
        for memory in writes:
            self._owned[memory] = task
            reads.append(memory)
        for memory in reads:
            memory.users[stream] = task
        chain.append(task)
        self._tasks.append(task)
        return task

    def home_of(self, memory: Memory) -> int:
        """A stream on which it can be read without an event."""
        return self._owned[memory].stream if memory in self._owned else 0

    def connect(self, new_event: Callable[[], ValueHolder]) -> None:
        """Add the kernels and edges that need all of the tasks to be known."""
        g = self._g
        awaited = {writer for task in self._tasks for writer in task.waits_for}
        sent: dict[Task, tuple[ValueHolder, ValueHolder]] = {}
        last: dict[int, list[ValueHolder]] = {}
        for task in self._tasks:
            previous = last.get(task.stream, [])
            with g.compute_node(task.name):
                for writer in task.waits_for:
                    event, send = sent[writer]
                    wait = g.call("WaitEvents", self.streams[task.stream], event, after=[*previous, send])
                    previous = [wait]
                for before in previous:
                    _precede(g, before, task)
                last[task.stream] = [task.tail]
                if task in awaited:
                    event = new_event()
                    send = g.call("SendEvents", self.streams[task.stream], event, after=[task.tail])
                    sent[task], last[task.stream] = (event, send), [send]
        for memory, writer in self._owned.items():
            with g.compute_node(writer.name):
                self._free(memory, writer.stream)

    def _free(self, memory: Memory, pool: int) -> None:
        """Free it once its own stream is ordered after every use, or else mark the other streams."""
        chain, users = self._by_stream[pool], memory.users.values()
        first = bisect_left(
            chain, True, key=lambda t: all(t.clock.get(u.stream, -1) >= u.number for u in users)
        )
        others = [self.streams[u.stream] for u in users if u.stream != pool] if first == len(chain) else []
        if memory.borrowed is None:
            free = self._g.guard(memory.data, "FreeMemory", *others)
        else:
            free = self._g.guard(memory.data, "FreeOwnMemory", memory.borrowed, *others)
        for task in chain[first : first + 1] or users:
            self._g.add_dependency(task.tail, free)
        if first + 1 < len(chain):
            _precede(self._g, free, chain[first + 1])  # so that this one can have the block

    def _is_own(self, task: Task) -> bool:
        return task.number < len(self._tasks) and self._tasks[task.number] is task


def _precede(g: GraphBuilder, before: ValueHolder, task: Task) -> None:
    for head in task.heads:
        g.add_dependency(before, head)


def _merge(clock: dict[int, int], other: dict[int, int]) -> None:
    for stream, number in other.items():
        if clock.get(stream, -1) < number:
            clock[stream] = number
