"""The processes of one check: it hears from them, stops them, and makes one report of theirs.

One thread serves them all, since the program's own thread may be busy, as in `torch.multiprocessing.spawn`.
A rank writes when it likes, but is written to only while it waits, so no pipe can fill in both directions.
"""

from __future__ import annotations

import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing import connection
from multiprocessing.process import BaseProcess
from typing import Any

from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.ranks.judge import Host, Judge
from asyncgert.frontends.torch.ranks.messages import (
    Ended,
    Failure,
    Found,
    Joined,
    Joining,
    Stopped,
    Ticket,
)
from asyncgert.ordering.findings import Finding

_QUIET = 0.5  # seconds without news, after which it looks for a hang though some rank is still running
_GRACE = (
    3.0  # seconds for the others to end by themselves after a failure, and then again to say where they are
)


@dataclass(eq=False)
class Rank:
    number: int  # its label: its place among the processes, until it joins a process group
    process: BaseProcess
    link: Any
    control: Any
    pid: int
    is_daemon: bool
    host: Host | None = None
    judge: Judge | None = None
    joins: int = 0  # how often it has begun to join a group of all the ranks
    is_joining: bool = False
    findings: list[Finding] = field(default_factory=list)
    ended: Ended | None = None
    stopped: Stopped | None = None
    is_gone: bool = False


class Job:
    """With a `size`, it has just so many ranks, and stops them all if one fails."""

    def __init__(self, options: Options) -> None:
        self.ranks: list[Rank] = []
        self.judges: dict[tuple[int, ...], Judge] = {}
        self.failures: list[tuple[Rank, Failure]] = []
        self.has_timed_out = False
        self.interrupt: KeyboardInterrupt | None = None
        self._options, self.size = options, options.ranks
        self._readers: dict[Any, Callable[[], object]] = {}
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        self._stop_at: float | None = None
        self._is_stopping = self._is_closed = False
        self._thread: threading.Thread | None = None
        self._done = threading.Event()

    def start(self, process: BaseProcess, start: Callable[[Ticket], object], **more: Any) -> None:
        """`start` starts `process` such that it becomes a rank."""
        taken = {rank.number for rank in self.ranks if self.size or not rank.is_gone}
        number = next(number for number in itertools.count() if number not in taken)
        (link, its_link), (control, its_control) = connection.Pipe(), connection.Pipe()
        (out, its_out), (err, its_err) = connection.Pipe(duplex=False), connection.Pipe(duplex=False)
        with its_link, its_control, its_out, its_err:
            start(Ticket(self._options, its_link, its_control, (its_out, its_err), **more))
        rank = Rank(number, process, link, control, process.pid or 0, process.daemon)
        readers: dict[Any, Callable[[], object]] = {
            link: partial(self._hear, rank),
            control: partial(self._hear_stopped, rank),
        }
        readers[out] = partial(self._relay, rank, out, "stdout", bytearray())
        readers[err] = partial(self._relay, rank, err, "stderr", bytearray())
        if self.size:  # its own children may keep its pipes open after it has been killed
            readers[process.sentinel] = partial(self._exited, rank)
        self.ranks.append(rank)
        if self._thread is None:
            self._news, self._wake = connection.Pipe(duplex=False)
            self._readers[self._news] = self._news.recv
            self._thread = threading.Thread(target=self._serve, name="asyncgert's ranks", daemon=True)
            self._thread.start()
        self._readers |= readers
        self._wake.send(None)

    @property
    def has_ended(self) -> bool:
        """Whether it has had processes, and none is left."""
        for rank in self.ranks:
            with suppress(ValueError):  # the program has closed it
                if rank.process.is_alive():
                    return False
        return bool(self.ranks)

    def end(self, wait: bool) -> None:
        """Return when all its processes are gone. Without `wait`, or at Ctrl-C, they are stopped first."""
        if self._thread is None:
            return
        # Python's exit would end the daemons too.
        is_awaited = wait and not all(rank.is_daemon or rank.is_gone for rank in self.ranks)
        self._is_closed, self._stop_at = True, self._stop_at if is_awaited else 0
        try:
            self._wake.send(None)
            self._done.wait()
        except KeyboardInterrupt as interrupt:
            self.interrupt, self._stop_at = interrupt, 0
            self._wake.send(None)
            self._done.wait()
        finally:
            self._kill()

    def _serve(self) -> None:
        try:
            while not (self._is_closed and all(rank.is_gone for rank in self.ranks)):
                ready = connection.wait(list(self._readers), _QUIET)
                self._read(ready)
                for judge in self.judges.values():
                    judge.answer()
                    if not ready or judge.is_at_rest:
                        judge.search()
                self._keep_time()
            self._kill()
            while ready := connection.wait(list(self._readers), 0):  # their last output
                self._read(ready)
        finally:
            self._kill()
            self._done.set()

    def _read(self, ready: list[Any]) -> None:
        for source in ready:
            if reader := self._readers.get(source):
                reader()

    def _keep_time(self) -> None:
        now = time.monotonic()
        is_doomed = self.failures or any(judge.verdict for judge in self.judges.values())
        is_doomed = is_doomed or any(rank.ended and rank.ended.is_cut_short for rank in self.ranks)
        if self._stop_at is None and self.size and (is_doomed or self._never_joins()):
            self._stop_at = now + _GRACE
        if self._deadline is not None and now > self._deadline and not all(r.is_gone for r in self.ranks):
            self._deadline, self._stop_at, self.has_timed_out = None, now, True
        if self._stop_at is None or now < self._stop_at:
            return
        for rank in [rank for rank in self.ranks if not rank.is_gone]:
            if self._is_stopping:
                self._gone(rank)
            else:
                with suppress(OSError):
                    rank.control.send(None)
        self._is_stopping, self._stop_at = True, now + _GRACE

    def _never_joins(self) -> bool:
        """Whether a rank has exited while the others wait for it in `init_process_group`."""
        joins = max((rank.joins for rank in self.ranks if rank.is_joining), default=0)
        for rank in self.ranks:
            if rank.ended and rank.joins < joins:
                self.failures.append((rank, Failure("exited before `init_process_group`, where others wait")))
                return True
        return False

    def _hear(self, rank: Rank) -> None:
        try:
            message = rank.link.recv()
        except (EOFError, OSError):
            del self._readers[rank.link]
            if not self.size:
                self._gone(rank)
            return
        if isinstance(message, Found):
            rank.findings.append(message.finding)
        elif isinstance(message, Joining):
            rank.is_joining = message.size == self.size
            rank.joins += rank.is_joining
        elif isinstance(message, Joined):
            self._join(rank, message)
        elif isinstance(message, Ended):
            rank.ended = message
            self._end(rank, message.failure, message.is_cut_short)
        elif rank.judge is not None and rank.host is not None:
            rank.judge.hear(rank.host.rank, message)

    def _join(self, rank: Rank, joined: Joined) -> None:
        if joined.processes not in self.judges:
            self.judges[joined.processes] = Judge(len(joined.processes))
        rank.is_joining, rank.judge = False, self.judges[joined.processes]
        rank.host = rank.judge.hosts[joined.rank]
        rank.host.reply = partial(_reply, rank.link)
        if len(joined.processes) > 1:
            rank.number = joined.rank

    def _hear_stopped(self, rank: Rank) -> None:
        del self._readers[rank.control]
        with suppress(EOFError, OSError):
            rank.stopped = rank.control.recv()

    def _exited(self, rank: Rank) -> None:
        del self._readers[rank.process.sentinel]
        self._gone(rank)

    def _gone(self, rank: Rank) -> None:
        for pipe in rank.link, rank.control:  # what it said last may be unread
            while not rank.is_gone and pipe in self._readers and pipe.poll():
                self._readers[pipe]()
        if not rank.is_gone and rank.ended is None:
            self._end(rank, None if self._is_stopping else Failure(self._cause_of_death(rank)), True)
        rank.is_gone = True

    def _cause_of_death(self, rank: Rank) -> str:
        # A program that starts its own processes reads their exit codes, and only one reader gets each.
        code = rank.process.exitcode if self.size else None
        if code is None:
            return "was killed, or crashed"
        return f"exited with status {code}" if code >= 0 else f"was killed by {signal.Signals(-code).name}"

    def _end(self, rank: Rank, failure: Failure | None, is_cut_short: bool) -> None:
        if failure is not None:
            self.failures.append((rank, failure))
        if sum(bool(each.ended or each.is_gone or each is rank) for each in self.ranks) == self.size:
            _reply(self.ranks[0].link, None)  # which has stayed, for the store's sake
        if rank.host is not None:
            rank.host.waiting, rank.host.has_failed = None, is_cut_short
            rank.host.ending = "has ended" if failure is None else failure.cause

    def _relay(self, rank: Rank, pipe: Any, name: str, pending: bytearray) -> None:
        """Pass on its output, in whole lines."""
        pending += (chunk := os.read(pipe.fileno(), 1 << 16))
        lines = pending.split(b"\n")
        pending[:] = lines.pop()
        if not chunk:
            del self._readers[pipe]
            lines += [pending] if pending else []
        with suppress(OSError, ValueError):  # nobody is listening, which must not stop the ranks
            for line in lines:
                text = line.decode(errors="backslashreplace")
                print(f"[rank {rank.number}] {text}", file=getattr(sys, name), flush=True)

    def _kill(self) -> None:
        """Each rank of a job with a size leads a process group, which has its loaders' workers too."""
        for rank in self.ranks:
            with suppress(OSError):
                if self.size:
                    os.killpg(rank.pid, signal.SIGKILL)
            if rank.ended is None and self._is_stopping:
                with suppress(OSError, ValueError):
                    rank.process.kill()


def _reply(link: Any, reply: object) -> None:
    with suppress(OSError):  # it has died, of which the job hears next
        link.send(reply)
