"""The work that one frame puts on its streams, and the edges, events and frees that make it safe.

Lowering describes the work as *submissions*: groups of kernels that enqueue on one stream, such as an
operator's allocations and its launch. Once all are known, `connect` adds three things:

- **Control edges** from each submission to the next on its stream. Kernels run in any order that their edges
  allow, and a stream runs its work in the order in which it was enqueued.
- **Events**, where a submission reads what another stream wrote, unless it follows the writer already.
- **Frees**, each as early as the buffer's own stream is known to follow every reader.

"Follows" is decided by vector clocks. Submissions are numbered in the order in which they are added. The
clock of one says, for each stream, the last number that is sure to have ended when it has:

    stream 0:  #0 a = f(x)  {0: 0}                                #3 d = k(a, c)  {0: 3, 1: 2}
    stream 1:       #1 b = g(a)  {0: 0, 1: 1}    #2 c = h(a, b)  {0: 0, 1: 2}

#1 waits for an event from #0, and #3 for one from #2. #2 reads `a` too, but needs no event: its clock has #0
already. `a` is freed after #3, the first submission on stream 0 whose clock covers all the readers of `a`.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from asyncgert.graph import GraphBuilder, ValueHolder


@dataclass(eq=False, slots=True)
class Submission:
    """Kernels that enqueue on one stream. `heads` are the first of them to run, and `tail` is the last."""

    number: int
    stream: int
    name: str
    heads: Sequence[ValueHolder]
    tail: ValueHolder
    clock: dict[int, int] = field(default_factory=dict)
    waits_for: list[Submission] = field(default_factory=list)  # through an event each

    def follows(self, other: Submission) -> bool:
        return self.clock.get(other.stream, -1) >= other.number

    def merge_clock(self, other: Submission) -> None:
        for stream, number in other.clock.items():
            self.clock[stream] = max(self.clock.get(stream, -1), number)


@dataclass(eq=False, slots=True)
class PlannedBuffer:
    """A buffer that a run will have. The frame that writes it frees it, and none writes a weight."""

    data: ValueHolder
    borrowed: ValueHolder | None = None  # a weight that `data` may turn out to be, which must not be freed
    users: dict[int, Submission] = field(default_factory=dict)  # the last on each stream


class StreamWork:
    def __init__(self, g: GraphBuilder, streams: Sequence[ValueHolder]) -> None:
        self.streams = streams
        self._g = g
        self._submissions: dict[Submission, None] = {}
        self._by_stream: defaultdict[int, list[Submission]] = defaultdict(list)
        self._writers: dict[PlannedBuffer, Submission] = {}

    def add(
        self,
        stream: int,
        name: str,
        heads: Sequence[ValueHolder],
        tail: ValueHolder,
        reads: Iterable[PlannedBuffer] = (),
        writes: Sequence[PlannedBuffer] = (),
        awaited: Iterable[Submission] = (),
    ) -> Submission:
        """`awaited` are the downloads that the host has waited for before it enqueues this one."""
        queue = self._by_stream[stream]
        new = Submission(len(self._submissions), stream, name, heads, tail)
        # What an outer frame awaited or wrote is left out: this frame's container is ordered after it.
        for earlier in (*queue[-1:], *(each for each in awaited if each in self._submissions)):
            new.merge_clock(earlier)
        reads = [buffer for buffer in reads if buffer in self._writers]
        # The latest writer first, since waiting for it may make an earlier one's event needless.
        for writer in sorted({self._writers[buffer] for buffer in reads}, key=lambda each: -each.number):
            if not new.follows(writer):
                new.waits_for.append(writer)
                new.merge_clock(writer)
        new.clock[stream] = new.number
        self._writers.update(dict.fromkeys(writes, new))
        for buffer in (*reads, *writes):
            buffer.users[stream] = new
        queue.append(new)
        self._submissions[new] = None
        return new

    def home_of(self, buffer: PlannedBuffer) -> int:
        """A stream on which it can be read without an event."""
        return self._writers[buffer].stream if buffer in self._writers else 0

    def connect(self, new_event: Callable[[], ValueHolder]) -> None:
        """Add the kernels and edges that need all of the submissions to be known."""
        g = self._g
        senders = {writer for submission in self._submissions for writer in submission.waits_for}
        sent: dict[Submission, tuple[ValueHolder, ValueHolder]] = {}  # its event, and the SendEvents node
        last: dict[int, list[ValueHolder]] = defaultdict(list)  # the latest node on each stream, if any
        for submission in self._submissions:
            index, stream = submission.stream, self.streams[submission.stream]
            with g.compute_node(submission.name):
                for writer in submission.waits_for:
                    event, send = sent[writer]
                    last[index] = [g.call("WaitEvents", stream, event, after=[*last[index], send])]
                for before in last[index]:
                    self._precede(before, submission)
                last[index] = [submission.tail]
                if submission in senders:
                    event = new_event()
                    send = g.call("SendEvents", stream, event, after=last[index])
                    sent[submission], last[index] = (event, send), [send]
        for buffer, writer in self._writers.items():
            with g.compute_node(writer.name):
                self._free(buffer, writer.stream)

    def _free(self, buffer: PlannedBuffer, home: int) -> None:
        """A free hands the block to the next allocation on `home`, so that stream must follow every user."""
        queue, users = self._by_stream[home], buffer.users.values()
        first = bisect_left(queue, True, key=lambda submission: all(map(submission.follows, users)))
        # If it never does, the free names the other streams, and the allocator holds the block back for them.
        others = [self.streams[u.stream] for u in users if u.stream != home] if first == len(queue) else []
        if buffer.borrowed is None:
            free = self._g.guard(buffer.data, "FreeMemory", *others)
        else:
            free = self._g.guard(buffer.data, "FreeOwnMemory", buffer.borrowed, *others)
        for submission in queue[first : first + 1] or users:
            self._g.add_dependency(submission.tail, free)
        if first + 1 < len(queue):
            self._precede(free, queue[first + 1])  # so that this one can have the block

    def _precede(self, before: ValueHolder, submission: Submission) -> None:
        for head in submission.heads:
            self._g.add_dependency(before, head)
