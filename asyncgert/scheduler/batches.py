"""Batches: calls of one kernel that merge into one.

A batch asks for its keys when it is full, or when its first member has waited long enough. It goes on filling
until it has them, so the busier its key, the larger it grows:

    filling --> asking, and still filling --> granted --> its run, which starts with the keys in hand
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable, Mapping, Set
from contextvars import Context
from typing import Any

from asyncgert.errors import ArgumentError, KernelError
from asyncgert.graph import MISSING, Kernel
from asyncgert.graph.kernel import identity_of
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.failure import copy_of
from asyncgert.scheduler.recovery import release_late_result
from asyncgert.scheduler.request import NamedRequest, check_cost
from asyncgert.scheduler.sharing import Member, Shared
from asyncgert.text import counted


def join_batch(member: Member) -> None:
    for key, units in zip(member.node.costs, member.costs, strict=True):
        check_cost(member.node, key, units)
    member.announce("batch")
    name = _name_of(member)
    (member.run.resources.sharing.joinable.get(name) or SharedBatch(name, member)).add(member)


def _name_of(member: Member) -> Hashable:
    """Equal for the calls that may merge."""
    node, policy = member.node, member.node.policy
    assert isinstance(node.action, Kernel)
    options = node.runs_on, policy and policy.timeout, policy and policy.retry, node.costs, *member.costs
    shape = len(member.args), frozenset(member.kwargs)
    return node.batch, identity_of(node.action.fn), frozenset(member.keys), options, shape, member.holders


class SharedBatch(Shared):
    part = "batch"

    def __init__(self, name: Hashable, first: Member) -> None:
        super().__init__(name, first)
        assert first.node.batch is not None
        self._size, self._wait = first.node.batch.size, first.node.batch.wait
        # It has no run yet, so only the session's own subscribers hear of its wait for keys.
        subscribers = self.resources.subscribers if self.resources.subscribers.members else None
        self._request = NamedRequest(first.keys, self.node, None, subscribers, first.run.priority, self.loop)
        if first.costs:
            self._request.set_costs(zip(self.node.costs, first.costs, strict=True))
        self._has_asked = False
        self._timer: asyncio.Handle | None = None  # until it asks, and then until it begins

    def add(self, member: Member) -> None:
        super().add(member)
        if member.is_done:
            return
        if self._has_asked:
            self._refuse_surplus([member])
            if not member.is_done and member.run.priority > -self._request.order[1]:
                self._rank(member.run.priority)
        elif len(self.members) == self._size or not self._wait:
            self._ask()
        elif self._timer is None:
            self._timer = self.loop.call_later(self._wait, self._ask, context=Context())
        if len(self.members) == self._size:
            self.close()

    def may_leave(self, member: Member) -> bool:
        return self.run is None

    def cancel(self, member: Member) -> None:
        super().cancel(member)
        if self.run is None:
            self._refuse_surplus([])
            asked_with = -self._request.order[1]
            if self.members and all(each.run.priority < asked_with for each in reversed(self.members)):
                self._rank(max(each.run.priority for each in self.members))

    # Before it begins

    def _ask(self) -> None:
        self._has_asked = True
        self._set_timer(None)
        self._request.weight = len(self.members)
        self._request.order = 1, -max(member.run.priority for member in self.members), 0
        self._ask_again()
        self._refuse_surplus(list(self.members))

    def _ask_again(self) -> None:
        request = self._request
        try:
            self.context.run(self.resources.keys.ask, request, may_overload=False)
        except ArgumentError as error:
            request.error = error.with_traceback(None)
        if request.waiting:
            request.on_decided = self._decided
        else:
            self._decided()

    def _rank(self, priority: float) -> None:
        """Move it in its lines. A request that asks again keeps its place among those of one priority."""
        request = self._request
        if request.waiting and priority != -request.order[1]:
            self.resources.keys.release(request)
            request.order = request.order[0], -priority, request.order[2]
            self._ask_again()

    def _refuse_surplus(self, new: list[Member]) -> None:
        """Count its members at its key, and turn away the latest of `new` while they are too many."""
        keys, request = self.resources.keys, self._request
        new = [member for member in new if member.essential is None]
        keys.reweigh(request, len(self.members))
        while new and keys.is_over_the_limit(request):
            member = new.pop()
            member.finish(error=keys.overloaded(request, member.node))
            member.resume()
            keys.reweigh(request, len(self.members))
        if not self.members:
            self._set_timer(None)
            keys.release(request)
            self.end(MISSING, None)

    def _decided(self) -> bool:
        # Not at once: the lock is at work, and calls of this very turn of the loop may still join.
        self._set_timer(self.loop.call_soon(self._start, context=Context()))
        return True

    def _set_timer(self, timer: asyncio.Handle | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = timer

    def _start(self) -> None:
        request, members = self._request, list(self.members)
        self._timer = None
        self.close()
        if (error := request.error) is not None:
            request.error = None
            return self.end(MISSING, error)
        args = list(zip(*[member.args for member in members], strict=True))
        kwargs = {name: [member.kwargs[name] for member in members] for name in members[0].kwargs}
        run, activation = self.begin(args, kwargs)
        run.release_late = self._release_late
        if request.names:
            [step] = self.plan.steps
            item, request.execution = (step, activation, 0), run.new_execution(step, 0, ())
            attempt = run.parking.attempts[item] = Attempt(item, step, request.execution)
            attempt.request = request
        return None

    # Afterwards

    def hand_out(self, value: Any, error: BaseException | None) -> None:
        count, entries, has_run = len(self.members), _entries(value), self.run is not None
        is_wrong = entries is None or len(entries) != count
        errors, seen = self.errors_for_all(error), set()
        for index, member in enumerate(list(self.members)):
            entry, own_error = MISSING if entries is None or is_wrong else entries[index], errors[index]
            if isinstance(entry, BaseException):
                if error is None:
                    own_error = copy_of(entry) if id(entry) in seen else entry
                    seen.add(id(entry))
                entry = MISSING
            elif is_wrong and value is not MISSING and error is None:
                got = f"a {type(value).__name__}" if entries is None else counted(len(entries), "result")
                own_error = KernelError(
                    f"the kernel of {member.node} returned {got} for a batch of {count}; "
                    "it must return a list with one result, or one exception, for each member"
                )
            member.finish(entry, own_error, is_kernels=has_run)

    async def _release_late(self, value: Any) -> None:
        if (entries := _entries(value)) is None or len(entries) != len(self.members):
            return
        for member, entry in zip(list(self.members), entries, strict=True):
            if not isinstance(entry, BaseException):
                step, activation, _ = member.attempt.item
                step.store(activation.values, entry)
                await release_late_result(member.run, step.node, activation)


def _entries(value: Any) -> list[Any] | None:
    """None unless it is a sequence, such as a list or an array. A data frame's length is not its items'."""
    if isinstance(value, str | bytes | Mapping | Set):
        return None
    try:
        length = len(value)
        return entries if len(entries := list(value)) == length else None
    except Exception:  # the members must hear of it, and nobody else would
        return None
