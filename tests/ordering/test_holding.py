"""What the running code holds, against a plain list."""

import asyncio
import random

from asyncgert.ordering import holding


def active_holder():
    holder = holding.Holder(asyncio.get_running_loop())
    holder.active = True
    return holder


async def test_the_holders_are_those_still_active_in_the_order_taken():
    rng, held = random.Random(0), []
    for _ in range(2000):
        if held and rng.random() < 0.48:
            held.pop(rng.randrange(len(held))).active = False
        else:
            held.append(active_holder())
            holding.hold(held[-1])
        if rng.random() < 0.1:
            assert holding.blocked_holders() == tuple(held)
            assert holding.holds_anything() == bool(held)


async def test_taking_keys_hand_over_hand_keeps_no_trail():
    last = active_holder()
    for _ in range(1000):
        holding.hold(holder := active_holder())
        last.active, last = False, holder
    entry, length = holding._shared.get(), 0
    while entry is not None:
        entry, length = entry.outer, length + 1
    assert length < 10
