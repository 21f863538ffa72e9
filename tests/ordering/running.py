"""Runs a program on a checked device, and notes what came of it."""

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType

import numpy as np

import asyncgert as ag
from tests.ordering.programs import SHAPE, VIEWS, Call, Program, device_of, is_bit, on_device


@dataclass
class Outcome(ag.Observer):
    """The checker's verdict, the values, and what the device decides: pairings, queries and addresses."""

    program: Program
    findings: list = field(default_factory=list)
    warnings: list = field(default_factory=list)
    call_of: dict = field(default_factory=dict)  # by operation id
    released_by: dict = field(default_factory=dict)
    true_queries: set = field(default_factory=set)
    addresses: dict = field(default_factory=dict)  # by buffer
    inputs: dict = field(default_factory=dict)  # by a launch's `value`: what it read, each time that it ran
    errors: list = field(default_factory=list)
    calls_made: int = 0
    current: Call | None = None

    def submitted(self, op):
        call = self.current
        if op.replayed is not None:
            call = self.program.copies[call, self.program.calls[op.site[1] - 1]]
        elif op.kind == "alloc":
            self.addresses[op.subject.name] = op.subject.address
        self.call_of[op.id] = call

    def finished(self, op):
        call = self.call_of[op.id]
        if op.kind == "wait" and call.verb == "wait" and is_bit(call.target):
            self.released_by[call] = self.call_of[op.after[0].id] if op.after else None

    def written_call(self, cited):
        """The call of the program that a fix points to. For an operation of a replay, the captured one."""
        return self.program.calls[cited.site[1] - 1] if self.program.has_lines else self.call_of[cited.op_id]

    def calls(self, finding):
        return tuple(self.call_of[op_id] for op_id in finding.op_ids)


class Things(dict):
    """A program's objects by name, each made on first use."""

    def __init__(self, first, program):
        self.devices = [first, *(first.add_peer() for _ in range(1, program.devices))]
        self.capture = ExitStack()
        for device in self.devices:
            self[on_device("device", device.index)] = device
            self[on_device("default", device.index)] = device.default_stream
        for name in program.streams:
            if name not in self:
                device = self.devices[device_of(name)]
                self[name] = device.stream(name.partition(":")[0], blocking=name.startswith("blocking"))
        for name, members in program.groups.items():
            self[name] = ag.Communicator([self.devices[index] for index in members], name)

    def __missing__(self, name):
        device = self.devices[device_of(name)]
        if name in ("array", "integers"):
            self[name] = np.zeros(SHAPE, "float32" if name == "array" else "int32")
        elif name == "pinned":
            self[name] = device.alloc_host(SHAPE, name=name)
        elif name[0] == "n":
            self[name] = device.notify(name)
        else:
            kind = "flag" if name[0] == "f" else "external" if name.startswith("external") else "default"
            self[name] = device.event(name, kind=kind)
        return self[name]

    def operand(self, buffer, view):
        return self[buffer] if VIEWS[view] is ... else self[buffer][VIEWS[view]]


async def run(program):
    """It stops at a deadlock or a refused call, and goes on after a mismatch."""
    device, outcome = (
        ag.Device(program.profile, check=True, seed=program.seed, wait_timeout=0),
        Outcome(program),
    )
    device.add_observer(outcome)
    things = Things(device, program)
    with suppress(ag.DeadlockError, ag.CaptureError), Mismatches(outcome):
        async with device:
            with things.capture:
                for call in program.calls:
                    outcome.current = call
                    if call.verb == "synchronize":
                        with Mismatches(outcome):
                            await things[call.target].synchronize()
                    else:
                        line = outcome.calls_made + 1 if program.has_lines else 1
                        _from_line(line)(perform, call, things, outcome)
                    outcome.calls_made += 1
    outcome.findings, outcome.warnings = device.findings, device.warnings
    return outcome


@dataclass
class Mismatches:
    """Notes the error that a mismatch raises, and lets the program go on."""

    outcome: Outcome

    def __enter__(self):
        pass

    def __exit__(self, kind, error, traceback):
        if kind is ag.DeviceError and "the ranks' calls" in str(error):
            self.outcome.errors.append(error)
            return True
        return False


@cache
def _from_line(line):
    """A function that calls another, from that line of a program."""
    code = (lambda function, *arguments: function(*arguments)).__code__
    return FunctionType(code.replace(co_filename="<program>", co_firstlineno=line), {})


def perform(call, things, outcome):
    __tracebackhide__ = True
    verb, stream, name = call.verb, call.stream and things[call.stream], f"op{outcome.calls_made}"
    if verb == "launch":
        reads, writes = operands = [], []
        for buffer, view, is_written in call.accesses:
            operands[is_written].append(things.operand(buffer, view))
        kernel = call.value and partial(compute, outcome.inputs, call.value, len(reads))
        stream.launch(kernel, reads, writes, duration=outcome.calls_made % 4, name=name)
    elif verb == "copy":
        stream.copy(*(things.operand(buffer, view) for buffer, view, _ in call.accesses), name=name)
    elif verb == "collective":
        group = things[call.target]
        with group.batch() if len(call.requests) > 1 else nullcontext():
            for kind, peer, op, src, dst in call.requests:
                in_place = kind in ("all_reduce", "reduce", "broadcast", "send", "recv")
                operands = [things.operand(*each) for each in ([src or dst] if in_place else [src, dst])]
                getattr(group, kind)(stream, *operands, *(each for each in (peer, op) if each is not None))
    elif verb in ("host", "callback"):
        [(buffer, view, writes)] = call.accesses
        operand = things.operand(buffer, view)
        access = partial(operand.write, 0) if writes else operand.read
        access() if verb == "host" else stream.callback(access, name)
    elif verb == "alloc":
        things[call.target] = stream.device.alloc(SHAPE, stream=stream, name=call.target)
    elif verb == "free":
        things.devices[device_of(call.target)].free(things[call.target])
    elif verb == "record_stream":
        things[call.target].record_stream(stream)
    elif verb == "close":
        stream.close()
    elif verb == "capture":
        first = outcome.program.pools[call.target]
        pool = None if first == call.target else things[first].pool
        things[call.target] = things.capture.enter_context(stream.capture(call.target, pool))
    elif verb == "end_capture":
        things.capture.close()
    elif verb == "query":
        if things[call.target].query():
            outcome.true_queries.add(call)
    else:
        getattr(stream, verb)(things[call.target])


def compute(inputs, value, read_count, *arrays):
    """Every launch's kernel. Each element that it writes depends on its place, and on all that is read."""
    reads = [array.flatten() for array in arrays[:read_count]]
    inputs.setdefault(value, []).append(reads)
    base = np.concatenate([[0], *reads]).max() + value
    for array in arrays[read_count:]:
        array[...] = (base + np.arange(array.size)).reshape(array.shape)
