"""The three ways in which the host waits for a device: it synchronises, it polls, or it drains."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from threading import get_ident
from typing import Any

from asyncgert.device.callback import Callback
from asyncgert.device.capture import refuse_host_wait
from asyncgert.device.core.operation import Joint, Operation, StreamState
from asyncgert.device.core.signal import Signal
from asyncgert.device.core.waits import HostWait
from asyncgert.device.owners.owner import Owner
from asyncgert.device.state import DeviceState
from asyncgert.errors import DeadlockError

Latest = Callable[[], Iterable[Operation | None]]


def synchronize(device: DeviceState, subject: object, what: str, latest: Latest) -> Coroutine[Any, Any, None]:
    """A wait for what is `latest` at this call, even if a task starts on it only later."""
    # As a kernel, the method is called on a thread, and its result is awaited on the loop.
    if device.engine.thread not in (None, get_ident()):
        return _synchronize_later(device, subject, what, latest)
    device.admit()
    call = device.host_call("synchronize", subject)
    refuse_host_wait("synchronize", call.site, device, subject)
    call.after = tuple(filter(None, latest()))
    return _synchronize(device, call, what)


async def _synchronize_later(device: DeviceState, subject: object, what: str, latest: Latest) -> None:
    device.admit()
    await synchronize(device, subject, what, latest)


async def _synchronize(device: DeviceState, call: Operation, what: str) -> None:
    earlier_fault = call.owner.latest_fault
    await HostWait(device.driver.waits, call.after, f"{what} ({call.where})").wait()
    device.tell_host_call(call)
    device.faults.raise_first(call.owner, earlier_fault)


def admit_query(device: DeviceState, subject: Any) -> None:
    device.admit()
    if device.engine.captures or getattr(subject, "captured", None):
        refuse_host_wait("query", device.host_call("query").site, device, subject)


def poll(device: DeviceState, subject: object, op: Operation | None) -> bool:
    """Whether `op` has ended. If not, the device then takes one step towards it, so that polling ends."""
    engine, driver = device.engine, device.driver
    if engine.timing is None:
        engine.run_now(engine.now)
    else:
        engine.run_ahead()
    if device.faults.fatal is not None:
        raise device.faults.fatal.error()
    if op is None or not engine.unfinished([op]):
        if engine.observers.members:
            call = device.host_call("query", subject)
            call.after = () if op is None else (op,)
            device.tell_host_call(call)
        return True
    if driver.time_would_help([op.stream]):
        driver.step()
    else:
        driver.deadlocks.raise_if_deadlocked(op.stream)
    return False


async def drain_owner(device: DeviceState, owner: Owner) -> DeadlockError | None:
    """Let the owner's work end. What cannot end is dropped, and the reason is returned."""

    def gives_up_on(stream: StreamState) -> bool:
        blocker = stream.blocker
        # The owner enqueues no more, so a signal or a communicator of its own will never get another call.
        if isinstance(blocker, Joint):
            is_lost = blocker.lacks_a_call and (owner.is_stopping or owner.includes(blocker.group.owner))
            is_lost = is_lost and owner.includes(stream.queue[0].owner)
        else:
            is_lost = isinstance(blocker, Signal) and owner.includes(blocker.owner) and not blocker.recording
        return is_lost or stream.queue[0].id in device.driver.deadlocks.reported

    try:
        while device.engine.unfinished(owner.last.values()):
            what = f"the work of {owner}"
            await HostWait(device.driver.waits, owner.last.values(), what, gives_up_on=gives_up_on).wait()
    except DeadlockError as error:
        owner.last.clear()
        if callbacks := [
            task for peer in device.peers for task in peer.drop(lambda op: owner.includes(op.owner))
        ]:
            await asyncio.wait(callbacks)
        return error
    return None


async def drain_device(device: DeviceState) -> None:
    """Let the work of closed peers end. A deadlock that has been raised before is not raised again."""
    parked, reported = device.engine.parked, device.driver.deadlocks.reported
    known = set(reported)

    def gives_up_on(stream: StreamState) -> bool:
        # No call can come, so only a running callback is worth waiting for, unless it timed out before.
        return not any(isinstance(s.blocker, Callback) and s.queue[0].id not in reported for s in parked)

    last = [stream.last for peer in device.peers for stream in peer.streams]
    try:
        await HostWait(device.driver.waits, last, "the device to close", gives_up_on=gives_up_on).wait()
        device.tell_waited(device.host, [op for peer in device.peers for op in peer.last_operations()])
    except DeadlockError:
        if not known.issuperset(stream.queue[0].id for stream in parked):
            raise
