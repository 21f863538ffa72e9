"""The key table against brute force, on random nests of claims."""

import contextvars
import random
import weakref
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


def random_traffic(seed, steps=60):
    """After each request or release, yields the claims that it granted, and all claims by arrival."""
    rng, table, claims = random.Random(seed), KeyTable(LIMITS), []
    for _ in range(steps):
        waited = [claim for claim in claims if claim.waiting]
        if rng.random() < 0.55 or not claims:
            claims.append(Claim(tuple(rng.sample(list(LIMITS), rng.randint(1, 3))), "claim"))
            table.request(claims[-1])
            waited.append(claims[-1])
        else:
            table.release(claims.pop(rng.randrange(len(claims))))
        yield [claim for claim in waited if claim.active], claims


def free_slots(claims):
    used = Counter(name for claim in claims if claim.active for name in claim.names)
    return {name: limit - used[name] for name, limit in LIMITS.items()}


async def test_a_key_sets_aside_at_most_one_slot_and_only_for_an_earlier_waiter():
    for seed in range(300):
        for _, claims in random_traffic(seed):
            free, wanted_earlier = free_slots(claims), set()
            for claim in (claim for claim in claims if claim.waiting):
                assert any(free[name] <= (name in wanted_earlier) for name in claim.names)
                wanted_earlier.update(claim.names)


async def test_nobody_takes_the_last_slot_that_the_earliest_waiter_needs():
    passed = 0
    for seed in range(300):
        earliest = None
        for granted, claims in random_traffic(seed):
            for later in granted if earliest and earliest.waiting else ():
                assert all(free_slots(claims)[name] for name in later.names if name in earliest.names)
                passed += 1
            earliest = next((claim for claim in claims if claim.waiting), None)
    assert passed > 100


async def test_claims_for_the_same_keys_are_granted_in_order():
    for seed in range(300):
        for granted, claims in random_traffic(seed):
            for claim in granted:
                earlier = claims[: claims.index(claim)]
                assert not any(other.waiting and set(other.names) <= set(claim.names) for other in earlier)


def requested(table, *names):
    table.request(claim := Claim(names, "claim"))
    return claim


@pytest.mark.parametrize("tenants", [1, 3, 50])
async def test_tenants_that_wait_for_their_own_keys_leave_a_shared_key_to_others(tenants):
    table = KeyTable({"llm": tenants + 6})
    for _ in range(20):
        for tenant in range(tenants):
            requested(table, f"noisy {tenant}", "llm")
    quiet = [requested(table, f"quiet {tenant}", "llm") for tenant in range(6)]
    assert [claim.active for claim in quiet] == [True] * 5 + [False]


async def test_a_claim_far_back_in_one_line_reserves_nothing_elsewhere():
    table = KeyTable({})
    for names in ["a"], ["a"], ["a", "b"]:
        requested(table, *names)
    assert requested(table, "b").active


async def test_two_busy_keys_do_not_send_their_waiters_back_and_forth(monkeypatch):
    moves = []
    move = KeyTable._move
    monkeypatch.setattr(KeyTable, "_move", lambda *args: (moves.append(1), move(*args)))
    table, busy, idle = KeyTable({"a": 3, "b": 3}), "a", "b"
    holders = [requested(table, busy) for _ in range(3)]
    claims = [requested(table, "a", "b", f"own {number}") for number in range(300)]
    while claims:  # each key is full whenever the other comes free
        blockers = [Claim((idle,), "urgent", priority=1) for _ in range(3)]
        for blocker in blockers:
            table.request(blocker)
        for holder in holders:
            table.release(holder)
        table.release(claims.pop())
        holders, busy, idle = blockers, idle, busy
    assert 300 < len(moves) < 1500


async def test_claims_that_give_up_leave_no_trace_behind_a_long_holder():
    table = KeyTable({})
    requested(table, "k"), requested(table, "k")
    owners = weakref.WeakSet()
    for _ in range(1000):
        owners.add(owner := Owner())
        table.request(claim := Claim(("k",), owner))
        table.release(claim)
    assert len(owners) <= 3


class Owner:
    pass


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
