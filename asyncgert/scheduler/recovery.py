"""What follows an attempt that failed: a retry, or the fallback."""

from __future__ import annotations

import asyncio
import dataclasses
from functools import partial

from asyncgert.errors import EndOfSequence
from asyncgert.graph import MISSING, Kernel, Node, Phase
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.failure import summary
from asyncgert.scheduler.plan import Activation, Call, Plan
from asyncgert.scheduler.run import Run


def is_recoverable(failed: Attempt, error: BaseException) -> bool:
    policy = failed.call.node.policy
    if policy is None or failed.state != "running":
        return False
    if not isinstance(error, Exception) or isinstance(error, EndOfSequence):
        return False
    return policy.fallback is not None or policy.pause_after(failed.execution.attempt, error) is not None


async def prepare_next_attempt(run: Run, failed: Attempt, error: Exception) -> bool:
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
    else:  # one that keeps failing lets the other ready nodes go first, since it may need one of them
        run.parking.retry_now(attempt, last=pause == 0 and number > 1)
    return True


def _fallback(node: Node, error: BaseException) -> Call:
    """The node with its fallback for a kernel, which has its own keys and place to run."""
    assert node.policy and node.policy.fallback
    kernel = node.policy.fallback
    stand_in = dataclasses.replace(
        node,
        action=Kernel(partial(kernel.fn, error)),
        type=kernel.type,
        inputs=node.arguments,
        key_inputs=0,
        keys=kernel.keys,
        runs_on=kernel.runs_on,
        policy=None,
    )
    return Call(stand_in, spare_slot=-1)  # which is the last of a frame's values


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
