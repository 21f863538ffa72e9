"""The reduced search against enumeration of every schedule, and both against counting by hand."""

import asyncio
import contextlib
import itertools
import random
from functools import partial

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.device.memory.buffer import load
from asyncgert.explorer import footprints
from asyncgert.explorer.choices import Strategy
from asyncgert.explorer.exhaustive import Exhaustive
from asyncgert.explorer.harness import Harness
from asyncgert.explorer.turn import Footprint

DEVICE_STEPS = ["mix"] * 4 + [
    "log",
    "upload",
    "download",
    "to_array",
    "signal",
    "await_signal",
    "order",
    "callback",
    "add_offset",
    "add_offset",
    "launch_set_offset",
]
HOST_STEPS = ["write", "read", "query", "sync", "pause", "sleep", "realloc", "draw", "look", "set_offset"]


def mix(number, source, target):
    target[:] = (3 * target + 5 * source + number) % 1009


def random_program(seed):
    rng = random.Random(seed)
    tasks = rng.choice([1, 1, 2])
    steps = [
        (
            rng.choice(rng.choice([DEVICE_STEPS, DEVICE_STEPS, HOST_STEPS])),
            *(rng.randrange(2) for _ in range(3)),
        )
        for _ in range(rng.randint(3, 6 - tasks))
    ]
    return [list(enumerate(steps))[task::tasks] for task in range(tasks)]


async def play(program, outcomes, device):
    streams, notify = [device.stream(), device.stream()], device.notify()
    buffers = [device.alloc(1, "int32", stream=stream) for stream in streams]
    pinned, array, log = device.alloc_host(1, "int32"), np.zeros(1, "int32"), []
    memory = [load(buffer) for buffer in buffers]

    offset = 0

    def set_offset(value):
        nonlocal offset
        offset = value

    async def task(steps):
        for number, (kind, s, i, j) in steps:
            stream = streams[s]
            match kind:
                case "mix":
                    stream.launch(partial(mix, number), [buffers[i]], [buffers[j]])
                case "log":
                    stream.launch(lambda x, number=number: log.append((number, int(x[0]))), [buffers[i]])
                case "add_offset":
                    stream.launch(lambda x: mix(offset, x, x), writes=[buffers[i]])
                case "launch_set_offset":
                    stream.launch(partial(set_offset, j))
                case "set_offset":
                    set_offset(j)
                case "upload":
                    stream.copy(pinned, buffers[i])
                case "download":
                    stream.copy(buffers[i], pinned)
                case "to_array":
                    stream.copy(buffers[i], array)
                case "signal":
                    stream.record(notify)
                case "await_signal":
                    stream.wait(notify)
                case "order":
                    stream.wait_stream(streams[1 - s])
                case "callback":
                    stream.callback(lambda number=number: log.append((number, int(pinned.read()[0]))))
                case "write":
                    pinned.write(number)
                case "read":
                    log.append((number, int(pinned.read()[0])))
                case "look":
                    log.append((number, int(array[0])))
                case "query":
                    log.append((number, stream.query()))
                case "sync":
                    with contextlib.suppress(ag.DeadlockError):
                        await (stream if i else device).synchronize()
                    log.append(number)
                case "pause" | "sleep":
                    await asyncio.sleep(0 if kind == "pause" else 1 + i)
                    log.append(number)
                case "realloc":
                    buffers[i].record_stream(stream)
                    device.free(buffers[i])
                    buffers[i] = device.alloc(1, "int32", stream=streams[i])
                    memory.append(load(buffers[i]))
                case "draw":
                    log.append((number, device.rng.randrange(2)))

    await (task(program[0]) if len(program) == 1 else asyncio.gather(*map(task, program)))
    try:
        await device.synchronize()
    except ag.DeadlockError:
        log.append("deadlock")
    outcomes.add((*log, *(int(values[0]) for values in (*memory, pinned.read(), array))))


class EveryOrder(Strategy):
    """Counts through all options of all choices, like an odometer."""

    has_diverged = False

    def __init__(self):
        self.path = []  # for each choice, the option taken and the last one

    def choose(self, position, kind, options):
        if position == len(self.path):
            self.path.append([0, len(options) - 1])
        self.has_diverged |= self.path[position][1] != len(options) - 1
        return self.path[position][0]

    def advance(self):
        while self.path and self.path[-1][0] == self.path[-1][1]:
            self.path.pop()
        if self.path:
            self.path[-1][0] += 1
        return bool(self.path)


def search(program, strategy, most, play=play):
    """All outcomes, the kinds of finding, and the number of runs. None if there are too many."""
    outcomes, kinds = set(), set()
    harness = Harness(partial(play, program, outcomes), "ascend", 10_000)
    for count in range(1, most):
        kinds |= {finding.kind for finding in harness.run(strategy).findings}
        if not strategy.advance():
            assert not strategy.has_diverged
            return outcomes, kinds, count
    return None


def compare(seeds, most=40, random_program=random_program, play=play):
    compared = runs = reduced_runs = 0
    for seed in seeds:
        program = random_program(seed)
        if everything := search(program, EveryOrder(), most, play):
            reduced = search(program, Exhaustive(), most, play)
            assert reduced[:2] == everything[:2], seed
            assert "exception" not in reduced[1], seed
            compared, runs, reduced_runs = compared + 1, runs + everything[2], reduced_runs + reduced[2]
    return compared, runs, reduced_runs


def test_the_reduction_loses_no_outcome_of_random_programs():
    compared, runs, reduced_runs = compare(range(80))
    assert compared > 40
    assert reduced_runs < runs / 2


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (footprints, "variables_if_pure", lambda function: []),
        (footprints, "_add_operands", lambda op, footprint: None),
        (footprints.FootprintRecorder, "end", lambda self: None),
        (Footprint, "conflicts", lambda self, other: False),
    ],
)
def test_the_comparison_catches_a_reduction_that_cuts_too_much(monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(AssertionError):
        compare(range(150))


def test_functions_with_side_effects_run_in_every_order_that_the_streams_allow():
    orders = set()

    async def scenario(device):
        log = []
        for name in "ab":
            stream = device.stream()
            for _ in range(2):
                stream.launch(partial(log.append, name))
        await device.synchronize()
        orders.add("".join(log))

    assert ag.explore(scenario, 5000, strategy="exhaustive").exhausted
    assert orders == set(map("".join, itertools.permutations("aabb")))


def test_a_program_without_races_needs_one_schedule():
    async def scenario(device):
        for _ in range(2):
            for value in range(4):
                stream = device.stream()
                x = device.alloc(4, stream=stream)
                stream.launch(lambda out, value=value: out.fill(value), writes=[x])
                stream.launch(np.negative, [x], [x])
            await device.synchronize()

    report = ag.explore(scenario, strategy="exhaustive")
    assert (report.schedules, report.exhausted, report.findings) == (1, True, [])


async def draws(device):
    device.rng.randrange(3), device.rng.choice("ab")


async def draws_a_float(device):
    device.rng.random()


async def spins(device):
    other = asyncio.create_task(asyncio.sleep(1))
    while not other.done():
        await asyncio.sleep(0)


def test_exhausted_is_true_only_if_nothing_was_left_out():
    def exhausted(scenario, schedules, strategy="exhaustive"):
        report = ag.explore(scenario, schedules, strategy=strategy)
        return report.schedules, report.exhausted

    assert exhausted(draws, 100) == exhausted(draws, 6) == (6, True)
    assert exhausted(draws, 5) == (5, False)
    assert exhausted(draws, 100, "random") == (100, False)
    assert exhausted(draws_a_float, 20) == (20, False)
    assert exhausted(spins, 5) == (5, False)
