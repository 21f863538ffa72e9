"""The explorer on peers, collectives and replays."""

import asyncio
import contextlib
import random
from functools import partial

import numpy as np
import pytest

import asyncgert as ag
from asyncgert.device.memory.buffer import load
from asyncgert.explorer import footprints
from tests.device.support import assign, fill, peers
from tests.explorer.test_exhaustive import compare, mix


async def tasks_share_a_communicator(first, is_fixed):
    """Two tasks on each rank reduce buffers of different sizes, in whichever order they happen to run."""
    group = ag.Communicator(peers(first, 2))

    async def reduce(device, size):
        await asyncio.sleep(0)
        group.all_reduce(device.default_stream, device.alloc(size))

    for device in group.devices:
        if is_fixed:
            await reduce(device, 1), await reduce(device, 2)
        else:
            await asyncio.gather(reduce(device, 1), reduce(device, 2))
    await first.synchronize()


async def tasks_use_two_communicators(first, is_fixed):
    devices = peers(first, 2)
    groups = [ag.Communicator(devices) for _ in range(2)]

    async def reduce(device, group):
        await asyncio.sleep(0)
        group.all_reduce(device.stream(), device.alloc(1))

    for device in devices:
        if is_fixed:
            await reduce(device, groups[0]), await reduce(device, groups[1])
        else:
            await asyncio.gather(*[reduce(device, group) for group in groups])


async def a_task_synchronises_during_a_capture(device, is_fixed):
    stream = device.stream()

    async def capture():
        await asyncio.sleep(0)
        with stream.capture():
            await asyncio.sleep(0)

    async def synchronize():
        await asyncio.sleep(0)
        await (device.stream() if is_fixed else device).synchronize()

    await asyncio.gather(synchronize(), capture())


async def a_replays_result_is_read_early(first, is_fixed):
    group, out = ag.Communicator(peers(first, 2)), np.zeros(1, "float32")
    for device in group.devices:
        stream, x = device.stream(), device.alloc(1)
        with stream.capture() as graph:
            stream.launch(fill(1), writes=[x])
            group.all_reduce(stream, x)
        stream.replay(graph)
    reader = stream if is_fixed else device.stream()
    reader.launch(assign, reads=[x], writes=[out], duration=100)
    await device.synchronize()
    assert out == 2


@pytest.mark.parametrize("strategy", ["pct", "exhaustive"])
@pytest.mark.parametrize(
    ("scenario", "kind"),
    [
        (tasks_share_a_communicator, "collective-mismatch"),
        (tasks_use_two_communicators, "deadlock"),
        (a_task_synchronises_during_a_capture, "illegal-capture"),
        (a_replays_result_is_read_early, "exception"),
    ],
)
def test_a_bug_of_some_schedules_is_found_and_replayed_and_its_twin_is_clean(scenario, kind, strategy):
    buggy = partial(scenario, is_fixed=False)
    report = ag.explore(buggy, 60, strategy=strategy)
    assert {finding.kind for finding in report.findings} - {"race"} == {kind}
    for finding in report.findings:
        assert finding.key in [again.key for again in ag.replay(buggy, finding.schedule).findings]
    report = ag.explore(partial(scenario, is_fixed=True), 30, strategy=strategy)
    assert (report.findings, report.unchecked, report.exhausted) == ([], [], strategy == "exhaustive")


def test_collectives_without_races_need_one_schedule():
    async def scenario(first):
        group = ag.Communicator(peers(first, 4))
        for device in group.devices * 2:
            group.all_reduce(device.default_stream, device.alloc(1))

    report = ag.explore(scenario, strategy="exhaustive")
    assert (report.schedules, report.exhausted, report.findings) == (1, True, [])


def test_a_rank_that_never_calls_is_a_deadlock_with_no_timeout():
    async def scenario(first):
        ag.Communicator(peers(first, 2)).all_reduce(first.default_stream, first.alloc(1))
        await first.synchronize()

    [finding] = ag.explore(scenario, 5).findings
    assert (finding.kind, "rank 1, which has not called it" in finding.message) == ("deadlock", True)


JOINT_STEPS = ["all_reduce", "all_reduce", "broadcast", "transfer", "batch", "replay", "lonely", "mismatch"]
OTHER_STEPS = ["mix", "mix", "mix", "log", "copy", "query", "sync"]


def random_program(seed):
    rng = random.Random(seed)
    kinds = [rng.choice(JOINT_STEPS), *rng.choices(OTHER_STEPS, k=rng.choice([1, 1, 2]))]
    rng.shuffle(kinds)
    return [(kind, rng.randrange(2), rng.randrange(2)) for kind in kinds]


async def play(program, outcomes, first):
    group, log = ag.Communicator(peers(first, 2)), []
    main, side = ([device.stream() for device in group.devices] for _ in range(2))
    buffers = [device.alloc(2, "int32") for device in group.devices]
    memory = [load(buffer) for buffer in buffers]
    memory[0][:], memory[1][:] = (2, 3), (5, 7)

    async def synchronize(thing):
        try:
            await thing.synchronize()
        except (ag.DeadlockError, ag.DeviceError) as error:
            log.append(type(error))

    for number, (kind, rank, flag) in enumerate(program):
        x, y, stream = buffers[rank], buffers[1 - rank], (side if flag or kind == "mix" else main)[rank]
        match kind:
            case "all_reduce" | "mismatch":
                group.all_reduce(main[rank], x)
                group.all_reduce(main[1 - rank], y, "sum" if kind == "all_reduce" else "max")
            case "broadcast":
                group.broadcast(main[rank], x, flag), group.broadcast(main[1 - rank], y, flag)
            case "transfer":
                group.recv(main[rank], x, 1 - rank), group.send(main[1 - rank], y, rank)
            case "batch":
                with group.batch():
                    for each in 0, 1:
                        group.send(main[each], buffers[each][0], 1 - each)
                        group.recv(main[each], buffers[each][1], 1 - each)
            case "lonely":
                group.all_reduce(main[rank], x)
            case "replay":
                with main[rank].capture() as graph:
                    main[rank].launch(partial(mix, 7), [x], [x])
                main[rank].replay(graph)
            case "mix":
                stream.launch(partial(mix, number), [x], [x])
            case "log":
                stream.launch(lambda x, number=number: log.append((number, *x.tolist())), [x])
            case "copy":
                stream.copy(x, y)
            case "query":
                log.append(main[rank].query())
            case "sync":
                await synchronize(main[rank])
                log.append(number)
    with contextlib.suppress(ag.DeadlockError, ag.DeviceError):
        await first.aclose()
    outcomes.add((*log, *np.ravel(memory).tolist()))


def test_the_reduction_loses_no_outcome_with_collectives_and_replays():
    compared, runs, reduced_runs = compare(range(24), 150, random_program, play)
    assert compared > 8
    assert reduced_runs < runs / 2


def test_the_comparison_catches_a_collective_whose_operands_are_left_out(monkeypatch):
    add = footprints._add_operands
    monkeypatch.setattr(footprints, "_add_operands", lambda op, to: op.kind == "collective" or add(op, to))
    with pytest.raises(AssertionError):
        compare(range(60), 150, random_program, play)
