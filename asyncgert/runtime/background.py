"""The runs of `executor.stream` and `executor.each`, which go on while their caller does other things.

It may read a flow meanwhile, whose generator has a key that these runs want. That is no deadlock:

    async with executor.stream(first) as a, executor.stream(second) as b:   # b waits for a's key
        async for ... in a: ...

Reading `b` first would be one. So the caller's progress depends on the runs only while it waits for them.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Collection, Coroutine, Sequence
from typing import Any

from asyncgert.scheduler.flow import REMEDY, check_flow_wait
from asyncgert.waiting import holding
from asyncgert.waiting.holding import Hold, Progress
from asyncgert.waiting.outlast import hide
from asyncgert.waiting.waitfor import Party


class Background:
    """Make it in the caller's task, and begin the runs in its `context`."""

    def __init__(self, who: str, has_flows: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.context = contextvars.copy_context()
        self.context.run(holding.delegate, with_progress=False)
        self.progress: Progress | None = None  # only near a flow, as each wait under it costs a search
        if has_flows or _progress_of_this_task():
            self.progress = Progress(self._loop, who, "has yet to give its next output", REMEDY)
            self.context.run(holding.enter, self.progress)

    def start(self, work: Coroutine[Any, Any, None], *, inside: bool = False) -> asyncio.Task[None]:
        """`inside` is for a task that one of its own starts. The loop's task factory may be eager."""
        return hide(asyncio.Task(work, loop=self._loop, context=None if inside else self.context))

    def end(self) -> None:
        if self.progress is not None:
            self.progress.active = False

    async def wait(self, but_for: Hold | None = None) -> None:
        """Until `changed` is set. `but_for` is the caller's attention to these very runs."""
        self.changed.clear()
        holds = [hold for hold in _progress_of_this_task() if hold is not but_for] if self.progress else ()
        if not holds:
            await self.changed.wait()
            return
        with holding.blocking(wait := _Wait(self), holds):
            await check_flow_wait(wait)
            await self.changed.wait()


class _Wait(Party):
    remedy = REMEDY

    def __init__(self, background: Background) -> None:
        self._background = background

    def blockers(self) -> Sequence[Collection[Party]]:
        progress = self._background.progress
        return () if progress is None or self._background.changed.is_set() else [(progress,)]

    def __str__(self) -> str:
        return "that reader waits for another output"


def _progress_of_this_task() -> list[Hold]:
    return [hold for hold in holding.blocked_holds() if not hold.keeps_others_out]
