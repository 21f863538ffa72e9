"""The user's stack at a finding, as a traceback that a debugger can open."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from types import FrameType, TracebackType

from asyncgert import source
from asyncgert.device import Device
from asyncgert.explorer import diagnosis
from asyncgert.explorer.choices import Follow
from asyncgert.explorer.diagnosis import Stack
from asyncgert.explorer.harness import Harness
from asyncgert.explorer.loop import DeterministicLoop
from asyncgert.explorer.schedule import Schedule
from asyncgert.hooks import DeviceOperation, Observer
from asyncgert.ordering.findings import Finding


class _StackCatcher(Observer):
    """Keeps the stack from which one operation was submitted."""

    def __init__(self, op_id: int | None) -> None:
        self._op_id = op_id
        self.stack: Stack = []

    def submitted(self, op: DeviceOperation) -> None:
        if op.id == self._op_id:
            callers = diagnosis.users_stack(source.calls())
            self.stack = [(_frozen(frame, line), line) for frame, line in callers]


def traceback_at(harness: Harness, finding: Finding) -> TracebackType | None:
    """Run the finding's schedule again. The stack is that of its exception, last operation or hung wait."""
    catcher = _StackCatcher(max(finding.op_ids, default=None))
    raised: list[BaseException] = []

    async def watched(device: Device) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, DeterministicLoop)
        loop.errors = raised
        device.add_observer(catcher)
        await harness.scenario(device)

    schedule = Schedule.parse(finding.schedule)
    replace(harness, scenario=watched).for_replay(schedule).run(Follow(schedule.departures))
    errors = [leaf for error in raised for leaf in diagnosis.leaves(error)]
    own = [diagnosis.stack_of(error) for error in errors if diagnosis.from_error(error).key == finding.key]
    # A scenario that hangs is cancelled in the end, which shows where it waited.
    stacks = *own, catcher.stack, *map(diagnosis.stack_of, errors)
    result = None
    for frame, line in reversed(next(filter(None, stacks), [])):
        result = TracebackType(result, frame, -1, line)
    return result


def _frozen(frame: FrameType, line: int) -> FrameType:
    """A copy with the variables as they are now. The scenario goes on, and its loops would change them."""
    code = frame.f_code
    # Python cannot make a frame, so we run a line that has its file, number and name, and returns its own.
    text = "\n" * (line - code.co_firstlineno) + "__import__('sys')._getframe()"
    stub = compile(text, code.co_filename, "eval")
    stub = stub.replace(co_name=code.co_name, co_firstlineno=code.co_firstlineno)
    copy: FrameType = eval(stub, frame.f_globals, dict(frame.f_locals))
    return copy
