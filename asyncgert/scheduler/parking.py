"""The steps of a run that wait, without a worker, for keys, a thread or their next attempt."""

from __future__ import annotations

import heapq
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from asyncgert.scheduler.keys import Claim
from asyncgert.scheduler.threads import Job

if TYPE_CHECKING:
    from asyncgert.scheduler.attempt import Attempt
    from asyncgert.scheduler.run import Item


class Parking:
    """A parked step comes back to the ready list, and the worker that takes it goes on with its attempt."""

    __slots__ = ("_awaiting_thread", "_hops", "_turned_away", "attempts")

    def __init__(self) -> None:
        self.attempts: dict[Item, Attempt] = {}
        self._hops = 0
        # Few runs need these two, and the cycle collector would walk them for every run that waits.
        self._turned_away: dict[str, deque[Item]] | None = None
        self._awaiting_thread: list[tuple[int, int, Item]] | None = None

    def call_off(self) -> list[Item]:
        """End every wait but those of guarders. Returns the steps that are ready again."""
        items = []
        for item, attempt in list(self.attempts.items()):
            if (claim := attempt.claim) and claim.waiting and not claim.is_cleanup:
                claim.table.release(claim)
                items.append(item)
            elif attempt.timer and not attempt.call.node.is_guarder:
                attempt.timer.cancel()
                items.append(item)
        items += [item for _, _, item in self._awaiting_thread or ()]
        self._awaiting_thread = None
        return items

    def take_keys(self, attempt: Attempt, claim: Claim) -> bool:
        """False if the step has to be parked until its claim is decided."""
        run, (step, activation, _) = attempt.run, attempt.item
        table = run.resources.keys
        if not (claim.active or claim.error or run.should_skip(step, activation)):
            table.request(claim)
        if (name := attempt.turned_away_at) is not None:
            if claim.waiting and not table.keys[name].has_room:
                # It may go on waiting for another key when this one has a slot for the next step.
                table.keys[name].on_room[claim] = partial(self._let_next_ask, attempt)
            else:
                self._let_next_ask(attempt)
        if claim.waiting:
            claim.on_decided = attempt.resume
        return not claim.waiting

    def _let_next_ask(self, first: Attempt) -> None:
        name, first.turned_away_at = first.turned_away_at, None
        assert self._turned_away is not None and name is not None
        line = self._turned_away[name]
        line.popleft()
        if line:
            first.run.ready.append(line[0])
            first.run.staff()
        else:
            del self._turned_away[name]

    def turn_away(self, attempt: Attempt) -> None:
        """Have the step ask for its keys again when a worker is free.

        It must not sit on them meanwhile, as that worker's kernel may be about to need them. Steps that share
        a key ask one by one, or each release would cost them all.
        """
        if attempt.turned_away_at is None and attempt.claim and attempt.claim.keys:
            lines = self._turned_away = self._turned_away or {}
            busiest = max(attempt.claim.keys, key=lambda key: (key.name in lines, len(key.waiters))).name
            attempt.turned_away_at = busiest
            lines.setdefault(busiest, deque()).append(attempt.item)
            if len(lines[busiest]) > 1:
                return
        attempt.run.ready.append(attempt.item)

    def retry_after(self, seconds: float, attempt: Attempt) -> None:
        def wake() -> None:
            attempt.timer = None
            attempt.run.ready.append(attempt.item)
            attempt.run.staff()

        attempt.timer = attempt.run.loop.call_later(seconds, wake)

    def has_thread_for(self, attempt: Attempt) -> bool:
        """False if the step is parked: it would only queue in the pool, where consumers could not pass it."""
        step, node = attempt.item[0], attempt.call.node
        if self._hops < attempt.run.resources.threads.size or node.has_keys or node.is_guarder:
            return True
        rank = step.index if step.is_root else -step.index
        self._awaiting_thread = self._awaiting_thread or []
        heapq.heappush(self._awaiting_thread, (rank, attempt.execution.number, attempt.item))
        return False

    async def hop(self, attempt: Attempt, job: Job) -> None:
        self._hops += 1
        try:
            await attempt.run.resources.threads.run(job, may_drop=not attempt.call.node.is_guarder)
        finally:
            self._hops -= 1
            if self._awaiting_thread:
                attempt.run.ready.append(heapq.heappop(self._awaiting_thread)[-1])
