"""One process, as its job knows it: what it has said, and how it is stopped."""

from __future__ import annotations

import os
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import Any

from asyncgert.frontends.torch.ranks.judge import Host, Judge
from asyncgert.frontends.torch.ranks.messages import Ended, Failure, Stopped
from asyncgert.ordering.findings import Finding

GRACE = 3.0  # seconds for a rank to end by itself after another has failed, and again to say where it is


@dataclass(eq=False)
class Rank:
    number: int  # its label: its place among the processes, until it joins a process group
    process: BaseProcess
    pid: int
    link: Any
    control: Any
    leads_a_group: bool  # of the operating system's, which has its loaders' workers too
    is_daemon: bool
    began_at: float = field(default_factory=time.monotonic)
    left_at: float | None = None  # when its program ended, or it died
    host: Host | None = None
    judge: Judge | None = None
    joining: int = 0  # how many ranks it waits for in `init_process_group`
    findings: list[Finding] = field(default_factory=list)
    ended: Ended | None = None
    stopped: Stopped | None = None
    failure: Failure | None = None
    has_died: bool = False  # without a word, and not by our doing or the program's
    is_gone: bool = False
    is_terminated: bool = False  # by the program
    is_stopping: bool = False
    stop_at: float | None = None  # when it gets the next `stop_further`
    has_answered: threading.Event = field(default_factory=threading.Event)  # where it is, or how it ended
    _is_killed: bool = False

    def reply(self, reply: object) -> None:
        with suppress(OSError):  # it has died, of which the job hears next
            self.link.send(reply)

    def ask_where(self) -> None:
        with suppress(OSError):
            self.control.send(None)

    def stop_further(self) -> None:
        """First it is asked where it is. When it has answered, or has had the time to, it is killed."""
        if self.is_stopping:
            self.kill()
        else:
            self.ask_where()
        self.is_stopping, self.stop_at = True, time.monotonic() + GRACE

    def answered(self) -> None:
        self.has_answered.set()
        if self.is_stopping:
            self.kill()

    def kill(self) -> None:
        if self._is_killed:  # its id may be another process's by now
            return
        self._is_killed = True
        with suppress(OSError):
            if not self.is_gone:
                os.kill(self.pid, signal.SIGKILL)
        with suppress(OSError):
            if self.leads_a_group:
                os.killpg(self.pid, signal.SIGKILL)

    def leave(self, failure: Failure | None, is_cut_short: bool) -> None:
        self.left_at, self.failure, self.joining = time.monotonic(), failure, 0
        if self.host is not None:
            self.host.waiting, self.host.has_failed = None, is_cut_short
            self.host.ending = "has ended" if failure is None else failure.cause

    def go(self) -> None:
        """Its process has exited, and all that it said has been heard."""
        if self.ended is None:
            self.has_died = not (self.is_stopping or self.is_terminated)
            self.leave(Failure("was killed, or crashed") if self.has_died else None, True)
        self.is_gone = True
        self.kill()
        self.has_answered.set()

    def read_exit_code(self) -> None:
        """Only one reader gets it, so call this on the program's own thread."""
        with suppress(ValueError):  # the program has closed it
            if self.leads_a_group or self.ended is None:  # otherwise the program joins it, if it cares to
                self.process.join(GRACE)
            if self.has_died and (code := self.process.exitcode) is not None:
                name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
                self.failure = Failure(f"exited with status {code}" if code >= 0 else f"was killed by {name}")
