# cython: annotation_typing=True
"""Every step that is more than a bare await: a container, or a kernel with keys or any other option.

A worker may come here several times with one step. Whenever the attempt lacks its keys or a thread, it is
parked and the worker goes on to other steps. The next worker starts again from the top, and passes through
whatever the attempt has got by then.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from asyncgert.errors import EndOfSequence, InputError
from asyncgert.graph import Kernel, Node
from asyncgert.scheduler import control
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.batches import join_batch
from asyncgert.scheduler.caches import join_cache
from asyncgert.scheduler.calls import make_calls, report_end, report_start
from asyncgert.scheduler.failure import add_note
from asyncgert.scheduler.plan import Activation, Call, Item, Step
from asyncgert.scheduler.producer import join_flows, leave_flows, start_readers
from asyncgert.scheduler.ready import WorkerState
from asyncgert.scheduler.recovery import is_recoverable, prepare_next_attempt
from asyncgert.scheduler.request import essential
from asyncgert.scheduler.run import Run
from asyncgert.scheduler.sharing import Member
from asyncgert.waiting.holding import enter


async def dispatch(run: Run, worker: WorkerState, item: Item) -> int | None:
    """Run or skip the step, and return the cause of whatever it makes ready.

    None if it is parked instead, and will come back to the ready list.
    """
    step: Step
    activation: Activation
    step, activation, cause = item
    if not step.is_direct and not isinstance(step.node.action, Kernel):
        return control.advance(run, item)
    attempt: Attempt | None = run.parking.attempts.pop(item, None) if run.parking.attempts else None
    if attempt is None:
        if run.should_skip(step, activation):
            if step.opens:
                start_readers(run, item, cause)
            return cause
        attempt = Attempt(item, step, run.new_execution(step, cause, activation.position, 1))
        if not step.is_direct and (step.node.flow or step.node.flow_inputs):
            join_flows(run, attempt)

    worker.attempt, failure = attempt, None
    if step.is_guarder:  # a stopping run skips the nodes that wait for the device to finish with the resource
        await run.wait_out_queued()
        essential.set(run)
    try:
        if (is_ready := _prepare(run, attempt, step, activation)) is None:
            worker.attempt = None
            return None
        call: Call = attempt.call
        if is_ready and call.is_direct and (run.queued is None or call.node.policy is None):
            report_start(run, attempt)  # `make_calls` would do the same, in two more coroutines
            call.store(activation.values, await call.fn(*call.gather(activation.values)))
            report_end(run, attempt, None)
        elif is_ready:
            await make_calls(run, attempt)
    except BaseException as error:
        if worker.is_suspended:  # it is being closed, along with the loop
            raise
        report_end(run, attempt, error)
        failure = _judge(run, attempt, error)
    if attempt.readers:
        for reader in attempt.readers:
            reader.stop()
    if attempt.request is not None:
        attempt.request.error = None
        # Keys cover the device work of a kernel that was cut short, as they do its thread.
        if run.is_stopping and attempt.state == "running":
            await run.wait_out_queued()
        run.parking.release_keys(attempt)
    try:
        if failure is not None and await prepare_next_attempt(run, attempt, failure):
            return None
    finally:
        worker.attempt = failure = None
    if attempt.flow is not None or attempt.readers:
        leave_flows(run, attempt)
    return attempt.execution.number if attempt.member is not None or attempt.execution.start else cause


def _prepare(run: Run, attempt: Attempt, step: Step, activation: Activation) -> Any:
    """Get what the attempt needs. True to call its kernel, False not to, and None if it is parked."""
    call, node = attempt.call, attempt.call.node
    if not call.is_direct:
        if node.batch or node.cache:
            return _share(run, attempt)
        if attempt.flow is not None:
            enter(attempt.flow.progress, this_task_only=node.runs_on == "loop")
    if call.has_keys:
        if attempt.request is None:
            attempt.request = run.new_request(_keys(node, activation), node, attempt.execution)
            if node.costs:
                attempt.request.set_costs(zip(node.costs, _costs(node, activation), strict=True))
        if not run.parking.take_keys(attempt, run.should_skip(step, activation)):
            return None
    if run.should_skip(step, activation):
        return False
    if (request := attempt.request) is not None:
        if request.error is not None:
            raise request.error
        if request.names:
            enter(request)
    if not call.is_direct:
        if node.runs_on in ("thread", "compute") and not run.parking.take_thread(attempt):
            return None
        for reader in attempt.readers:
            reader.start(attempt.execution, node)
    attempt.state = "running"
    return True


def _judge(run: Run, attempt: Attempt, error: Any) -> Any:
    """Returns the error if a retry or the fallback will deal with it. Any other fails the run."""
    step, activation, _ = attempt.item
    if not run.should_skip(step, activation) and is_recoverable(run, attempt, error):
        return error
    if attempt.note is not None and not isinstance(error, EndOfSequence):
        add_note(error, attempt.note)
    run.fail(attempt.call.node, error, activation.position)
    return None


def _share(run: Run, attempt: Attempt) -> Any:
    """Join its batch or its cache, or take what came of that. Returns as `_prepare` does."""
    node, activation = attempt.call.node, attempt.item[1]
    if attempt.member is None:
        member = Member(run, attempt, _keys(node, activation), _costs(node, activation))
        (join_cache if node.cache else join_batch)(member)
        attempt.member = member  # not before: if joining raises, nothing would undo this cycle
        if not member.is_done:
            run.parking.wait_for_shared(attempt)
            return None
    attempt.member.deliver()
    return False


def _costs(node: Node, activation: Activation) -> list[Any]:
    return [activation.values[slot] for slot in node.inputs[len(node.inputs) - len(node.costs) :]]


def _keys(node: Node, activation: Activation) -> Any:
    if not node.key_inputs:
        return node.keys
    keys = list(node.keys)
    for slot in node.inputs[-node.key_inputs : len(node.inputs) - len(node.costs)]:
        value = activation.values[slot]
        for key in value if isinstance(value, Collection) and not isinstance(value, str | bytes) else [value]:
            if not isinstance(key, str):
                raise InputError(f"a key of {node} is {key!r}; it must be a string or a list of strings")
            keys.append(key)
    return tuple(dict.fromkeys(keys))
