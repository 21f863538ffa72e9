"""Every step that is more than a bare await: keys, threads, guarders, retries and containers."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Collection
from functools import partial
from typing import Any

from asyncgert.errors import EndOfSequence, InputError
from asyncgert.graph import MISSING, Kernel, Node, Phase
from asyncgert.scheduler import control
from asyncgert.scheduler.attempt import Attempt, State
from asyncgert.scheduler.calls import Calls
from asyncgert.scheduler.failure import add_note, summary
from asyncgert.scheduler.plan import Activation, Call, Item, Plan
from asyncgert.scheduler.ready import WorkerState
from asyncgert.scheduler.run import Run
from asyncgert.waiting import holding


async def dispatch(run: Run, worker: WorkerState, item: Item) -> int | None:
    """Run or skip the step, and return the cause of whatever it makes ready.

    None if it is parked instead, and will come back to the ready list.
    """
    step, activation, cause = item
    if not isinstance(step.node.action, Kernel):
        return control.advance(run, item)
    attempt = run.parking.attempts.pop(item, None)
    if attempt is None:
        if run.should_skip(step, activation):
            return cause
        attempt = Attempt(item, step, run.new_execution(step, cause, activation.position))
    worker.attempt = attempt
    try:
        if not await _make(run, worker, attempt):
            return None
    except Exception as error:
        if await _prepare_next_attempt(run, attempt, error):
            return None
    finally:
        worker.attempt = None
    return attempt.execution.number if attempt.execution.start else cause


async def _make(run: Run, worker: WorkerState, attempt: Attempt) -> bool:
    """Make the attempt under its keys. False if it is parked, to wait for those or for a thread.

    It raises only an error that a retry or the fallback will deal with. Any other fails the run.
    """
    (step, activation, _), node = attempt.item, attempt.call.node
    if node.is_guarder:
        await run.settle()  # the nodes that would have waited for the resource's users were skipped
    request = None
    try:
        if node.has_keys:
            attempt.request = attempt.request or run.new_request(
                _keys(node, activation), node, attempt.execution
            )
            if not run.parking.take_keys(attempt, is_skipped=run.should_skip(step, activation)):
                return False
            request = attempt.request
        if run.should_skip(step, activation):
            return True
        if request is not None:
            if request.error is not None:
                raise request.error
            holding.enter(request)
        if node.runs_on in ("thread", "compute") and not run.parking.take_thread(attempt):
            return False
        attempt.state = State.RUNNING
        making = Calls(run, attempt).make(node.policy.timeout if node.policy else None)
        if node.policy and run.queued is not None:
            await run.queued.isolate(making, partial(_is_recoverable, attempt))
        else:
            await making
    except BaseException as error:
        if worker.is_suspended:  # it is being closed, along with the loop
            request = None
            raise
        if not run.should_skip(step, activation) and _is_recoverable(attempt, error):
            raise
        if attempt.note is not None and not isinstance(error, EndOfSequence):
            add_note(error, attempt.note)
        run.fail(attempt.call.node, error, activation.position)
    finally:
        if request is not None:
            request.error = None
            # Keys cover the device work of a kernel that was cut short, as they do its thread.
            if attempt.state is State.RUNNING and run.is_stopping:
                await run.settle()
            run.resources.keys.release(request)
    return True


def _keys(node: Node, activation: Activation) -> tuple[str, ...]:
    if not node.key_inputs:
        return node.keys
    keys = list(node.keys)
    for slot in node.inputs[len(node.arguments) :]:
        value = activation.values[slot]
        for key in value if isinstance(value, Collection) and not isinstance(value, str | bytes) else [value]:
            if not isinstance(key, str):
                raise InputError(f"a key of {node} is {key!r}; it must be a string or a list of strings")
            keys.append(key)
    return tuple(dict.fromkeys(keys))


def _is_recoverable(failed: Attempt, error: BaseException) -> bool:
    policy = failed.call.node.policy
    if policy is None or failed.state is not State.RUNNING:
        return False
    if not isinstance(error, Exception) or isinstance(error, EndOfSequence):
        return False
    return policy.fallback is not None or policy.pause_after(failed.execution.attempt, error) is not None


async def _prepare_next_attempt(run: Run, failed: Attempt, error: Exception) -> bool:
    """Line up the retry, after its pause, or else the fallback. False if the run has stopped meanwhile."""
    step, activation, _ = failed.item
    node, number = step.node, failed.execution.attempt
    assert node.policy is not None
    pause = node.policy.pause_after(number, error)
    try:
        await _release_late_result(run, node, activation)
    except (Exception, asyncio.CancelledError) as interruption:
        run.fail(node, interruption, activation.position)
        return False
    call = _fallback(node, error) if pause is None else step
    execution = run.new_execution(call, failed.execution.number, activation.position, number + 1)
    attempt = Attempt(failed.item, call, execution)
    attempt.note = (
        f"in {'the fallback' if pause is None else f'attempt {number + 1}'}, after {summary(error)}"
    )
    if pause and not run.should_skip(step, activation):
        run.parking.retry_after(pause, attempt)
    else:  # one that keeps failing may do so for want of a node that is ready too
        run.parking.retry_now(attempt, last=pause == 0 and number > 1)
    return True


def _fallback(node: Node, error: BaseException) -> Call:
    """The node with its fallback for a kernel, which has its own keys and place to run."""
    assert node.policy and node.policy.fallback
    kernel = node.policy.fallback
    changes: dict[str, Any] = {
        "keys": kernel.keys,
        "runs_on": kernel.runs_on,
        "key_inputs": 0,
        "policy": None,
    }
    action = Kernel(partial(kernel.fn, error))
    return Call(
        dataclasses.replace(node, action=action, type=kernel.type, inputs=node.arguments, **changes), -1
    )


async def _release_late_result(run: Run, node: Node, activation: Activation) -> None:
    """A thread may return a resource after its timeout. Its guarders run before another takes its slot."""
    late = [slot for slot in node.outputs if activation.values[slot] is not MISSING]
    if not late:
        return
    frame = activation.plan.frame
    guarders = [other for other in frame.nodes if other.is_guarder and other.inputs[0] in late]
    in_turn = [
        dataclasses.replace(guarder, after=(index - 1,) if index else (), phase=Phase.BODY)
        for index, guarder in enumerate(guarders)
    ]
    scratch = Activation(Plan(dataclasses.replace(frame, nodes=tuple(in_turn), parameters=())))
    scratch.values[:], scratch.position = activation.values, activation.position
    for slot in late:
        activation.values[slot] = MISSING
    await run.aside().execute([(scratch, Phase.BODY)])
