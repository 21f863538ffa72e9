"""PyTorch's stream sanitizer as an oracle. It knows whole buffers, events and synchronises."""

import random

import pytest

from tests.ordering.programs import Call, Program
from tests.ordering.running import run
from tests.ordering.support import on_new_loop

sanitizer = pytest.importorskip("torch.cuda._sanitizer")

STREAMS = "default", "s1", "s2"
BUFFERS = "x0", "x1", "x2"
EVENTS = "e0", "e1"


def whole_buffer_program(seed):
    rng = random.Random(seed)
    calls = [Call("alloc", "default", buffer) for buffer in BUFFERS]
    for _ in range(rng.randint(2, 9)):
        stream, event = rng.choice(STREAMS), rng.choice(EVENTS)
        calls += rng.choice(
            [
                [],
                [Call("record", rng.choice(STREAMS), event)],
                [Call("wait", stream, event)],
                [Call("record", calls[-1].stream, event), Call("wait", stream, event)],
                [Call("record", calls[-1].stream, event), Call("wait", stream, event)],
                [Call("synchronize", None, rng.choice([*STREAMS, *EVENTS, "device"]))],
            ]
        )
        accesses = tuple((buffer, 0, rng.random() < 0.4) for buffer in rng.sample(BUFFERS, rng.randint(1, 2)))
        calls.append(Call("launch", stream, None, accesses))
    return Program(calls, STREAMS, seed=seed)


def first_race_by_sanitizer(program):
    """The first launch that races with an earlier one."""
    handler = sanitizer.EventHandler()
    number = {name: i for names in (STREAMS, BUFFERS, EVENTS) for i, name in enumerate(names)}
    for stream in STREAMS[1:]:
        handler._handle_stream_creation(number[stream])
    for event in EVENTS:
        handler._handle_event_creation(number[event])
    for call in program.calls:
        stream, target = number.get(call.stream), number.get(call.target)
        if call.verb == "alloc":
            handler._handle_memory_allocation(target)
        elif call.verb == "record":
            handler._handle_event_record(target, stream)
        elif call.verb == "wait":
            handler._handle_event_wait(target, stream)
        elif call.target in EVENTS:
            handler._handle_event_synchronization(target)
        elif call.target in STREAMS:
            handler._handle_stream_synchronization(target)
        elif call.target == "device":
            handler._handle_device_synchronization()
        else:
            reads, writes = ({number[b] for b, _, w in call.accesses if w == mode} for mode in (False, True))
            if handler._handle_kernel_launch(stream, reads, writes, set(), "op", dict.fromkeys(range(3), ())):
                return call
    return None


def test_both_find_the_same_first_race():
    async def compare():
        racy = 0
        for seed in range(500):
            program = whole_buffer_program(seed)
            outcome = await run(program)
            first = outcome.calls(outcome.findings[0])[1] if outcome.findings else None
            assert first is first_race_by_sanitizer(program), seed
            racy += first is not None
        return racy

    assert 150 < on_new_loop(compare()) < 350
