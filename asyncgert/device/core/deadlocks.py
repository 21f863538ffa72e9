"""What happens to the host's waits that cannot end.

A wait is in one of three states:

- It is *moving* if some stream that it depends on can run. The clock will get to it.
- It is *deadlocked* if it is in or behind a cycle, as when a stream waits for a notify whose record is queued
  behind that wait. It fails at once.
- Otherwise it is *stuck*: all its streams stand still, but a later call could release one, as when a notify
  has no record yet. It fails after `wait_timeout`, or at once if the waiter knows that no such call will
  come.

An event wait always follows an earlier record, so every cycle passes through a parked stream. With none
parked, nothing here runs.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextvars import Context
from itertools import chain

from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.core.waits import HostWait, Waits
from asyncgert.errors import DeadlockError, StateError
from asyncgert.waiting.waitfor import Party, deadlock_error, find_cycle, find_stuck, reachable

_FEW_WAITERS = 32  # a search among so few is always affordable
_SEARCH_PRICE = 16  # calls and turns that the program must have had, for each waiter that a search visits
_SEARCH_DELAY = 1e-4  # seconds for each waiter, by which a search that is not affordable is put off
_REMEDY = (
    "Enqueue each record ahead of the waits on its own stream, "
    "and release a key before waiting for a stream whose callback needs it."
)


class Deadlocks:
    def __init__(self, waits: Waits, wait_timeout: float | None) -> None:
        self.wait_timeout = wait_timeout
        self.reported: set[int] = set()  # the ids of the parked operations that an error has named
        self.turns = 0  # the driver's so far, which pay for searches as the program's calls do
        self._engine = waits.engine
        self._waits = waits.active
        self._waiters_searched = 0
        self._late_search: asyncio.TimerHandle | None = None
        self._late_search_loop: asyncio.AbstractEventLoop | None = None

    def search_soon(self) -> None:
        """Search at once, unless the searches would cost more than the program's own calls.

        A search visits every waiter. When a crowd is let through one by one, the device stalls after each,
        and to search every time would be quadratic. One late search then stands for all that were skipped.
        """
        engine, loop = self._engine, asyncio.get_running_loop()
        if not engine.parked:
            return
        waiters = len(engine.parked) + len(self._waits)
        if waiters <= _FEW_WAITERS:
            self.search()
        elif _SEARCH_PRICE * self._waiters_searched <= engine.count + self.turns:
            self._waiters_searched += waiters
            self.search()
        elif self._late_search is None or self._late_search_loop is not loop:
            self._late_search = loop.call_later(waiters * _SEARCH_DELAY, self.search, context=Context())
            self._late_search_loop = loop

    def search(self) -> None:
        """Fail the deadlocked waits, and start the timeouts of the stuck ones."""
        if self._late_search is not None:
            self._late_search.cancel()
            self._late_search = None
        parked, waits = self._engine.parked, self._waits
        wait_count = len(waits)
        doomed = find_stuck(_AllOf(parked))
        if any(isinstance(party, HostWait) for party in doomed):
            for cycle in [find_cycle(stream) for stream in parked if stream in doomed]:
                # Ending a wait inside the cycle breaks it, and those behind it may then finish.
                inside = [party for party in cycle if isinstance(party, HostWait)]
                if inside and find_cycle(inside[0]):
                    self._fail(inside[0], deadlock_error(cycle, _REMEDY))
        moving = _behind_runnable_streams(waits)
        for wait in list(waits):
            if doomed and (cycle := find_cycle(wait)):
                self._fail(wait, deadlock_error(cycle, _REMEDY))
            elif wait in moving and len(waits) == wait_count:  # a wait that failed may have been its link
                continue
            elif heads := _stuck_heads(wait):
                if any(op.stream in parked and wait.gives_up_on(op.stream) for op in heads):
                    self._fail_stuck(wait, "nothing is left that could end this wait")
                elif wait.timer is None and self.wait_timeout is not None:
                    loop = asyncio.get_running_loop()
                    wait.timer = loop.call_later(self.wait_timeout, self._time_out, wait, heads)

    def raise_if_deadlocked(self, stream: StreamState) -> None:
        """For a poll. A cycle that includes a wait of the host is left to `search`, which breaks it there."""
        cycle = find_cycle(stream)
        if cycle and not any(isinstance(party, HostWait) for party in cycle):
            raise self._report(stream, deadlock_error(cycle, _REMEDY))

    def fail_stuck_waits(self, why: str) -> bool:
        """For when no later call can come. False if there are none."""
        stuck = [wait for wait in self._waits if _stuck_heads(wait)]
        for wait in stuck:
            self._fail_stuck(wait, why)
        return bool(stuck)

    def fail_all_waits(self) -> None:
        self.fail_stuck_waits("the device was closed, so nothing can end this wait")
        for wait in list(self._waits):
            wait.end(StateError("the device was closed, and the work that this call waited for was dropped"))

    def _time_out(self, wait: HostWait, heads: list[Operation]) -> None:
        wait.timer = None
        if _stuck_heads(wait) == heads:
            self._fail_stuck(wait, f"no progress for {self.wait_timeout:g} s (`wait_timeout`)")
        else:
            self.search_soon()

    def _fail_stuck(self, wait: HostWait, why: str) -> None:
        remedy = "Give every wait a record of its own, and let every callback return."
        self._fail(wait, deadlock_error(reachable([wait]), remedy, why))

    def _fail(self, wait: HostWait, error: DeadlockError) -> None:
        wait.end(self._report(wait, error))

    def _report(self, waiter: Party, error: DeadlockError) -> DeadlockError:
        """Note what `waiter` is stuck on, so that nobody waits long for it again."""
        parties = reachable([waiter])
        streams = [party for party in parties if isinstance(party, StreamState)]
        self.reported.update(stream.queue[0].id for stream in streams if stream in self._engine.parked)
        self._engine.observers.tell("deadlock_was_found", error, parties)
        return error


class _AllOf(Party):
    """Waits for each of many parties, so that one search covers them all."""

    def __init__(self, parties: Iterable[Party]) -> None:
        self._groups = [(party,) for party in parties]

    def blockers(self) -> Sequence[Collection[Party]]:
        return self._groups


def _behind_runnable_streams(waits: Iterable[HostWait]) -> Collection[Party]:
    """The streams that `waits` depend on and that can run, and all that wait for those, directly or not."""
    parties = reachable(waits)
    waiters: defaultdict[Party, list[Party]] = defaultdict(list)
    for party in parties:
        for blocker in chain.from_iterable(party.blockers()):
            waiters[blocker].append(party)
    runnable = [party for party in parties if isinstance(party, StreamState) and party.blocker is None]
    return reachable(runnable, lambda party: [waiters.get(party, ())])


def _stuck_heads(wait: HostWait) -> list[Operation]:
    """Where each stream that `wait` depends on stands; empty if one of them can run."""
    streams = [party for party in reachable([wait]) if isinstance(party, StreamState)]
    return [stream.queue[0] for stream in streams] if all(stream.blocker for stream in streams) else []
