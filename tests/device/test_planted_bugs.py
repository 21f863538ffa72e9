"""The comparisons with independent models can fail."""

import pytest

from asyncgert.device.allocator import Allocator
from asyncgert.device.engine import Engine
from tests.device import test_memory, test_timing
from tests.helpers import plant


@pytest.mark.parametrize(
    "bug",
    [
        (Engine.begin, "if earlier.end > start:", "if False:"),
        (Engine.begin, "start + op.duration", "start"),
        (Engine.submit, "if lane.is_blocking:", "if False:"),
    ],
    ids=["a wait takes no time", "a launch takes no time", "no default-stream rule"],
)
async def test_the_predicted_times_catch(bug, monkeypatch):
    plant(monkeypatch, *bug)
    with pytest.raises(AssertionError):
        await test_timing.test_random_programs_keep_the_predicted_times("cuda")


@pytest.mark.parametrize(
    "bug",
    [
        (Allocator._cut, "block.address + size,", "block.address,"),
        (Allocator.give, "True, pool, busy_until", "True, _SHARED, busy_until"),
    ],
    ids=["split blocks overlap", "a busy block goes to any stream"],
)
async def test_the_allocators_model_catches(bug, monkeypatch):
    plant(monkeypatch, *bug)
    with pytest.raises(AssertionError):
        for seed in range(5):
            await test_memory.test_the_allocator_against_a_list_of_who_may_touch_what(seed)
