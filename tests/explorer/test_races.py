"""The races of a run against their definition, and the work that an exhaustive search takes."""

import asyncio
import random
import sys
from functools import partial
from pathlib import Path

import pytest

import asyncgert as ag
from asyncgert import explorer
from asyncgert.explorer.races import Races
from asyncgert.explorer.turn import Turn, process_of
from benchmarks.bench_explore import ping_pong


def random_turns(rng):
    turns = []
    for position in range(25):
        turn = Turn(rng.randrange(-5, 2), rng.sample(range(position), min(position, rng.choice([0, 0, 1]))))
        turn.footprint.is_everything = rng.random() < 0.03
        for _ in range(rng.randrange(3)):
            turn.footprint.add(rng.choice("xxy"), rng.random() < 0.4, *sorted(rng.sample(range(20), 2)))
        turns.append(turn)
    return turns


def conflict(one, other):
    return (one.is_everything or other.is_everything) or any(
        what == other_what and (writes or other_writes) and {*range(*ends)} & {*range(*other_ends)}
        for what, *ends, writes in one.accesses
        for other_what, *other_ends, other_writes in other.accesses
    )


@pytest.mark.parametrize("seed", range(40))
def test_races_and_their_starters_are_those_of_the_definition(seed):
    turns = random_turns(random.Random(seed))
    processes = [process_of(turn.actor) for turn in turns]
    pasts, expected = [], set()
    for late, turn in enumerate(turns):
        given = {*turn.causes, *(early for early in range(late) if processes[early] == processes[late])}
        rivals = {early for early in range(late) if conflict(turns[early].footprint, turn.footprint)}
        assert rivals == {early for early in range(late) if turns[early].footprint.conflicts(turn.footprint)}
        indirect = set().union(*(pasts[early] for early in given | rivals))
        expected |= {(early, late) for early in rivals - given - indirect}
        pasts.append(given | rivals | indirect)

    races = Races(turns)
    assert expected and set(races.pairs) == expected
    for early, late in expected:
        moved = [each for each in range(early + 1, late) if early not in pasts[each]] + [late]
        starters = [processes[each] for each in moved if pasts[each].isdisjoint(moved)]
        assert races.starters(early, late, range(-5, 1)) == starters


async def distant_races(size, device):
    x = device.alloc(size)
    await device.synchronize()
    for stream in device.stream(), device.stream():
        for index in range(size):
            stream.launch(None, writes=[x[index : index + 1]])
    await device.synchronize()


async def one_stream_after_another(size, device):
    for _ in range(size):
        stream = device.stream()
        stream.launch(None)
        await stream.synchronize()


async def one_task_after_another(size, device):
    stream = device.stream()

    async def nothing():
        pass

    for _ in range(size):
        await asyncio.create_task(nothing())
        stream.launch(None)
        await stream.synchronize()


async def parts_and_the_whole(size, device):
    stream = device.stream()
    x = device.alloc(size, stream=stream)
    for index in range(size):
        stream.launch(None, writes=[x[index : index + 1]])
        stream.launch(None, reads=[x])
    await device.synchronize()


async def many_operands(size, device):
    for stream in device.stream(), device.stream():
        stream.launch(None, writes=[device.alloc(1, stream=stream) for _ in range(size)])
        stream.launch(partial([].append, 1))
    await device.synchronize()


def lines_run_by_the_explorer(scenario):
    folder, count = str(Path(explorer.__file__).parent), 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(folder) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        ag.explore(scenario, 3, strategy="exhaustive")
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize(
    "scenario",
    [
        ping_pong,
        distant_races,
        one_stream_after_another,
        one_task_after_another,
        parts_and_the_whole,
        many_operands,
    ],
)
def test_ten_times_the_steps_take_at_most_twelve_times_the_work(scenario):
    ag.explore(partial(scenario, 1), 1, strategy="exhaustive")  # to fill the caches
    small, large = (lines_run_by_the_explorer(partial(scenario, size)) for size in (20, 200))
    assert large <= 12 * small
