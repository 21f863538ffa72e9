"""Where `asyncgert explore` makes its runs: in processes of its own, or on a Dask cluster."""

import importlib
import inspect
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import FrameType

from asyncgert.cli.terminal import BadInput
from asyncgert.explorer.campaign import BATCHES
from asyncgert.explorer.harness import Scenario
from asyncgert.extras import require_extra

_MOST_JOBS = 4096  # more must be a typing mistake
_MOST_PROCESSES = 61 if sys.platform == "win32" else BATCHES  # Windows' limit, or one for each batch
_SECONDS_TO_UNWIND = 1.0
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


def open_pool(jobs: int, address: str | None, scenario: Scenario) -> AbstractContextManager[Executor | None]:
    if jobs > _MOST_JOBS:
        raise BadInput(
            f"--jobs {jobs} is over the limit of {_MOST_JOBS}; give the number of cores ({os.cpu_count()})"
        )
    if address is None:
        return _processes(min(jobs, _MOST_PROCESSES)) if jobs > 1 else nullcontext()
    if jobs > 1:
        raise BadInput("--jobs and --dask are two places to run; give one of them")
    return _cluster(address, scenario)


@contextmanager
def _cluster(address: str, scenario: Scenario) -> Iterator[Executor]:
    require_extra("dask", "--dask")
    distributed, cloudpickle = map(importlib.import_module, ("distributed", "cloudpickle"))
    if module := inspect.getmodule(scenario):  # the cluster's machines do not have the file
        cloudpickle.register_pickle_by_value(module)
    try:
        client = distributed.Client(address)
    except Exception as error:  # each of Dask's transports refuses in its own way
        raise BadInput(
            f"cannot connect to --dask {address!r}: {str(error) or type(error).__name__}\n"
            "give the address that a running `dask scheduler` prints, such as tcp://HOST:8786"
        ) from None
    with client:
        yield client.get_executor()


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    """A pool that Ctrl-C and SIGTERM end at once. Left to itself, it would finish every batch it began."""
    others = multiprocessing.active_children()
    pool = ProcessPoolExecutor(count, initializer=_end_with_parent)

    def kill_workers() -> None:
        for worker in multiprocessing.active_children():
            if worker not in others:
                worker.kill()

    def stop(number: int, frame: FrameType | None) -> None:
        status = 128 + number  # as a shell reports a death by this signal
        # This process runs the scenario too, which may swallow the exit or have a thread that holds it up.
        deadline = threading.Timer(_SECONDS_TO_UNWIND, os._exit, [status])
        deadline.daemon = True
        deadline.start()
        kill_workers()
        pool.shutdown()  # now: in Python 3.11 a pool with dead workers raises if its batches get cancelled
        sys.exit(status)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in _signals_not_ignored():
                stack.callback(signal.signal, number, signal.signal(number, stop))
        stack.callback(kill_workers)  # a pool that could start only some of them leaves those waiting
        yield stack.enter_context(pool)


def _signals_not_ignored() -> list[signal.Signals]:
    """A shell makes its background jobs ignore Ctrl-C, and we keep that."""
    return [number for number in _STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]


def _end_with_parent() -> None:
    """Make a worker die of a signal without a traceback, and follow a parent that is killed outright."""
    for number in _signals_not_ignored():
        signal.signal(number, signal.SIG_DFL)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def follow() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=follow, daemon=True).start()
