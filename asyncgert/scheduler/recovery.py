"""What follows an attempt that failed: a retry, or the fallback."""

from __future__ import annotations

import asyncio
import dataclasses
import random
from functools import partial

from asyncgert.errors import EndOfSequence, OverloadedError
from asyncgert.graph import MISSING, Kernel, Node, Phase
from asyncgert.graph.call import generator_kind
from asyncgert.graph.retry import pause_after
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.failure import summary
from asyncgert.scheduler.plan import Activation, Call, Plan
from asyncgert.scheduler.run import Run


def is_recoverable(run: Run, failed: Attempt, error: BaseException) -> bool:
    policy = failed.call.node.policy
    if policy is None or not isinstance(error, Exception) or isinstance(error, EndOfSequence):
        return False
    if failed.state != "running":  # a retry is never refused, so it would only jump the queue
        return policy.fallback is not None and isinstance(error, OverloadedError)
    if failed.flow is not None and failed.flow.count:  # its readers would get those items again
        return False
    if policy.retry is not None and failed.member is None and not failed.is_judged:
        failed.is_judged = True
        execution = failed.execution
        # An explored schedule must repeat itself.
        draws = random if run.chooser is None else random.Random(f"{run.info.number} {execution.number}")
        try:
            failed.pause = pause_after(policy.retry, execution.attempt, error, draws.random)
        except Exception as further:  # from the user's `on` or `backoff`
            run.fail(failed.call.node, further, execution.position)
    return not run.should_skip(*failed.item[:2]) and (policy.fallback is not None or failed.pause is not None)


async def prepare_next_attempt(run: Run, failed: Attempt, error: Exception) -> bool:
    """Line up the retry, after its pause, or else the fallback. False if the run has stopped meanwhile."""
    step, activation, _ = failed.item
    node, number, pause = step.node, failed.execution.attempt, failed.pause
    try:
        if failed.flow is None:
            await release_late_result(run, node, activation)
    except (Exception, asyncio.CancelledError) as interruption:
        run.fail(node, interruption, activation.position)
        return False
    call = _fallback(node, error) if pause is None else step
    execution = run.new_execution(call, failed.execution.number, activation.position, number + 1)
    attempt = Attempt(failed.item, call, execution)
    attempt.flow, attempt.readers = failed.flow, failed.readers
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
        costs=(),
        batch=None,
        cache=None,
        keys=kernel.keys,
        runs_on="loop" if node.flow and generator_kind(kernel.fn) == "async" else kernel.runs_on,
        policy=None,
    )
    return Call(stand_in, spare_slot=-1)  # which is the last of a frame's values


async def release_late_result(run: Run, node: Node, activation: Activation) -> None:
    """A thread may return a resource after its timeout. Its guarders run before another takes its slot."""
    late = [slot for slot in node.outputs if activation.values[slot] is not MISSING]
    if not late:
        return
    if run.release_late is not None:
        await run.release_late(activation.values[late[0]])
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
