"""A process's life as a rank: its check begins before the program does, and its report goes to the job."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from asyncgert.frontends.torch.ranks.messages import Ended, Failure, Found, OtherRankFailed, Stopped, Ticket
from asyncgert.frontends.torch.ranks.outcome import is_finding
from asyncgert.frontends.torch.running import Check
from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.ordering.findings import quote
from asyncgert.source import calls, frames_of_threads, is_users, line_of, users_traceback
from asyncgert.trace import Trace
from asyncgert.trace.ranks import rank_records


def become_rank_on_arrival(ticket: Ticket) -> None:
    """In a new interpreter, which has yet to unpickle its Process."""
    rank, bootstrap = _Rank(ticket), BaseProcess._bootstrap  # type: ignore[attr-defined]  # noqa: SLF001

    def run_as_rank(process: Any, *args: Any, **kwargs: Any) -> Any:
        patch.stop()
        run = process.run
        process.run = lambda: rank.run(run)
        return bootstrap(process, *args, **kwargs)

    patch = mock.patch.object(BaseProcess, "_bootstrap", run_as_rank)
    patch.start()


def run_forked_rank(ticket: Ticket, run: Callable[[], object]) -> None:
    _Rank(ticket).run(run)


class _Rank:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._main_thread = ticket, threading.get_ident()
        for number, (name, pipe) in enumerate(zip(("stdout", "stderr"), ticket.output, strict=True), 1):
            with pipe:
                os.dup2(pipe.fileno(), number)
            setattr(sys, name, open(number, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115
        if ticket.environment:
            self._act_as_under_torchrun()
        options = ticket.options
        self._trace = Trace(options.max_spans)
        self._check = Check(options, self._trace, ticket.link)
        self._check.on_finding(lambda finding: ticket.link.send(Found(finding)))
        threading.Thread(target=self._stop_when_told, name="asyncgert's listener", daemon=True).start()
        self._check.begin()

    def run(self, run: Callable[[], object]) -> None:
        if self._ticket.environment:  # so that a loader's workers start as they would in a new process
            multiprocessing.set_start_method(None, force=True)
        outcome = self._check.end_after(lambda: _run_to_exit(run))
        error = outcome.error
        is_own = error is not None and not (is_finding(error) or _is_due_to_another(error))
        failure = _failure(error) if error is not None and is_own else None
        trace, outcome.report.trace = rank_records(self._trace), None
        self._ticket.link.send(
            Ended(outcome.report, outcome.has_launched, trace, failure, error is not None, is_finding(error))
        )
        if self._ticket.store_socket is not None:  # as under torchrun, the store lasts as long as any rank
            self._ticket.link.recv()
        if error is not None and not self._ticket.environment:  # whoever started it expects to hear
            raise SystemExit(1) if _is_due_to_another(error) else error

    def _act_as_under_torchrun(self) -> None:
        os.setsid()  # so that Ctrl-C reaches only the job, which first asks where each rank is
        os.environ.clear()
        os.environ.update(self._ticket.environment)
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            torch.set_num_threads(max(1, int(threads)))
        torch.seed()  # all are forks of one process, and must not share its random numbers
        np.random.seed()
        if (listening := self._ticket.store_socket) is not None:
            # `init_process_group` would listen on every interface. It shares this server instead.
            host, port = listening.getsockname()
            options = {
                "wait_for_workers": False,
                "multi_tenant": True,
                "master_listen_fd": listening.detach(),
            }
            self._store = dist.TCPStore(host, port, is_master=True, **options)

    def _stop_when_told(self) -> None:
        """On a thread, as the program may be blocked where no signal handler runs. It also ends an orphan."""
        with suppress(EOFError, OSError):
            self._ticket.control.recv()
            self._ticket.control.send(Stopped(self._where(), list(self._check.simulation.unchecked)))
        if self._ticket.environment:
            os.killpg(0, 9)
        os._exit(1)

    def _where(self) -> str:
        frames = calls(frames_of_threads()[self._main_thread])
        users = [place for place, frame in enumerate(frames) if is_users(frame.f_code, TORCH_FOLDER)]
        if not users:
            return "was outside the program's own code"
        inside = [frame.f_code.co_name for frame in frames[users[-1] + 1 :] if is_users(frame.f_code)]
        waiting = self._check.world.waiting
        doing = f"waiting for {waiting.what}" if waiting else f"in `{inside[-1]}`" if inside else "running"
        return f"was {doing} at {quote(line_of(frames[users[-1]]))}"


def _run_to_exit(run: Callable[[], object]) -> None:
    try:
        run()
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise


def _is_due_to_another(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, OtherRankFailed):
        error = error.__cause__ or error.__context__
    return error is not None


def _failure(error: BaseException) -> Failure:
    if isinstance(error, SystemExit):
        if not isinstance(error.__context__, Exception):
            return Failure(f"called sys.exit({error.code!r})")
        error = error.__context__  # `torch.multiprocessing.spawn` turns an exception into an exit
    summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    failure = Failure(f"raised {summary}", users_traceback(error))
    with suppress(Exception):
        return failure._replace(error=pickle.dumps(error))
    return failure
