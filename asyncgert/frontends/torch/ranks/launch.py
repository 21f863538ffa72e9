"""Starting processes as ranks: the program's own, and those of `--ranks`."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import socket
import uuid
from collections.abc import Callable
from functools import partial
from multiprocessing import spawn
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from asyncgert.errors import DeviceArgumentError, StateError
from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.ranks.job import Job
from asyncgert.frontends.torch.ranks.messages import Ticket
from asyncgert.frontends.torch.ranks.outcome import Outcome
from asyncgert.ordering.findings import Report

_RANKS_SIDE = "asyncgert.frontends.torch.processes"  # by name, as it imports torch
LOOPBACK = "127.0.0.1"


def run_ranks(fn: Callable[[], object], size: int, options: Options) -> tuple[Outcome, Job]:
    """As `torchrun --nproc-per-node`. The ranks are forks of one process that has imported torch."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise StateError(
            "each rank imports the main script, and this one then starts ranks again. "
            'Put the call of `check_torch` under `if __name__ == "__main__":`.'
        )
    try:
        pickled = pickle.dumps(fn)
    except Exception as error:
        raise DeviceArgumentError(
            "with `ranks`, the function and its arguments go to other processes, so they must pickle. "
            f"Define it at the top level of a module, and bind arguments with `functools.partial`. ({error})"
        ) from error
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([_RANKS_SIDE])
    job, outcome = Job(options), Outcome(Report())
    try:
        with socket.create_server((LOOPBACK, 0)) as store:
            shared = _shared_environment(size, store.getsockname()[1])
            for rank in range(size):
                process = context.Process(target=_call, args=(pickled,), name=f"rank {rank}")
                environment = shared | dict.fromkeys(["RANK", "LOCAL_RANK", "ROLE_RANK"], str(rank))
                start = partial(start_with_ticket, process.start, needs_main=b"__main__" in pickled)
                job.start(process, start, environment=environment, store_socket=None if rank else store)
    except BaseException as error:
        outcome.error = error
    job.end(wait=outcome.error is None)
    return outcome, job


def start_with_ticket(start: Callable[[], object], ticket: Ticket, needs_main: bool = True) -> None:
    """For a new interpreter. The first thing that it unpickles begins its check, ahead of `__main__`."""
    prepare, method = spawn.get_preparation_data, multiprocessing.get_start_method(allow_none=True)

    def prepare_rank(name: str) -> dict[str, Any]:
        data = {key: each for key, each in prepare(name).items() if needs_main or "init_main" not in key}
        return {**data, "asyncgert": _OnArrival(ticket)}

    try:
        with mock.patch.object(spawn, "get_preparation_data", prepare_rank):
            start()
    finally:
        multiprocessing.set_start_method(method, force=True)  # starting has fixed it, as a side effect


class _OnArrival:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._ticket,)


def _arrive(ticket: Ticket) -> None:
    ranks_side("become_rank_on_arrival")(ticket)


def ranks_side(name: str) -> Any:
    """A function that runs in the new process."""
    return resolve_name(f"{_RANKS_SIDE}:{name}")


def _call(pickled: bytes) -> None:
    """Unpickled only here, so that an error in importing the function's module is the rank's failure."""
    pickle.loads(pickled)()


def _shared_environment(size: int, port: int) -> dict[str, str]:
    return {
        **({"OMP_NUM_THREADS": "1"} if size > 1 else {}),
        **os.environ,
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"], str(size)),
        **dict.fromkeys(["GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"], "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
    }
