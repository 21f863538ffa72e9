"""Device programs as plain data, and random ones for one device.

All things go by name. That of a peer's stream, event or buffer ends in `:` and the peer's index.
"""

import math
import random
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

SHAPE = (3, 4)
VIEWS = [
    *[np.s_[...]] * 3,
    *(np.s_[0], np.s_[1], np.s_[2], np.s_[1:], np.s_[0, 1:3], np.s_[1:1], np.s_[2, 3:]),
    *(np.s_[:, 0], np.s_[:, 3], np.s_[::2, 1::2], np.s_[::-1, ::-3], np.s_[:, 1:3]),
    *(np.s_[[0, 2]], np.s_[[2, 1], [0, 3]]),
]
BASIC_VIEWS = len(VIEWS) - 2  # NumPy copies for the others, so they name no part of a plain array
ELEMENTS = [frozenset(np.arange(math.prod(SHAPE)).reshape(SHAPE)[view].flat) for view in VIEWS]


@cache
def device_of(name):
    return int(name.partition(":")[2] or 0)


def on_device(name, device):
    return f"{name}:{device}" if device else name


def is_bit(name):
    return name[0] in "nf"


class Request(NamedTuple):
    """One call of a communicator. `src` and `dst` are each a buffer and a view, or None."""

    kind: str
    peer: int | None  # the root, or a transfer's other end
    op: str | None
    src: tuple[str, int] | None
    dst: tuple[str, int] | None


@dataclass(eq=False, slots=True)
class Call:
    """`target` names an event, a notify, a stream, a buffer, a communicator or a graph.

    An access is (buffer, view, writes).
    """

    verb: str
    stream: str | None = None
    target: str | None = None
    accesses: tuple[tuple[str, int, bool], ...] = ()
    requests: tuple[Request, ...] = ()  # of a collective: one, or those of a batch
    value: int | None = None  # that a launch adds to what it reads. Without one it computes nothing.


@dataclass
class Program:
    calls: list[Call]
    streams: tuple[str, ...]  # the names of blocking ones start with "blocking"
    profile: str = "ascend"
    seed: int | None = None
    devices: int = 1
    groups: dict[str, tuple[int, ...]] = field(default_factory=dict)  # each communicator's devices
    pools: dict[str, str] = field(default_factory=dict)  # for each graph, the first one of its pool
    copies: dict[tuple[Call, Call], Call] = field(default_factory=dict)  # by replay and captured call
    has_lines: bool = False  # whether each call has a source line of its own, or all share one


def ordered_with(program, stream):
    """The streams whose earlier work `stream` follows by CUDA's default-stream rule."""
    if program.profile != "cuda" or not stream.startswith(("default", "blocking")):
        return []
    other = "blocking" if stream.startswith("default") else "default"
    return [
        name for name in program.streams if name.startswith(other) and device_of(name) == device_of(stream)
    ]


class Generator:
    """Each program draws its own mix of calls, so that rare combinations come up and many are clean."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.streams = ["default", *(f"{rng.choice(['s', 'blocking'])}{i}" for i in range(rng.randint(1, 3)))]
        self.open = list(self.streams)
        self.buffers, self.live, self.calls = [], [], []
        self.care = rng.choice([0, 0.4, 0.8])
        self.latest = rng.choice(self.streams)
        self.on_host = rng.choice(["pinned", "pinned", "array"])

    def program(self):
        rng = self.random
        optional = {self.event: 4, self.host_wait: 1, self.host: 2, self.reuse: 3, self.signal: 1.5}
        optional |= {self.callback: 1, self.close: 1, self.wait_stream: 1}
        mix = {self.launch: 4} | {make: weight for make, weight in optional.items() if rng.random() < 0.5}
        self.alloc()
        length = 30 if rng.random() < 0.01 else rng.randint(3, 8)
        for make in rng.choices(list(mix), list(mix.values()), k=length):
            make(rng.choice(self.open))
        seed = rng.choice([None, rng.randrange(1000)])
        return Program(self.calls, tuple(self.streams), rng.choice(["ascend", "cuda"]), seed)

    def add(self, *fields):
        self.calls.append(Call(*fields))

    def access(self, buffer):
        views = BASIC_VIEWS if buffer == "array" else len(VIEWS)
        return buffer, self.random.randrange(views), self.random.random() < 0.5

    def take_care(self, stream):
        if self.latest != stream and self.latest in self.open and self.random.random() < self.care:
            self.add("wait_stream", stream, self.latest)
        self.latest = stream

    def alloc(self, stream=None):
        name = f"x{len(self.buffers)}"
        self.add("alloc", stream or self.random.choice(self.open[-2:]), name)
        self.buffers.append(name)
        self.live.append(name)

    def launch(self, stream, first=()):
        rng = self.random
        self.take_care(stream)
        choices = self.buffers if rng.random() < 0.05 else [*self.live, *self.live, self.on_host]
        self.add(
            "launch",
            stream,
            None,
            tuple(map(self.access, first or rng.choices(choices, k=rng.randint(1, 2)))),
        )

    def event(self, stream):
        event = self.random.choice(["e0", "e1"])
        if self.random.random() < 0.7:
            self.add("record", self.random.choice(self.open), event)
        if self.random.random() < 0.7:
            self.add("wait", stream, event)

    def wait_stream(self, stream):
        self.add("wait_stream", stream, self.random.choice(self.open))

    def host_wait(self, stream):
        self.add(self.random.choice(["synchronize", "query"]), None, self.random.choice([stream, "e0", "e1"]))
        if self.random.random() < 0.3:
            self.calls[-1] = Call("synchronize", None, "device")

    def host(self, stream):
        if self.latest in self.open and self.random.random() < self.care:
            self.add("synchronize", None, self.latest)
        self.add("host", None, None, (self.access("pinned"),))

    def callback(self, stream):
        self.take_care(stream)
        self.add("callback", stream, None, (self.access("pinned"),))
        if self.random.random() < 0.2:  # the host learns of a second while the first may not have run
            other = self.random.choice(self.open)
            self.add("callback", other, None, (self.access("pinned"),))
            self.add("synchronize", None, other)

    def reuse(self, stream):
        rng = self.random
        buffer = self.live.pop(rng.randrange(len(self.live)))
        self.launch(stream, [buffer])
        for other in self.open:
            if rng.random() < self.care / 2:
                self.add("record_stream", other, buffer)
        self.add("free", None, buffer)
        for _ in range(1 + (rng.random() < 0.2)):
            self.alloc()

    def signal(self, stream):
        """A record and a wait, in either order. One goes back among the calls since the host last waited."""
        rng = self.random
        bit = rng.choice(["n0", "n0", "n1", "flag", "flag"])
        pair = [[Call("record", rng.choice(self.open), bit)], [Call("wait", stream, bit)]]
        if bit == "flag":
            pair[1] += self.second_waiter_and_reset(stream)
        if pair[0][0].stream != stream:
            rng.shuffle(pair)
        earliest = max((i + 1 for i, call in enumerate(self.calls) if call.verb == "synchronize"), default=0)
        at = rng.randint(max(earliest, len(self.calls) - 6), len(self.calls))
        self.calls[at:at] = pair[0]
        self.calls += pair[1]

    def second_waiter_and_reset(self, stream):
        rng = self.random
        other, reset = rng.choice(self.open), Call("reset", stream, "flag")
        if rng.random() < 0.3:
            return [reset]
        if rng.random() < self.care:
            return [Call("wait", other, "flag"), Call("wait_stream", stream, other), reset]
        return rng.sample([Call("wait", other, "flag"), reset], 2)

    def close(self, stream):
        """Close a stream that has just had work, or a free into its pool."""
        rng = self.random
        if stream == "default" or len(self.open) < 3:
            return
        if rng.random() < 0.5:
            self.launch(stream, self.live[:1])
        else:
            self.alloc(stream)
            self.launch(rng.choice(self.open), self.live[-1:])
            self.add("free", None, self.live.pop())
        self.open.remove(stream)
        self.add("close", stream)
        if rng.random() < 0.4:
            self.add("synchronize", None, "device")
        self.alloc()
        self.launch(rng.choice(self.open), [self.live[0], self.live[-1]])
