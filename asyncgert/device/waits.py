"""The host's waits for the device, and what happens to those that cannot end."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine, Iterable, Sequence
from functools import partial
from itertools import chain
from threading import get_ident
from typing import TYPE_CHECKING, Any

from asyncgert.device.operation import Lane, Operation, unfinished
from asyncgert.device.signal import Signal
from asyncgert.errors import DeadlockError, StateError
from asyncgert.ordering.findings import Finding
from asyncgert.waiting.holding import blocking
from asyncgert.waiting.waitfor import Party, deadlock_error, find_cycle, find_stuck, reachable

if TYPE_CHECKING:
    from asyncgert.device.driver import Driver
    from asyncgert.device.engine import Engine

_REMEDY = (
    "Enqueue each record ahead of the waits on its own stream, "
    "and release a key before waiting for a stream whose callback needs it."
)


class HostWait(Party):
    """A task's wait for all of some operations, or for any one of them.

    `hopeless` says of a parked lane that no later call will come to release it.
    """

    def __init__(
        self,
        engine: Engine,
        operations: Iterable[Operation | None],
        what: str,
        *,
        any_one: bool = False,
        hopeless: Callable[[Lane], bool] = lambda lane: False,
    ) -> None:
        self._driver = engine.driver
        self._what = what
        self._any_one = any_one
        pending = unfinished(operations, to_wait=not any_one)
        self._pending = {op: partial(self._finished, op) for op in pending}
        self.hopeless = hopeless
        self.timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        """Cancelling this ends the demand on the clock, and leaves the queued work alone."""
        if not self._pending:
            return
        self._over: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._driver.waits[self] = None
        for op, finished in self._pending.items():
            op.watch(finished)
            self._driver.want(op.stream)
        try:
            with blocking(self):
                await self._over
        finally:
            self.end()

    def end(self, error: BaseException | None = None) -> None:
        self._driver.waits.pop(self, None)
        if self.timer is not None:
            self.timer.cancel()
        while self._pending:
            op, finished = self._pending.popitem()
            if op.watchers is not None:
                del op.watchers[finished]
            self._driver.satisfied(op.stream)
        if not self._over.done():
            if error is None:
                self._over.set_result(None)
            else:
                self._over.set_exception(error)

    def _finished(self, op: Operation) -> None:
        if self._any_one or len(self._pending) == 1:
            self.end()
        else:
            del self._pending[op]
            self._driver.wanted.remove(op.stream)
            self._driver.engine.pause()

    def blockers(self) -> Sequence[Collection[Party]]:
        lanes = [op.stream for op in self._pending]
        return [lanes] if self._any_one and lanes else [(lane,) for lane in lanes]

    def __str__(self) -> str:
        return f"the host, waiting for {self._what}"


class _AllOf(Party):
    """Waits for each of many parties, so that one search covers them all."""

    def __init__(self, parties: Iterable[Party]) -> None:
        self._groups = [(party,) for party in parties]

    def blockers(self) -> Sequence[Collection[Party]]:
        return self._groups


def review(driver: Driver) -> None:
    """Fail the waits that can never end, and start the timeout of those that only the host could end."""
    parked, wait_count = driver.engine.parked, len(driver.waits)
    # An event wait follows an earlier record, so every cycle passes through a parked lane.
    doomed = find_stuck(_AllOf(parked))
    if any(isinstance(party, HostWait) for party in doomed):
        for cycle in [find_cycle(lane) for lane in parked if lane in doomed]:
            # Ending a wait inside the cycle breaks it, and those behind it may then finish.
            inside = [party for party in cycle if isinstance(party, HostWait)]
            if inside and find_cycle(inside[0]):
                _fail(driver, inside[0], deadlock_error(cycle, _REMEDY))
    moving = _behind_runnable_lanes(driver.waits)
    for wait in list(driver.waits):
        if doomed and (cycle := find_cycle(wait)):
            _fail(driver, wait, deadlock_error(cycle, _REMEDY))
        elif wait in moving and len(driver.waits) == wait_count:  # a wait that failed may have been its link
            continue
        elif heads := _stuck_heads(wait):
            if any(op.stream in parked and wait.hopeless(op.stream) for op in heads):
                _fail(driver, wait, _stuck_error(wait, "nothing is left that could end this wait"))
            elif wait.timer is None and driver.wait_timeout is not None:
                loop = asyncio.get_running_loop()
                wait.timer = loop.call_later(driver.wait_timeout, _time_out, driver, wait, heads)


def _behind_runnable_lanes(waits: Iterable[HostWait]) -> Collection[Party]:
    """The lanes that `waits` depend on and that can run, and all that wait for those, directly or not."""
    parties = reachable(waits)
    waiters: defaultdict[Party, list[Party]] = defaultdict(list)
    for party in parties:
        for blocker in chain.from_iterable(party.blockers()):
            waiters[blocker].append(party)
    runnable = [party for party in parties if isinstance(party, Lane) and party.blocker is None]
    return reachable(runnable, lambda party: [waiters.get(party, ())])


def _stuck_heads(wait: HostWait) -> list[Operation]:
    """Where each lane that `wait` depends on stands; empty if one of them can run."""
    lanes = [party for party in reachable([wait]) if isinstance(party, Lane)]
    return [lane.queue[0] for lane in lanes] if all(lane.blocker for lane in lanes) else []


def _time_out(driver: Driver, wait: HostWait, heads: list[Operation]) -> None:
    wait.timer = None
    if _stuck_heads(wait) == heads:
        _fail(driver, wait, _stuck_error(wait, f"no progress for {driver.wait_timeout:g} s (`wait_timeout`)"))
    else:
        driver.review_soon()


def _stuck_error(wait: HostWait, why: str) -> DeadlockError:
    remedy = "Give every wait a record of its own, and let every callback return."
    return deadlock_error(reachable([wait]), remedy, why)


def _fail(driver: Driver, wait: HostWait, error: DeadlockError) -> None:
    wait.end(_reported(driver.engine, wait, error))


def _reported(engine: Engine, waiter: Party, error: DeadlockError) -> DeadlockError:
    """Note what `waiter` is stuck on, so that nobody waits long for it again."""
    parties = reachable([waiter])
    lanes = [party for party in parties if isinstance(party, Lane) and party in engine.parked]
    engine.driver.reported.update(lane.queue[0].id for lane in lanes)
    list_deadlock(engine, error, parties)
    return error


def list_deadlock(engine: Engine, error: DeadlockError, parties: Iterable[Party]) -> None:
    """On a checked device, make `error` a finding that names the operations at which `parties` stand."""
    if engine.checking is None:
        return
    ops: list[Operation] = []
    for party in parties:
        if isinstance(party, Lane) and party.queue:
            ops.append(party.queue[0])
            if isinstance(party.blocker, Signal):
                engine.checking.stuck(party.queue[0])
        elif isinstance(party, Signal) and party.absorbed is not None:
            ops.append(party.absorbed)
    error.finding = Finding(
        "deadlock",
        ops=tuple(op.name for op in ops),
        fix=error.remedy,
        message=error.problem,
        sites=tuple(op.site for op in ops),
        op_ids=tuple(op.id for op in ops),
    )
    engine.checking.checker.report(error.finding)


def fail_stuck_waits(driver: Driver, why: str) -> bool:
    """End the waits that only a later call of the host could end. False if there are none."""
    stuck = [wait for wait in driver.waits if _stuck_heads(wait)]
    for wait in stuck:
        _fail(driver, wait, _stuck_error(wait, why))
    return bool(stuck)


def end_all_waits(driver: Driver) -> None:
    fail_stuck_waits(driver, "the device was closed, so nothing can end this wait")
    for wait in list(driver.waits):
        wait.end(StateError("the device was closed, and the work that this call waited for was dropped"))


def synchronize(
    engine: Engine, subject: object, what: str, latest: Callable[[], Iterable[Operation | None]]
) -> Coroutine[Any, Any, None]:
    """A wait for what is `latest` at this call, even if a task starts on it only later."""

    def prepare() -> Operation:
        engine.admit()
        call = engine.host_call("synchronize", subject, depth=4)
        call.after = tuple(filter(None, latest()))
        return call

    async def wait(call: Operation | None) -> None:
        call = call or prepare()
        earlier_fault = call.owner.latest_fault
        await HostWait(engine, call.after, f"{what} ({call.where})").wait()
        call.end = engine.now
        engine.tell("submitted", call)
        engine.faults.raise_first(call.owner, earlier_fault)

    # As a kernel, the method is called on a thread, and its result is awaited on the loop.
    return wait(prepare() if engine.thread in (None, get_ident()) else None)


def poll(engine: Engine, subject: object, op: Operation | None) -> bool:
    """Whether `op` has ended. If not, the device then takes one step towards it, so that polling ends."""
    if engine.timing is None:
        engine.run_now(engine.now)
    else:
        engine.run_ahead()
    if engine.faults.fatal is not None:
        raise engine.faults.fatal.error()
    if op is None or not unfinished([op]):
        if engine.observers:
            call = engine.host_call("query", subject, depth=3)
            call.after = () if op is None else (op,)
            engine.tell("submitted", call)
        return True
    if engine.driver.time_would_help([op.stream]):
        engine.run_now(engine.ready[0][0])
    elif (cycle := find_cycle(op.stream)) and not any(isinstance(party, HostWait) for party in cycle):
        raise _reported(engine, op.stream, deadlock_error(cycle, _REMEDY))  # `review` breaks the others
    return False
