"""The counted lock, with named keys, against brute force, on random nests of requests."""

import contextvars
import random
import weakref
from collections import Counter

import pytest

from asyncgert.scheduler.keys import KeyTable
from asyncgert.scheduler.limits import Limits
from asyncgert.scheduler.request import NamedRequest
from asyncgert.waiting.holding import enter
from asyncgert.waiting.key import Request
from asyncgert.waiting.line import Line

LIMITS = {"a": 1, "b": 1, "c": 2, "d": 3}


def can_all_finish(holding, waiting, parent):
    """Whether some order of grants lets every request release. A request releases only after its children."""
    holding, waiting = set(holding), set(waiting)
    while holding or waiting:
        used = Counter(name for request in holding for name in request.names)
        parents = {parent[request] for request in holding | waiting}
        done = {request for request in holding if request not in parents}
        done |= {request for request in waiting if all(used[name] < LIMITS[name] for name in request.names)}
        if not done:
            return False
        holding -= done
        waiting -= done
    return True


@pytest.mark.parametrize("first_seed", range(0, 1200, 400))
async def test_deadlock_is_raised_exactly_when_nothing_can_release(first_seed):
    refused = 0
    for seed in range(first_seed, first_seed + 400):
        rng, table = random.Random(seed), KeyTable(Limits(LIMITS))
        parent, contexts = {}, {None: contextvars.copy_context()}

        def live(state, parent=parent):
            return [request for request in parent if getattr(request, state)]

        def childless(parent=parent, live=live):
            parents = {parent[request] for request in live("active") + live("waiting")}
            return [request for request in live("active") if request not in parents]

        for _ in range(30):
            choice = rng.random()
            if choice < 0.7:
                request = NamedRequest(tuple(rng.sample(list(LIMITS), rng.choice([1, 1, 2, 3]))), "request")
                under = rng.choice([None, *live("active")])
                possible = can_all_finish(
                    live("active"), [*live("waiting"), request], {**parent, request: under}
                )
                parent[request], contexts[request] = under, contexts[under].copy()
                contexts[request].run(table.ask, request)
                contexts[request].run(enter, request)
                assert (request.error is None) == possible
                refused += not possible
            elif candidates := childless() if choice < 0.92 else live("waiting"):
                table.release(rng.choice(candidates))
            used = Counter(name for request in live("active") for name in request.names)
            assert all(used[name] <= limit for name, limit in LIMITS.items())

        while candidates := childless():
            table.release(rng.choice(candidates))
        assert not live("waiting"), f"seed {seed} hangs"
        assert not table.keys
    assert refused > 100


def random_traffic(seed, steps=60):
    """After each request or release, yields the requests that it granted, and all requests by arrival."""
    rng, table, requests = random.Random(seed), KeyTable(Limits(LIMITS)), []
    for _ in range(steps):
        waited = [request for request in requests if request.waiting]
        if rng.random() < 0.55 or not requests:
            requests.append(NamedRequest(tuple(rng.sample(list(LIMITS), rng.randint(1, 3))), "request"))
            table.ask(requests[-1])
            waited.append(requests[-1])
        else:
            table.release(requests.pop(rng.randrange(len(requests))))
        yield [request for request in waited if request.active], requests


def free_slots(requests):
    used = Counter(name for request in requests if request.active for name in request.names)
    return {name: limit - used[name] for name, limit in LIMITS.items()}


async def test_a_key_sets_aside_at_most_one_slot_and_only_for_an_earlier_waiter():
    for seed in range(300):
        for _, requests in random_traffic(seed):
            free, wanted_earlier = free_slots(requests), set()
            for request in (request for request in requests if request.waiting):
                assert any(free[name] <= (name in wanted_earlier) for name in request.names)
                wanted_earlier.update(request.names)


async def test_nobody_takes_the_last_slot_that_the_earliest_waiter_needs():
    passed = 0
    for seed in range(300):
        earliest = None
        for granted, requests in random_traffic(seed):
            for later in granted if earliest and earliest.waiting else ():
                assert all(free_slots(requests)[name] for name in later.names if name in earliest.names)
                passed += 1
            earliest = next((request for request in requests if request.waiting), None)
    assert passed > 100


async def test_requests_for_the_same_keys_are_granted_in_order():
    for seed in range(300):
        for granted, requests in random_traffic(seed):
            for request in granted:
                earlier = requests[: requests.index(request)]
                assert not any(other.waiting and set(other.names) <= set(request.names) for other in earlier)


def requested(table, *names):
    table.ask(request := NamedRequest(names, "request"))
    return request


@pytest.mark.parametrize("tenants", [1, 3, 50])
async def test_tenants_that_wait_for_their_own_keys_leave_a_shared_key_to_others(tenants):
    table = KeyTable(Limits({"llm": tenants + 6}))
    for _ in range(20):
        for tenant in range(tenants):
            requested(table, f"noisy {tenant}", "llm")
    quiet = [requested(table, f"quiet {tenant}", "llm") for tenant in range(6)]
    assert [request.active for request in quiet] == [True] * 5 + [False]


async def test_a_request_far_back_in_one_line_reserves_nothing_elsewhere():
    table = KeyTable(Limits({}))
    for names in ["a"], ["a"], ["a", "b"]:
        requested(table, *names)
    assert requested(table, "b").active


@pytest.mark.interpreted
async def test_two_busy_keys_do_not_send_their_waiters_back_and_forth(monkeypatch):
    moves = []
    move = KeyTable._move
    monkeypatch.setattr(KeyTable, "_move", lambda *args: (moves.append(1), move(*args)))
    table, busy, idle = KeyTable(Limits({"a": 3, "b": 3})), "a", "b"
    holders = [requested(table, busy) for _ in range(3)]
    requests = [requested(table, "a", "b", f"own {number}") for number in range(300)]
    while requests:  # each key is full whenever the other comes free
        blockers = [NamedRequest((idle,), "urgent", priority=1) for _ in range(3)]
        for blocker in blockers:
            table.ask(blocker)
        for holder in holders:
            table.release(holder)
        table.release(requests.pop())
        holders, busy, idle = blockers, idle, busy
    assert 300 < len(moves) < 1500


async def test_requests_that_give_up_leave_no_trace_behind_a_long_holder():
    table = KeyTable(Limits({}))
    requested(table, "k"), requested(table, "k")
    owners = weakref.WeakSet()
    for _ in range(1000):
        owners.add(owner := Owner())
        table.ask(request := NamedRequest(("k",), owner))
        table.release(request)
    assert len(owners) <= 3


class Owner:
    pass


async def test_a_waiter_that_nobody_waits_for_costs_no_search(monkeypatch):
    def under(name):
        context, request = contextvars.copy_context(), NamedRequest((name,), "holder")
        table.ask(request)
        context.run(enter, request)
        return context

    table = KeyTable(Limits({}))
    monkeypatch.setattr("asyncgert.waiting.lock.find_stuck", lambda *_: pytest.fail("it searched"))
    under("busy")
    context, requests = under("own"), [NamedRequest(("busy",), "nested") for _ in range(10)]
    for request in requests:
        context.run(table.ask, request)
    assert all(request.waiting for request in requests)


async def test_one_release_lets_a_thousand_holders_jump_a_reservation():
    def ask(names, context):
        context, request = context.copy(), NamedRequest(tuple(names), "request")
        context.run(table.ask, request)
        context.run(enter, request)
        return request, context

    table, outside, tenants = KeyTable(Limits({})), contextvars.copy_context(), range(1000)
    everything, _ = ask([f"row {n}" for n in tenants], outside)
    _, nested = ask(["outer"], outside)
    jumpers = []
    for n in tenants:
        _, holder = ask([f"tenant {n}"], outside)
        ask([f"tenant {n}", f"row {n}"], nested)  # it reserves the row, and waits for the holder
        jumpers.append(ask([f"row {n}"], holder)[0])
    assert all(jumper.waiting for jumper in jumpers)
    table.release(everything)
    assert all(jumper.active for jumper in jumpers)


@pytest.mark.parametrize("seed", range(20))
def test_a_lines_first_is_the_least_of_those_in_it(seed):
    rng, line, present = random.Random(seed), Line(), []
    waiters = [Request(None) for _ in range(30)]
    for arrival in range(600):
        if (waiter := rng.choice(waiters)) in present:
            present.remove(waiter)
            line.remove(waiter)
        else:
            if not waiter.order[2] or rng.random() < 0.7:  # or else it comes back to its place
                waiter.order = 1, rng.choice([0, 0, 0, -1]), arrival + 1
            present.append(waiter)
            line.add(waiter)
        assert line.first is min(present, key=lambda each: each.order, default=None)
