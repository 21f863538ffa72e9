"""Random device programs as plain data, and how to run one on a checked device."""

import random
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import asyncgert as ag

SHAPE = (3, 4)
VIEWS = [
    *[np.s_[...]] * 3,
    *(np.s_[0], np.s_[1], np.s_[2], np.s_[1:], np.s_[0, 1:3], np.s_[1:1], np.s_[2, 3:]),
    *(np.s_[:, 0], np.s_[:, 3], np.s_[::2, 1::2], np.s_[::-1, ::-3], np.s_[:, 1:3]),
    *(np.s_[[0, 2]], np.s_[[2, 1], [0, 3]]),
]
BASIC_VIEWS = len(VIEWS) - 2  # NumPy copies for the others, so they name no part of a plain array


@dataclass(eq=False, slots=True)
class Call:
    """`target` names an event, a notify, a stream or a buffer. An access is (buffer, view, writes)."""

    verb: str
    stream: str | None = None
    target: str | None = None
    accesses: tuple[tuple[str, int, bool], ...] = ()


@dataclass
class Program:
    calls: list[Call]
    streams: tuple[str, ...]  # the names of blocking ones start with "blocking"
    profile: str = "ascend"
    seed: int | None = None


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


@dataclass
class Outcome(ag.Observer):
    """The checker's verdict, and the two things that timing decides: pairings, and what queries said."""

    findings: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    call_of: dict = field(default_factory=dict)  # by operation id
    released_by: dict = field(default_factory=dict)
    true_queries: set = field(default_factory=set)
    calls_made: int = 0
    current: Call | None = None

    def submitted(self, op):
        self.call_of[op.id] = self.current

    def finished(self, op):
        if op.kind == "wait" and is_bit(self.call_of[op.id].target):
            self.released_by[self.call_of[op.id]] = self.call_of[op.after[0].id] if op.after else None

    def calls(self, finding):
        return tuple(self.call_of[op_id] for op_id in finding.op_ids)


def is_bit(name):
    return name[0] in "nf"


class Things(dict):
    """A program's objects by name, each made on first use."""

    def __init__(self, device, streams):
        self.device = self["device"] = device
        self["default"] = device.default_stream
        for name in streams[1:]:
            self[name] = device.stream(name, blocking=name.startswith("blocking"))

    def __missing__(self, name):
        if name == "array":
            self[name] = np.zeros(SHAPE, "float32")
        elif name == "pinned":
            self[name] = self.device.alloc_host(SHAPE, name=name)
        elif name[0] == "n":
            self[name] = self.device.notify(name)
        else:
            self[name] = self.device.event(name, kind="flag" if name[0] == "f" else "default")
        return self[name]

    def operand(self, buffer, view):
        return self[buffer] if VIEWS[view] is ... else self[buffer][VIEWS[view]]


async def run(program):
    device, outcome = ag.Device(program.profile, check=True, seed=program.seed, wait_timeout=0), Outcome()
    device.add_observer(outcome)
    things = Things(device, program.streams)
    with suppress(ag.DeadlockError):
        async with device:
            for call in program.calls:
                outcome.current = call
                if call.verb == "synchronize":
                    await things[call.target].synchronize()
                else:
                    perform(call, things, outcome)
                outcome.calls_made += 1
    outcome.findings, outcome.warnings = device.findings, device.warnings
    return outcome


def perform(call, things, outcome):
    verb, stream, name = call.verb, call.stream and things[call.stream], f"op{outcome.calls_made}"
    if verb == "launch":
        operands = [], []
        for buffer, view, writes in call.accesses:
            operands[writes].append(things.operand(buffer, view))
        stream.launch(None, *operands, duration=outcome.calls_made % 4, name=name)
    elif verb in ("host", "callback"):
        [(buffer, view, writes)] = call.accesses
        operand = things.operand(buffer, view)
        access = partial(operand.write, 0) if writes else operand.read
        access() if verb == "host" else stream.callback(access, name)
    elif verb == "alloc":
        things[call.target] = things.device.alloc(SHAPE, stream=stream, name=call.target)
    elif verb == "free":
        things.device.free(things[call.target])
    elif verb == "record_stream":
        things[call.target].record_stream(stream)
    elif verb == "close":
        stream.close()
    elif verb == "query":
        if things[call.target].query():
            outcome.true_queries.add(call)
    else:
        getattr(stream, verb)(things[call.target])
