"""A process's life as a rank: its check begins before the program does, and its report goes to the job."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import io
import multiprocessing
import os
import pickle
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from asyncgert.frontends.torch.patches import Patches
from asyncgert.frontends.torch.ranks.launch import LOOPBACK
from asyncgert.frontends.torch.ranks.messages import Ended, Failure, Found, OtherRankFailed, Stopped, Ticket
from asyncgert.frontends.torch.ranks.outcome import is_finding
from asyncgert.frontends.torch.running import Check
from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.frontends.torch.simulation import Simulation
from asyncgert.ordering.findings import quote
from asyncgert.source import calls, frames_of_threads, is_users, line_of, users_traceback
from asyncgert.trace import Trace
from asyncgert.trace.ranks import rank_records

_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Connection was likely closed")


def become_rank_on_arrival(ticket: Ticket) -> None:
    """In a new interpreter, which has yet to import the main script and to unpickle its Process."""
    rank, patches = _Rank(ticket), Patches()

    def prepare(prepare: Callable[..., None], data: Any) -> None:
        try:
            prepare(data)
        except BaseException as error:
            rank.run(partial(_raise, error))
            raise SystemExit(1) from None

    def bootstrap(bootstrap: Callable[..., Any], process: Any, *args: Any, **kwargs: Any) -> Any:
        patches.close()
        process.run = partial(rank.run, process.run)
        return bootstrap(process, *args, **kwargs)

    patches.wrap(spawn, "prepare", prepare)
    patches.wrap(BaseProcess, "_bootstrap", bootstrap)


def run_forked_rank(ticket: Ticket, run: Callable[[], object]) -> None:
    _Rank(ticket).run(run)


class _Rank:
    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._main_thread = ticket, threading.get_ident()
        self._answering = threading.RLock()
        self._has_returned = False  # from the program
        _redirect_output(ticket)
        for pipe in ticket.link, ticket.control:  # the job learns of its death when they close
            os.set_inheritable(pipe.fileno(), False)
            os.register_at_fork(after_in_child=pipe.close)
        if ticket.environment:
            self._act_as_under_torchrun()
        elif signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._interrupted)
        _stay_on_loopback()
        options = ticket.options
        self._trace = Trace(options.max_spans)
        self._check = Check(options, self._trace, ticket.link)
        self._check.on_finding(lambda finding: ticket.link.send(Found(finding)))
        with self._answering:
            threading.Thread(target=self._listen, name="asyncgert's listener", daemon=True).start()
            self._check.begin()

    def run(self, run: Callable[[], object]) -> None:
        if self._ticket.environment:  # so that a loader's workers start as they would in a new process
            multiprocessing.set_start_method(None, force=True)
        outcome = self._check.end_after(partial(self._run_program, run))
        error = outcome.error
        is_own = not (is_finding(error) or _is_due_to_another(error))
        is_own &= bool(self._ticket.environment) or not isinstance(error, KeyboardInterrupt)
        failure = _failure(error) if error is not None and is_own else None
        if self._ticket.environment:
            _exit_as_python_would()
        trace, outcome.report.trace = rank_records(self._trace), None
        self._ticket.link.send(
            Ended(outcome.report, outcome.has_launched, trace, failure, error is not None, is_finding(error))
        )
        if self._ticket.store_socket is not None:  # as under torchrun, the store lasts as long as any rank
            with suppress(EOFError, OSError):
                self._ticket.link.recv()
        if error is not None and not self._ticket.environment:  # whoever started it expects to hear
            raise SystemExit(1) if _is_due_to_another(error) else error

    def _run_program(self, run: Callable[[], object]) -> None:
        try:
            run()
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise
        self._has_returned = True

    def _act_as_under_torchrun(self) -> None:
        os.setsid()  # so that Ctrl-C reaches only the job, which first asks where each rank is
        atexit._clear()  # noqa: SLF001  # those are the fork server's
        os.environ.clear()
        os.environ.update(self._ticket.environment)
        if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
            torch.set_num_threads(max(1, int(threads)))
        torch.seed()  # all are forks of one process, and must not share its random numbers
        np.random.seed()
        if (listening := self._ticket.store_socket) is not None:
            host, port = listening.getsockname()
            options = {
                "wait_for_workers": False,
                "multi_tenant": True,
                "master_listen_fd": listening.detach(),
            }
            self._store = dist.TCPStore(host, port, is_master=True, **options)

    def _listen(self) -> None:
        """On a thread, as the program may be blocked where no signal handler runs. It also ends an orphan."""
        with suppress(EOFError, OSError):
            while True:
                self._ticket.control.recv()
                self._say_where()
        if self._ticket.environment:
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    def _interrupted(self, *_: object) -> None:
        """Ctrl-C reaches the program's own processes too, which would end before the job could ask."""
        with suppress(OSError):
            self._say_where()
        raise KeyboardInterrupt

    def _say_where(self) -> None:
        simulation = self._check.simulation
        with self._answering:
            unchecked, trace = list(simulation.unchecked), rank_records(self._trace)
            stopped = Stopped(self._where(), unchecked, simulation.has_launched, trace)
            # Once it has returned, its report is on the way. Whatever makes that is not the program's code.
            has_ended = Simulation.current is None or (self._has_returned and not self._check.world.waiting)
            self._ticket.control.send(None if has_ended else stopped)

    def _where(self) -> str | None:
        stack = calls(frames_of_threads().get(self._main_thread))  # a fork's begins with its parent's
        frames = list(takewhile(lambda frame: frame.f_code is not run_forked_rank.__code__, stack[::-1]))[
            ::-1
        ]
        users = [place for place, frame in enumerate(frames) if is_users(frame.f_code, TORCH_FOLDER)]
        waiting = self._check.world.waiting
        if not users:
            return f"was waiting for {waiting.what}" if waiting else None
        inside = [frame.f_code.co_name for frame in frames[users[-1] + 1 :] if is_users(frame.f_code)]
        doing = f"waiting for {waiting.what}" if waiting else f"in `{inside[-1]}`" if inside else "running"
        return f"was {doing} at {quote(line_of(frames[users[-1]]))}"


def _redirect_output(ticket: Ticket) -> None:
    """Unbuffered, as under torchrun, so that a rank which is killed loses none."""
    for number, (name, pipe) in enumerate(zip(("stdout", "stderr"), ticket.output, strict=True), 1):
        with pipe:
            os.dup2(pipe.fileno(), number)
        raw = io.FileIO(number, "w", closefd=False)
        setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True))


def _stay_on_loopback() -> None:
    """All the ranks are on this machine, whatever address the program names. Torch would listen on all."""

    def store(store: Any, host_name: str, port: int, *, is_master: bool, **options: Any) -> Any:
        if is_master:
            with suppress(OSError):  # this process has a server there already, which the store will share
                options["master_listen_fd"] = socket.create_server((LOOPBACK, port)).detach()
        return store(LOOPBACK, port, is_master=is_master, **options)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    rendezvous.TCPStore = partial(store, dist.TCPStore)


def _exit_as_python_would() -> None:
    """A fork skips this, but a script under torchrun does not."""
    atexit._run_exitfuncs()  # noqa: SLF001
    ctypes.CDLL(None).fflush(None)


def _raise(error: BaseException) -> None:
    raise error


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
    failure = failure._replace(is_echo=isinstance(error, RuntimeError) and bool(_LOST_PEER.search(summary)))
    with suppress(Exception):
        return failure._replace(error=pickle.dumps(error))
    return failure
