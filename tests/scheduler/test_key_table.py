"""The key table against brute force, on random nests of claims."""

import contextvars
import random
from collections import Counter

import pytest

from asyncgert.ordering.holding import hold
from asyncgert.scheduler.keys import Claim, KeyTable

LIMITS = {"a": 1, "b": 1, "c": 2, "d": 3}


def can_all_finish(holding, waiting, parent):
    """Whether some order of grants lets every claim release. A claim releases only after its children."""
    holding, waiting = set(holding), set(waiting)
    while holding or waiting:
        used = Counter(name for claim in holding for name in claim.names)
        parents = {parent[claim] for claim in holding | waiting}
        done = {claim for claim in holding if claim not in parents}
        done |= {claim for claim in waiting if all(used[name] < LIMITS[name] for name in claim.names)}
        if not done:
            return False
        holding -= done
        waiting -= done
    return True


@pytest.mark.parametrize("first_seed", range(0, 1200, 400))
async def test_deadlock_is_raised_exactly_when_nothing_can_release(first_seed):
    refused = 0
    for seed in range(first_seed, first_seed + 400):
        rng, table = random.Random(seed), KeyTable(LIMITS)
        parent, contexts = {}, {None: contextvars.copy_context()}

        def live(state, parent=parent):
            return [claim for claim in parent if getattr(claim, state)]

        def childless(parent=parent, live=live):
            parents = {parent[claim] for claim in live("active") + live("waiting")}
            return [claim for claim in live("active") if claim not in parents]

        for _ in range(30):
            choice = rng.random()
            if choice < 0.7:
                claim = Claim(tuple(rng.sample(list(LIMITS), rng.choice([1, 1, 2, 3]))), "claim")
                under = rng.choice([None, *live("active")])
                possible = can_all_finish(live("active"), [*live("waiting"), claim], {**parent, claim: under})
                parent[claim], contexts[claim] = under, contexts[under].copy()
                contexts[claim].run(table.request, claim)
                contexts[claim].run(hold, claim)
                assert (claim.error is None) == possible
                refused += not possible
            elif candidates := childless() if choice < 0.92 else live("waiting"):
                table.release(rng.choice(candidates))
            used = Counter(name for claim in live("active") for name in claim.names)
            assert all(used[name] <= limit for name, limit in LIMITS.items())

        while candidates := childless():
            table.release(rng.choice(candidates))
        assert not live("waiting"), f"seed {seed} hangs"
        assert not table.keys
    assert refused > 100


async def test_grants_follow_arrival_order_with_reservations():
    for seed in range(300):
        rng, table = random.Random(seed), KeyTable(LIMITS)
        holding, waiting = [], []
        for _ in range(60):
            if rng.random() < 0.55 or not holding + waiting:
                waiting.append(Claim(tuple(rng.sample(list(LIMITS), rng.randint(1, 3))), "claim"))
                table.request(waiting[-1])
            else:
                leaving = rng.choice(holding + waiting)
                (holding if leaving in holding else waiting).remove(leaving)
                table.release(leaving)

            taken = Counter(name for claim in holding for name in claim.names)
            for claim in list(waiting):
                if all(taken[name] < LIMITS[name] for name in claim.names):
                    waiting.remove(claim)
                    holding.append(claim)
                taken.update(claim.names)
            assert all(claim.active for claim in holding)
            assert all(claim.waiting for claim in waiting)


async def test_claims_that_give_up_leave_no_trace_behind_a_long_holder():
    table = KeyTable({})
    table.request(Claim(("k",), "holder"))
    for _ in range(1000):
        claim = Claim(("k",), "impatient")
        table.request(claim)
        table.release(claim)
    assert not table.keys["k"].line


async def test_a_waiter_that_nobody_waits_for_costs_no_search(monkeypatch):
    def under(name):
        context, claim = contextvars.copy_context(), Claim((name,), "holder")
        table.request(claim)
        context.run(hold, claim)
        return context

    table = KeyTable({})
    monkeypatch.setattr("asyncgert.scheduler.keys.find_stuck", lambda *_: pytest.fail("it searched"))
    under("busy")
    context, claims = under("own"), [Claim(("busy",), "nested") for _ in range(10)]
    for claim in claims:
        context.run(table.request, claim)
    assert all(claim.waiting for claim in claims)
