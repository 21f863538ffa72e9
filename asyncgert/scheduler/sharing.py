"""One execution that several calls share: a batch, or equal calls of a cached kernel.

It belongs to none of its *members*, any of which may be cancelled. So it is a run of its own, of a frame with
one node, in the context in which the session was entered. Keys, timeouts, retries, threads, the device and
traces then work for it as for any run. Meanwhile each member is parked, without a worker:

    run 1: embed(a) --+                           +--> its result, or its fallback
    run 2: embed(b) --+--> run 3: embed([a, b]) --+--> its result, or its fallback

Nobody awaits its task. It ends before its members do, since those whose values it uses cannot leave.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Collection, Hashable, Sequence
from time import perf_counter
from typing import Any, Literal

from asyncgert.graph import MISSING
from asyncgert.graph.single import frame_of
from asyncgert.hooks import Wait
from asyncgert.scheduler.attempt import Attempt
from asyncgert.scheduler.failure import copy_of
from asyncgert.scheduler.plan import Activation, Plan, Step
from asyncgert.scheduler.request import essential, is_essential
from asyncgert.scheduler.run import Execute, Run
from asyncgert.waiting import holding
from asyncgert.waiting.holding import Hold, Progress
from asyncgert.waiting.key import check_new_wait
from asyncgert.waiting.outlast import start_hidden
from asyncgert.waiting.waitfor import Party

_REMEDY = (
    "A batch or a cached call runs once for all of its callers, so it must not need what one of them holds, "
    "or call itself with the same arguments. Release that key first."
)


class Member(Party):
    """One call, from when it comes to its batch or its cache until it has its outcome."""

    remedy = _REMEDY

    def __init__(self, run: Run, attempt: Attempt, keys: tuple[str, ...], costs: Sequence[Any]) -> None:
        """Call this in the context of its step."""
        self.run, self.attempt, self.node, self.keys, self.costs = (
            run,
            attempt,
            attempt.call.node,
            keys,
            costs,
        )
        self.args, self.kwargs = attempt.arguments()
        self.holds = run.blocked_holds()
        self.holders = tuple([hold for hold in holding.blocked_holds() if hold.keeps_others_out])
        self.essential = essential.get() if is_essential() else None
        self.shared: Shared | None = None
        self.is_cancelled = self.is_done = False
        self.record: Wait | None = None
        self._value: Any = MISSING
        self._error: BaseException | None = None
        self._is_kernels = False  # whether the error is one for the fallback

    def announce(self, kind: Literal["batch", "cache"], detail: str = "") -> None:
        if self.run.subscribers is not None:
            self.record = Wait(kind, self.attempt.execution, perf_counter(), detail)
            self.run.subscribers.tell("wait_start", self.record)

    def cancel(self) -> bool:
        self.is_cancelled = True
        if self.shared is not None:
            self.shared.cancel(self)
        return self.is_done

    def finish(
        self, value: Any = MISSING, error: BaseException | None = None, is_kernels: bool = False
    ) -> None:
        """There may be both a value and an error, if a thread returned after its timeout."""
        self._value, self._error, self._is_kernels, self.is_done = value, error, is_kernels, True
        if self.shared is not None:
            del self.shared.members[self]
            self.shared = None
            for hold in self.holds:
                hold.waits.pop(self, None)
        if self.record is not None and self.run.subscribers is not None:
            self.run.subscribers.end_wait(
                self.record, asyncio.CancelledError() if self.is_cancelled else error
            )

    def resume(self) -> None:
        self.run.parking.shared_ended(self.attempt)

    def deliver(self) -> None:
        attempt, value = self.attempt, self._value
        self._value = self.args = self.kwargs = MISSING
        if self._is_kernels or self._error is None:
            attempt.state = "running"
        del self.attempt  # which refers back to it
        if value is not MISSING:
            attempt.call.store(attempt.item[1].values, value)
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None

    def blockers(self) -> Sequence[Collection[Party]]:
        return () if self.shared is None else [(self.shared.progress,)]

    def __str__(self) -> str:
        return f"{self.node} waits for a call that it shares"


class Shared:
    """A subclass says when it begins, who may leave, and what each member gets."""

    part: Literal["batch", "cache"]

    def __init__(self, name: Hashable, first: Member) -> None:
        """While it takes more members, they find it by `name`."""
        self.name, self.node, self.resources, self.loop = (
            name,
            first.node,
            first.run.resources,
            first.run.loop,
        )
        self.plan = _plan_for(first.attempt.item[0], self.part)
        self.members: dict[Member, None] = {}
        self.run: Run | None = None
        self.progress = Progress(self.loop, f"the shared call of {self.node.type}", "has yet to end", _REMEDY)
        self.context = self.resources.sharing.context.copy()
        self.context.run(_run_under, (*first.holders, self.progress))
        self._task: asyncio.Task[None] | None = None
        self.resources.sharing.joinable[name] = self

    def add(self, member: Member) -> None:
        self.members[member] = None
        member.shared = self
        for hold in member.holds:
            hold.waits[member] = None
        self._note_run(member)
        if member.holds and self.progress.waits:
            try:
                check_new_wait(member)
            except Exception as error:
                member.finish(error=error)

    def cancel(self, member: Member) -> None:
        """The member leaves if it can. When all are cancelled, so is the execution."""
        if self.may_leave(member):
            member.finish()
        if self.run is not None and all(each.is_cancelled for each in self.members):
            self.close()
            self.run.stop()

    def may_leave(self, member: Member) -> bool:
        raise NotImplementedError

    def hand_out(self, value: Any, error: BaseException | None) -> None:
        """Finish each member."""
        raise NotImplementedError

    def close(self) -> None:
        """Take no more members."""
        if self.resources.sharing.joinable.get(self.name) is self:
            del self.resources.sharing.joinable[self.name]

    def begin(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Run, Activation]:
        first, runs = next(iter(self.members)), [member.run for member in self.members]
        self.run, execute = self.context.run(self.resources.sharing.begin, self.part, self.node.name, runs)
        activation = Activation(self.plan, (args, kwargs, first.keys, *first.costs))
        for member in self.members:
            self._note_run(member)
        self._task = start_hidden(self._carry_out(execute, activation), self.context)
        return self.run, activation

    def errors_for_all(self, error: BaseException | None) -> list[BaseException | None]:
        return [error if error is None or len(self.members) == 1 else copy_of(error) for _ in self.members]

    def end(self, value: Any, error: BaseException | None) -> None:
        members = list(self.members)
        self.close()
        self.progress.active = False
        self.hand_out(value, error)
        self.run = self._task = None
        for member in reversed(members):  # the ready list is a stack
            member.resume()

    async def _carry_out(self, execute: Execute, activation: Activation) -> None:
        try:
            await execute(activation.stages())
        except GeneratorExit:
            raise
        except BaseException as error:
            self.end(activation.results()[0], error)
        else:
            self.end(activation.results()[0], None)

    def _note_run(self, member: Member) -> None:
        if member.record is not None and self.run is not None:
            member.record.shared, member.record.began = self.run.info, perf_counter()


def _run_under(holds: Sequence[Hold]) -> None:
    holding.detach()
    for hold in holds:
        holding.enter(hold)


def _plan_for(step: Step, part: str) -> Plan:
    """A cache's miss goes on to the node's batch, if it has one. The fallback stays with each member."""
    if step.alone is None:
        policy = step.node.policy
        has_policy = policy is not None and (policy.timeout or policy.retry)
        policy = dataclasses.replace(policy, fallback=None) if policy and has_policy else None
        batch = step.node.batch if part == "cache" else None
        changes = {"cache": None, "batch": batch, "policy": policy}
        step.alone = Plan(frame_of(step.node, step.node.key_inputs > 0, part == "batch", **changes))
    return step.alone
