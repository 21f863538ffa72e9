"""A fair lock over several counted keys at once. A session's keys and a device's leases both use it.

A request names its keys, and gets a slot of each or of none. That rules out the usual deadlock of two tasks
that take the same locks in opposite orders.

A request that must wait stands in line at one key that has no slot for it. When it is first there and a slot
comes free, it is granted, or else moves to the line of another key that it lacks.

That alone would starve a request for two keys that are never free at the same moment. So each key reserves
its last free slot for the earliest of its waiters that is first in some line:

    tenant (2 slots, both held)   line: a(tenant, llm), b(tenant, llm), c(tenant, llm)
    llm    (8 slots, 2 held)      one slot is reserved for a; anyone may take the other five

A reservation can itself close a cycle: a holder of `tenant` asks for the slot that is reserved for `a`, while
`a` waits for that holder. That is no deadlock, since the slot is free, so the holder jumps the line.

In the code, `request` takes the slots at once if each key has one. Otherwise `_start_waiting` puts it in a
line. Later, `release` marks the holder's keys as changed, `_settle` hands the first in each of their lines to
`_serve`, and that calls `_grant` or `_move`. A grant ends in `on_decided`, which wakes whoever asked.

Invariants, between calls:

- No key has more holders than its limit, or reserves more than one slot.
- Every waiter lacks a slot of some key. A reservation counts only against requests that come later.
- The earliest waiter of all is first in its line, so each of its keys reserves for it, and nobody starves.
"""

from __future__ import annotations

import itertools
from collections import deque
from operator import attrgetter
from typing import Any

from asyncgert.waiting.holding import Hold
from asyncgert.waiting.key import NO_LINE, Convoy, Key, Request
from asyncgert.waiting.line import Line
from asyncgert.waiting.waitfor import delayers, find_stuck


class Lock:
    """A subclass says which keys there are, and which request is refused when there is a deadlock."""

    def __init__(self) -> None:
        self._arrivals = itertools.count(1)
        self._holders_waiting = 0  # waiting requests that keep some hold from ending
        self._convoys: dict[frozenset[Key], Convoy] = {}
        self._changed: deque[Key] = deque()  # keys for `_settle` to look at, the last one first
        self._suspects: dict[Request, None] = {}  # waiters that may have come into a cycle, for `_examine`
        self._stalled: dict[Key, dict[Request, None]] = {}  # suspects to look at again when that key changes

    def request(self, request: Any) -> None:
        """Grant it, refuse it or leave it waiting. One that asks again keeps its place."""
        for key in request.keys:
            if not key.has_room():
                _, rank, arrival = request.order
                request.order = (0 if request.is_nested() else 1, rank, arrival or next(self._arrivals))
                if lacking := request.lacking():
                    return self._start_waiting(request, lacking)
                break
        return self._take_slots(request)

    def charge(self, request: Request, holds: tuple[Hold, ...]) -> None:
        """Note that `holds` cannot end while `request` waits."""
        self._holders_waiting += bool(holds) and not request.blocks
        request.blocks += holds
        for hold in holds:
            hold.waits[request] = None

    def release(self, request: Any) -> None:
        """Give up the keys, or the place in line."""
        request.on_decided = None
        self._drop(request)
        self._settle(request)

    def grant_out_of_turn(self, request: Any) -> None:
        """Give a waiter free slots that are reserved for others."""
        self._jump(request, None)
        self._settle(None)

    def reconsider(self, request: Any) -> None:
        """Look for a cycle through this waiter, which some other kind of wait may have closed."""
        self._suspects[request] = None
        self._settle(None)

    def refuse(self, request: Any, error: Exception) -> None:
        request.error = error
        self._drop(request)
        _notify(request)
        self._settle(request)

    def _on_settled(self, key: Key) -> None:
        """`key` has changed, and has served all that it can for now."""

    def _on_moved(self, request: Any) -> None:
        """A member of a convoy has changed lines, or has begun or ceased to stand for the convoy."""

    # Holding and waiting

    def _take_slots(self, request: Any) -> None:
        request.active = True
        for key in request.keys:
            key.holders[request] = None

    def _start_waiting(self, request: Any, lacking: list[Key]) -> None:
        request.waiting, request.lock = True, self
        request.on_wait_start(lacking)
        for key in request.keys:
            key.waiters[request] = None
            if key.line is NO_LINE:
                key.line, key.reservers = Line(), Line()
        if holds := request.holds_of_asker():
            self.charge(request, holds)
        self._stand(request, _where_to_stand(request, lacking))
        self._suspects[request] = None
        self._settle(None)

    def _stop_waiting(self, request: Any, released_by: Request | None) -> None:
        request.waiting = False
        self._leave_line_and_convoy(request)
        for key in request.keys:
            del key.waiters[request]
            key.on_room.pop(request, None)
        for hold in request.blocks:
            del hold.waits[request]
        self._holders_waiting -= bool(request.blocks)
        request.blocks = ()
        request.on_wait_end(released_by)

    def _grant(self, request: Any, released_by: Request | None) -> None:
        self._take_slots(request)
        self._stop_waiting(request, released_by)
        if not _notify(request):
            self._take_back(request)

    def _take_back(self, request: Any) -> None:
        """It was granted, but cannot start yet and will ask again."""
        self._drop(request)

    def _jump(self, request: Any, released_by: Request | None) -> None:
        self._grant(request, released_by)
        self._changed += request.keys

    def _drop(self, request: Any) -> None:
        if request.waiting:
            self._stop_waiting(request, None)
        elif request.active:
            request.active = False
            for key in request.keys:
                del key.holders[request]
        for key in request.keys:  # quicker than `+=`, for the usual one key
            self._changed.append(key)
        request.keys = []

    def _settle(self, released_by: Request | None) -> None:
        """Restore the invariants: serve the line of each key that has changed, until none has.

        Serving one waiter may pass a reservation on, which changes other keys. Cycles are looked for last,
        when nobody can be served in the ordinary way.
        """
        changed = self._changed
        while changed or self._suspects:
            if not changed:
                self._examine(self._suspects.popitem()[0], released_by)
                continue
            key = changed[-1]
            if (first := key.line.first) is not None and key.has_slot_for(first):
                self._serve(first, released_by)
            elif key.on_room and key.has_room():
                key.on_room.pop(next(iter(key.on_room)))()
            else:
                changed.pop()
                if self._stalled:
                    self._suspects |= self._stalled.pop(key, {})
                self._on_settled(key)
                if key.waiters and (favoured := key.favoured()) is not None:
                    self._suspects[favoured] = None

    def _serve(self, request: Any, released_by: Request | None) -> None:
        """The key at which `request` is first in line has a slot for it."""
        if len(request.keys) > 1:
            if lacking := request.lacking():
                return self._move(request, _where_to_stand(request, lacking))
            if unserved := [key for key in request.keys if key.line.has_one_before(request)]:
                return self._changed.extend(unserved)  # earlier waiters have the first pick
        return self._grant(request, released_by)

    # Lines

    def _stand(self, request: Any, key: Key) -> None:
        was_first, request.stands_at = key.line.first, key
        key.line.add(request)
        self._pass_reservations(was_first, key.line.first)

    def _leave_line(self, request: Request) -> Key | None:
        key, request.stands_at = request.stands_at, None
        if key is not None:
            was_first = key.line.first
            key.line.remove(request)
            self._pass_reservations(was_first, key.line.first)
        return key

    def _pass_reservations(self, was_first: Request | None, is_first: Request | None) -> None:
        """A line has a new first, so all of that one's keys now reserve for it, and no longer for the old.

        A request for one key needs no reservation: it is granted as soon as that key has a slot for it.
        """
        if was_first is is_first:
            return
        if was_first is not None and len(was_first.keys) > 1:
            for key in was_first.keys:
                key.reservers.remove(was_first)
            self._changed.extendleft(was_first.keys)
        if is_first is not None and len(is_first.keys) > 1:
            for key in is_first.keys:
                key.reservers.add(is_first)
            self._changed.extendleft(is_first.keys)

    def _move(self, request: Any, key: Key) -> None:
        """Take `request` to the line of `key`, in the convoy of those that the same keys have held up."""
        assert request.stands_at is not None
        held_up_by = request.convoy.keys if request.convoy else frozenset([request.stands_at])
        if key in held_up_by:
            self._leave_line(request)
            self._stand(request, key)
            self._on_moved(request)
            return
        self._leave_line_and_convoy(request)
        held_up_by |= {key}
        request.convoy = convoy = self._convoys.setdefault(held_up_by, Convoy(held_up_by))
        if not convoy.has_one_before(request):
            if convoy.first is not None:
                self._leave_line(convoy.first)
                self._on_moved(convoy.first)
            self._stand(request, key)
        convoy.add(request)
        self._on_moved(request)

    def _leave_line_and_convoy(self, request: Any) -> None:
        key, convoy, request.convoy = self._leave_line(request), request.convoy, None
        if convoy is not None:
            convoy.remove(request)
            if convoy.first is None:
                del self._convoys[convoy.keys]
            elif key is not None:
                self._stand(convoy.first, key)
                self._on_moved(convoy.first)

    # Cycles

    def _may_be_in_cycle(self, request: Any) -> bool:
        """False if nobody waits for it. That spares a search, which may be as long as another line."""
        if not request.waiting or not self._holders_waiting:
            return False
        for key in request.keys:
            if key.favoured() is request and len(key.waiters) > 1:
                return True
        for hold in request.blocks:
            if not isinstance(hold, Request) or [key for key in hold.keys if key.waiters]:
                return True
        return False

    def _examine(self, suspect: Any, released_by: Request | None) -> None:
        """If it waits behind a cycle that only the order of a line makes, let someone in that cycle jump."""
        if not self._may_be_in_cycle(suspect):
            return
        stuck = find_stuck(suspect, delayers)
        waiters = [party for party in stuck if isinstance(party, Request) and party.waiting]
        if able := [waiter for waiter in waiters if waiter.can_jump()]:
            jumper = min(able, key=attrgetter("order"))
            if jumper.lock is self:  # `_settle` is under way, and would nest once for each jumper
                self._jump(jumper, released_by)
            else:
                jumper.lock.grant_out_of_turn(jumper)
            self._suspects[suspect] = None
            return
        for waiter in waiters:  # none can jump yet, but one may when a key that blocks it changes
            for key in waiter.keys:
                if waiter.lock is self and key.blockers_of(waiter):
                    self._stalled.setdefault(key, {})[suspect] = None


def _where_to_stand(request: Any, lacking: list[Key]) -> Key:
    """Behind someone, if it can. As the first of a line it would reserve slots that it cannot use soon."""
    for key in lacking:
        if key.line.has_one_before(request):
            return key
    return lacking[0]


def _notify(request: Any) -> bool:
    on_decided, request.on_decided = request.on_decided, None
    return on_decided is None or on_decided()
