"""Small kernels and ways to steer a test by events, not by time."""

import asyncio
import functools
import inspect
import selectors
import sys
import textwrap
import threading
import weakref

import pytest

import asyncgert as ag

_hidden_tasks, _unregister_task = weakref.WeakSet(), asyncio._unregister_task
asyncio._unregister_task = lambda task: _hidden_tasks.add(task) or _unregister_task(task)


def every_task():
    """`asyncio.all_tasks()`, and those that the library hides from it."""
    loop = asyncio.get_running_loop()
    return asyncio.all_tasks() | {
        task for task in _hidden_tasks if task.get_loop() is loop and not task.done()
    }


async def settle(turns=30):
    """Let everything that can happen on the loop happen."""
    for _ in range(turns):
        await asyncio.sleep(0)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer whenever nothing is ready. It is not for threads."""

    def __init__(self):
        self.now, loop = 0.0, self

        class Jumping(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "everything waits, and no timer is set"
                loop.now += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self.now


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.run(test(*args, **kwargs))

    del run.__wrapped__  # or pytest-asyncio would take it
    run.__signature__ = inspect.signature(test)
    return run


def now():
    return round(asyncio.get_running_loop().time(), 6)


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


async def identity(value=None, *_):
    return value


async def add(*values):
    return sum(values)


async def forever(*_):
    await asyncio.Event().wait()


async def note(log, entry, *_):
    log.append(entry)
    return entry


async def release(resource, log):
    log.append(f"release {resource}")


async def fail(error, *_):
    raise error


def single(kernel, *args, **options):
    g = ag.GraphBuilder()
    return g.build({"out": g.call(kernel, *args, **options)})


async def run_once(graph, feeds=None, max_concurrency=None, **session_options):
    async with ag.Session(**session_options) as session:
        executor = await session.load(graph, max_concurrency=max_concurrency)
        return await executor.run(feeds)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def assert_nothing_left(session):
    assert not session._state.resources.keys.keys
    assert not [task for task in every_task() if task.get_name() == "asyncgert worker"]


def plant(monkeypatch, function, right, wrong):
    """Give `function` a bug, by replacing a piece of its source."""
    source = (
        textwrap.dedent(inspect.getsource(function))
        .removeprefix("@property\n")
        .removeprefix("@classmethod\n")
    )
    assert source.count(right) == 1
    names = dict(vars(sys.modules[function.__module__]))
    exec("from __future__ import annotations\n" + source.replace(right, wrong), names)
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


class Gate:
    """`wait` is a kernel that stays suspended until `open` is called."""

    def __init__(self):
        self.entered = asyncio.Event()
        self._opened = asyncio.Event()
        self.open = self._opened.set

    async def wait(self, value=None, *_):
        self.entered.set()
        await self._opened.wait()
        return value


class ThreadGate:
    """`wait` is a kernel that blocks its thread until `open` is called."""

    def __init__(self):
        self.entered = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._opened = threading.Event()
        self.open = self._opened.set

    def wait(self, value=None, *_):
        self._loop.call_soon_threadsafe(self.entered.set)
        assert self._opened.wait(30), "the test never opened the gate"
        return value
