"""What the running code holds, against a plain list."""

import asyncio
import random

import pytest

from asyncgert.waiting import holding


def active_hold():
    hold = holding.Hold(asyncio.get_running_loop())
    hold.active = True
    return hold


async def test_the_holds_are_those_still_active_in_the_order_taken():
    rng, held = random.Random(0), []
    for _ in range(2000):
        if held and rng.random() < 0.48:
            held.pop(rng.randrange(len(held))).active = False
        else:
            held.append(active_hold())
            holding.enter(held[-1])
        if rng.random() < 0.1:
            assert holding.blocked_holds() == tuple(held)
            assert holding.holds_anything() == bool(held)


@pytest.mark.interpreted
async def test_taking_keys_hand_over_hand_keeps_no_trail():
    last = active_hold()
    for _ in range(1000):
        holding.enter(hold := active_hold())
        last.active, last = False, hold
    entry, length = holding._shared.get(), 0
    while entry is not None:
        entry, length = entry.outer, length + 1
    assert length < 10
