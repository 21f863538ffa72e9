"""The comparisons with independent models can fail."""

import pytest

from asyncgert.device.core.default_rule import DefaultStreamRule
from asyncgert.device.core.engine import Engine
from asyncgert.device.memory.allocator import Allocator
from tests.device import test_memory, test_timing


def a_wait_takes_no_time(begin, engine, stream):
    head = stream.queue[0]
    head.after = tuple(op for op in head.after if op.end is None)
    begin(engine, stream)


def a_launch_takes_no_time(begin, engine, stream):
    stream.queue[0].duration = 0
    begin(engine, stream)


def no_default_stream_rule(enqueue, rule, op):
    return ()


def split_blocks_overlap(cut, allocator, block, size):
    rest = block.right
    cut(allocator, block, size)
    if block.right is not rest:
        block.right.address = block.address
        allocator._pools[block.pool] = sorted(
            (b.size, b.address, b) for *_, b in allocator._pools[block.pool]
        )
    return block


def a_busy_block_goes_to_any_stream(give, allocator, block, pool, busy_until):
    give(allocator, block, None, busy_until)


def replace(monkeypatch, owner, name, bug):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: bug(real, *args))


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (Engine, "begin", a_wait_takes_no_time),
        (Engine, "begin", a_launch_takes_no_time),
        (DefaultStreamRule, "enqueue", no_default_stream_rule),
    ],
)
@pytest.mark.interpreted
async def test_the_predicted_times_catch(owner, name, bug, monkeypatch):
    replace(monkeypatch, owner, name, bug)
    with pytest.raises(AssertionError):
        await test_timing.test_random_programs_keep_the_predicted_times("cuda")


@pytest.mark.parametrize(
    ("name", "bug"), [("_cut", split_blocks_overlap), ("give", a_busy_block_goes_to_any_stream)]
)
async def test_the_allocators_model_catches(name, bug, monkeypatch):
    replace(monkeypatch, Allocator, name, bug)
    with pytest.raises(AssertionError):
        for seed in range(5):
            await test_memory.test_the_allocator_against_a_list_of_who_may_touch_what(seed)
