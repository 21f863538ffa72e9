"""`executor.each`: a run for each item of a source of any length, and their outputs as they end.

One task reads the source, and starts a task for each run. An item takes one of `limit` places when it is
read, and gives that back when the caller has got its outputs. So a slow caller holds the source back.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping
from typing import Any, Self

from asyncgert.errors import ArgumentError, FeedError, KernelError, StateError
from asyncgert.listeners import logger
from asyncgert.runtime.background import Background
from asyncgert.scheduler.failure import add_note
from asyncgert.waiting.outlast import wait_out

Feeds = Mapping[str, Any]
_END: Any = object()


class Results:
    def __init__(
        self,
        graph: str,
        source: Iterable[Feeds] | AsyncIterable[Feeds],
        admit: Callable[[], None],  # raises if no run may start
        run: Callable[[Feeds], Awaitable[dict[str, Any]]],
        limit: int,
        returns_exceptions: bool,
    ) -> None:
        if isinstance(source, Mapping | str | bytes) or not isinstance(source, Iterable | AsyncIterable):
            raise ArgumentError(
                f"each takes an iterable with a dict of feeds for each run of {graph!r}, not a "
                f"{type(source).__name__}; write [{{'name': value}}, ...]"
            )
        self._graph, self._source, self._admit, self._run = graph, source, admit, run
        self._returns_exceptions = returns_exceptions
        self._places = asyncio.Semaphore(limit)
        self._ended: deque[tuple[int, Feeds, Any]] = deque()  # with its outputs or its error
        self._tasks: dict[int, asyncio.Task[None]] = {}  # by item; -1 reads the source
        self._background: Background  # once it is entered
        self._source_error: BaseException | None = None
        self._is_entered = self._is_left = False

    async def __aenter__(self) -> Self:
        if self._is_entered:
            raise StateError("this `each` has been entered before; call executor.each again")
        self._admit()
        self._is_entered = True
        self._background = Background("`executor.each`")
        self._tasks[-1] = self._background.start(self._read())
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._is_left = True
        for task in self._tasks.values():
            if inspect.getcoroutinestate(task.get_coro()) != inspect.CORO_CREATED:  # type: ignore[arg-type]
                task.cancel()
        try:
            if self._tasks:
                await wait_out(asyncio.gather(*self._tasks.values(), return_exceptions=True))
        finally:
            self._background.end()
            self._ended.clear()
            self._source_error = None

    def __aiter__(self) -> Self:
        if not self._is_entered:
            raise StateError("write `async with executor.each(...) as results:`, and iterate inside that")
        return self

    async def __anext__(self) -> tuple[Feeds, Any]:
        while not self._ended:
            if not self._tasks:
                try:
                    raise StopAsyncIteration if self._source_error is None else self._source_error
                finally:
                    self._source_error = None  # its traceback holds this frame
            await self._background.wait()
        index, feeds, outputs = self._ended.popleft()
        self._places.release()
        if not isinstance(outputs, BaseException) or (
            self._returns_exceptions and isinstance(outputs, Exception)
        ):
            return feeds, outputs
        add_note(outputs, f"in the run for item {index} of the source")
        try:
            if isinstance(outputs, StopAsyncIteration):  # it would pass for the end of the results
                raise KernelError(
                    "a kernel raised StopAsyncIteration; raise ag.EndOfSequence instead"
                ) from outputs
            raise outputs
        finally:
            del outputs  # its traceback holds this frame

    async def _read(self) -> None:
        """If the source fails, the runs under way still end and are yielded. Its error comes after them."""
        count, items = 0, None
        try:
            items = aiter(self._source) if isinstance(self._source, AsyncIterable) else iter(self._source)
            take: Any = anext if isinstance(self._source, AsyncIterable) else _next
            try:
                while not self._is_left:
                    await self._places.acquire()
                    self._admit()
                    if (feeds := await take(items, _END)) is _END:
                        break
                    # A copy, as the source may fill the same dict again before this run starts.
                    running = self._run_one(count, feeds, dict(feeds) if isinstance(feeds, dict) else feeds)
                    self._tasks[count] = self._background.start(running, inside=True)
                    count += 1
                    del feeds, running
            finally:
                if inspect.isasyncgen(items):
                    await items.aclose()
                elif inspect.isgenerator(items):
                    items.close()
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._is_left and isinstance(error, Exception):
                logger.error(
                    "The source of `each` of %r failed as it was closed", self._graph, exc_info=error
                )
            self._source_error = error = _passed_on(error)
            add_note(
                error,
                f"`each` of graph {self._graph!r} had read {count} items of its source, and has yielded them "
                "all; to go on, call it again with the rest",
            )
        self._task_ended(-1)

    async def _run_one(self, index: int, feeds: Feeds, as_read: Feeds) -> None:
        try:
            if feeds is None:  # which `run` would take for no feeds
                raise FeedError(f"an item for graph {self._graph!r} is None; each must be a dict of feeds")
            if not self._is_left:
                self._ended.append((index, feeds, await self._run(as_read)))
        except GeneratorExit:
            raise
        except BaseException as error:
            self._ended.append((index, feeds, _passed_on(error)))
        self._task_ended(index)

    def _task_ended(self, index: int) -> None:
        del self._tasks[index]
        self._background.changed.set()


async def _next(items: Any, default: Any) -> Any:
    return next(items, default)


def _passed_on(error: BaseException) -> BaseException:
    """A cancellation that the caller did not ask for must not look like its own."""
    if not isinstance(error, asyncio.CancelledError):
        return error
    replacement = KernelError("the source of `each` was cancelled although its reader was not")
    replacement.__cause__ = error
    return replacement
