"""The attempts of a run that wait, without a worker, for keys, a thread, a shared call or the end of a pause.

A parked step comes back to the ready list, and the worker that takes it goes on with its attempt.

One case needs care. A step is granted its keys while its run has all the workers that `max_concurrency`
allows. It must not sit on the keys until a worker is free, as that worker's kernel may be about to need them.
So it is turned away: it hands them back, and asks again when it has a worker. Turned-away steps that share a
key ask one by one, or each release of that key would wake them all.
"""

from __future__ import annotations

import asyncio
import heapq
from collections import deque
from functools import partial

from asyncgert.scheduler.attempt import Attempt, State
from asyncgert.scheduler.keys import KeyTable
from asyncgert.scheduler.plan import Item
from asyncgert.scheduler.ready import ReadyList
from asyncgert.scheduler.threads import Job, Threads

_SHARING = "for batch", "for cache"


class Parking:
    __slots__ = ("_for_thread", "_hops", "_keys", "_ready", "_threads", "_turned_away", "attempts")

    def __init__(self, ready: ReadyList, keys: KeyTable, threads: Threads) -> None:
        self.attempts: dict[Item, Attempt] = {}
        self._ready, self._keys, self._threads = ready, keys, threads
        self._hops = 0  # this run's jobs in the session's threads
        # Few runs need these two, and the cycle collector would walk them for every run that waits.
        self._turned_away: dict[str, deque[Item]] | None = None
        self._for_thread: list[tuple[int, int, Attempt]] | None = None

    def call_off(self) -> list[Item]:
        """End every wait but those of guarders. Returns the steps that are ready again."""
        items = []
        for attempt in list(self.attempts.values()):
            if attempt.state in ("for keys", "paused") and not attempt.call.node.is_guarder:
                items.append(self._unpark(attempt))
                if attempt.timer is not None:
                    attempt.timer.cancel()
                elif attempt.request is not None:
                    self._keys.release(attempt.request)
            elif attempt.state in _SHARING and attempt.member is not None and attempt.member.cancel():
                items.append(self._unpark(attempt))
        items += [self._unpark(attempt) for _, _, attempt in self._for_thread or ()]
        self._for_thread = None
        return items

    def _park(self, attempt: Attempt, state: State) -> None:
        attempt.state = state
        self.attempts[attempt.item] = attempt

    def _unpark(self, attempt: Attempt) -> Item:
        attempt.state = "ready"
        return attempt.item

    # Keys

    def take_keys(self, attempt: Attempt, is_skipped: bool) -> bool:
        """False if the attempt is parked until its request is decided."""
        request = attempt.request
        assert request is not None
        if not (request.active or request.error or is_skipped):
            may_overload = attempt.note is None or attempt.call is not attempt.item[0]  # no retry
            self._keys.ask(request, may_overload)
        if (name := attempt.turned_away_at) is not None:
            if request.waiting and not self._keys.keys[name].has_room():
                # It may go on waiting for another key when this one has a slot for the next step.
                self._keys.keys[name].on_room[request] = partial(self._let_next_ask, attempt)
            else:
                self._let_next_ask(attempt)
        if request.waiting:
            request.on_decided = partial(self._decided, attempt)
            self._park(attempt, "for keys")
        return not request.waiting

    def release_keys(self, attempt: Attempt) -> None:
        self._keys.release(attempt.request)

    def _decided(self, attempt: Attempt) -> bool:
        """False if the keys are to be handed back."""
        if not (has_worker := self._ready.start_worker_for(self._unpark(attempt))):
            self._turn_away(attempt)
        return has_worker

    def _turn_away(self, attempt: Attempt) -> None:
        """Line it up with the others that were turned away at its busiest key. Only the first is ready."""
        if attempt.turned_away_at is None and attempt.request and (keys := attempt.request.keys):
            lines = self._turned_away = self._turned_away or {}
            busiest = max(keys, key=lambda key: (key.name in lines, len(key.waiters))).name
            attempt.turned_away_at = busiest
            lines.setdefault(busiest, deque()).append(attempt.item)
            if len(lines[busiest]) > 1:
                return
        self._ready.push(attempt.item)

    def _let_next_ask(self, first: Attempt) -> None:
        """`first` has asked again, so the next that was turned away at its key becomes ready."""
        name, first.turned_away_at = first.turned_away_at, None
        assert self._turned_away is not None and name is not None
        line = self._turned_away[name]
        line.popleft()
        if line:
            self._ready.push(line[0])
        else:
            del self._turned_away[name]

    # Batches and caches

    def wait_for_shared(self, attempt: Attempt) -> None:
        self._park(attempt, "for cache" if attempt.call.node.cache else "for batch")

    def shared_ended(self, attempt: Attempt) -> None:
        if attempt.state in _SHARING:
            self._ready.push(self._unpark(attempt))

    # Retries

    def retry_now(self, attempt: Attempt, *, last: bool) -> None:
        self._park(attempt, "ready")
        self._ready.keep(attempt.item, last=last)

    def retry_after(self, seconds: float, attempt: Attempt) -> None:
        self._park(attempt, "paused")
        attempt.timer = asyncio.get_running_loop().call_later(seconds, self._end_pause, attempt)

    def _end_pause(self, attempt: Attempt) -> None:
        attempt.timer = None
        self._ready.push(self._unpark(attempt))

    # Threads

    def take_thread(self, attempt: Attempt) -> bool:
        """False if it is parked, as the run's jobs fill the threads already.

        In the threads' own queue the oldest job would go first. Here consumers go before roots.
        """
        step, node = attempt.item[0], attempt.call.node
        if (
            self._hops < self._threads.size
            or node.has_keys
            or node.is_guarder
            or node.flow
            or node.flow_inputs
        ):
            return True
        rank = step.index if step.is_root else -step.index
        self._for_thread = self._for_thread or []
        heapq.heappush(self._for_thread, (rank, attempt.execution.number, attempt))
        self._park(attempt, "for thread")
        return False

    async def hop(self, attempt: Attempt, job: Job) -> None:
        self._hops += 1
        try:
            await self._threads.run(job, may_drop=not attempt.call.node.is_guarder)
        finally:
            self._hops -= 1
            if self._for_thread:
                self._ready.keep(self._unpark(heapq.heappop(self._for_thread)[-1]))
