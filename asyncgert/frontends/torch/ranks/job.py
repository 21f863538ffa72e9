"""The processes of one check: it hears from them, and decides when they must stop.

One thread serves them all, since the program's own thread may be busy, as in `torch.multiprocessing.spawn`.
A rank writes when it likes, but is written to only while it waits, so no pipe can fill in both directions.
A rank exits when its pipes are closed, so none outlives this process, however that ends.
"""

from __future__ import annotations

import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import connection, util
from multiprocessing.process import BaseProcess
from typing import Any

from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.ranks.judge import Judge
from asyncgert.frontends.torch.ranks.messages import Ended, Failure, Found, Joined, Joining, Ticket
from asyncgert.frontends.torch.ranks.output import Relay
from asyncgert.frontends.torch.ranks.rank import GRACE, Rank

_TICK = 0.1  # seconds between its looks at the clock
_QUIET = 0.5  # seconds between its searches for a hang while some rank is still running
_START_UP = 20.0  # seconds that a new process may need before it can answer


class Job:
    """With a `size`, it has just so many ranks, and stops them all if one fails."""

    def __init__(self, options: Options) -> None:
        self.ranks: list[Rank] = []
        self.judges: dict[tuple[int, ...], Judge] = {}
        self.has_timed_out = False
        self.error: BaseException | None = None  # Ctrl-C, or a fault of its own thread
        self._options, self.size = options, options.ranks
        self._readers: dict[Any, Callable[[], object]] = {}
        self._pipes = ExitStack()  # its own ends
        self._relays: list[Relay] = []
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout
        self._is_closed = self._stops_all = self._can_interrupt = False
        self._thread = threading.Thread(target=self._serve, name="asyncgert's ranks", daemon=True)
        self._done = threading.Event()
        util.register_after_fork(self, lambda job: job._pipes.close())  # noqa: SLF001

    def start(self, process: BaseProcess, start: Callable[[Ticket], object], **more: Any) -> None:
        """`start` starts `process` such that it becomes a rank."""
        if self._done.is_set():
            raise self.error or RuntimeError("The check of this program's processes has ended.")
        taken = {rank.number for rank in self.ranks if self.size or rank.left_at is None}
        number = next(number for number in itertools.count() if number not in taken)
        (link, its_link), (control, its_control) = self._pipe(True), self._pipe(True)
        (out, its_out), (err, its_err) = self._pipe(False), self._pipe(False)
        with its_link, its_control, its_out, its_err:
            start(Ticket(self._options, its_link, its_control, (its_out, its_err), **more))
        assert process.pid is not None
        rank = Rank(number, process, process.pid, link, control, bool(self.size), process.daemon)
        relays = Relay("stdout", lambda: rank.number), Relay("stderr", lambda: rank.number)
        self._relays += relays
        self.ranks.append(rank)
        self._readers |= {
            link: partial(self._hear, rank),
            control: partial(self._hear_where, rank),
            out: partial(self._pass_on, out, relays[0]),
            err: partial(self._pass_on, err, relays[1]),
        }
        if self._thread.ident is None:
            self._news, self._wake = self._pipe(False)
            self._readers[self._news] = self._news.recv
            self._thread.start()
        self._wake_up()

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Meanwhile the timeout also ends a program that goes on waiting for its stopped processes.

        SIGINT would not do: a shell's background job ignores it, and a program may catch it.
        """
        with ExitStack() as undo:
            if self._deadline is not None and threading.current_thread() is threading.main_thread():
                before = signal.signal(signal.SIGURG, signal.default_int_handler)
                undo.callback(signal.signal, signal.SIGURG, before or signal.SIG_DFL)
                undo.callback(setattr, self, "_can_interrupt", False)
                self._can_interrupt = True
            yield

    def before_terminating(self, process: BaseProcess) -> None:
        """The program ends one of its own processes, as a Pool does. That is no failure."""
        for rank in self.ranks:
            if rank.process is process and not rank.is_terminated and not self._done.is_set():
                rank.is_terminated = True
                rank.ask_where()
                rank.has_answered.wait(_START_UP)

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
        try:
            self._is_closed = True
            self._stops_all |= not wait
            self._await_thread()
        except KeyboardInterrupt as interrupt:
            self.error, self._stops_all = interrupt, True
            self._await_thread()
        finally:
            for rank in self.ranks:
                rank.kill()
        self._pipes.close()
        for rank in self.ranks:
            rank.read_exit_code()

    def _pipe(self, duplex: bool) -> tuple[Any, Any]:
        ours, theirs = connection.Pipe(duplex)
        return self._pipes.enter_context(ours), theirs

    def _wake_up(self) -> None:
        with suppress(OSError):
            self._wake.send(None)

    def _await_thread(self) -> None:
        if self._thread.ident is not None:
            self._wake_up()
            self._done.wait()
            self._wake.close()

    # On its own thread

    def _serve(self) -> None:
        try:
            next_tick = next_search = 0.0
            while not (self._is_closed and all(rank.is_gone for rank in self.ranks)):
                self._read(_TICK)
                now = time.monotonic()
                for judge in self.judges.values():
                    judge.answer()
                    if judge.is_at_rest or now > next_search:
                        judge.search()
                next_search = now + _QUIET if now > next_search else next_search
                if now > next_tick:
                    self._keep_time(now)
                    next_tick = now + _TICK
            last = time.monotonic() + _QUIET  # for their last output, which a child of theirs may add to
            while self._read(0) and time.monotonic() < last:
                pass
            for relay in self._relays:
                relay.close()
        except BaseException as error:
            error.add_note("This is a fault in asyncgert, which has stopped the ranks.")
            self.error = error
            for rank in self.ranks:
                rank.kill()
                rank.has_answered.set()
        finally:
            self._done.set()

    def _read(self, timeout: float) -> bool:
        ready = connection.wait(list(self._readers), timeout)
        for source in ready:
            if reader := self._readers.get(source):
                reader()
        return bool(ready)

    def _keep_time(self, now: float) -> None:
        live = [rank for rank in self.ranks if not rank.is_gone]
        if self._deadline is not None and now > self._deadline:
            if live:
                self.has_timed_out = self._stops_all = True
                self._deadline = now + GRACE
            elif self.has_timed_out and self._can_interrupt and not self._is_closed:
                self._deadline = None  # the program still waits for them, as on a queue
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        if self._is_closed and all(rank.is_daemon for rank in live):  # Python's exit would end them too
            self._stops_all = True
        for rank in live:
            if not rank.is_stopping:
                if self._stops_all:
                    rank.stop_at = now
                else:
                    rank.stop_at = (rank.stop_at or now + GRACE) if self._is_doomed(rank) else None
            if rank.stop_at is not None and now >= rank.stop_at:
                if not self._stops_all and (absent := self._never_joins(rank)):
                    absent.failure = absent.failure or Failure("exited without joining the process group")
                rank.stop_further()

    def _is_doomed(self, rank: Rank) -> bool:
        judges = self.judges.values() if self.size else filter(None, [rank.judge])
        if any(judge.has_failed for judge in judges if len(judge.hosts) > 1):
            return True
        if self.size and any(each.failure or (each.ended and each.ended.is_cut_short) for each in self.ranks):
            return True
        return self._never_joins(rank) is not None

    def _never_joins(self, rank: Rank) -> Rank | None:
        """One that has left, without which `rank` cannot get through `init_process_group`."""
        if rank.joining <= sum(each.left_at is None for each in self.ranks):
            return None
        left = [each for each in self.ranks if each.left_at and (self.size or each.left_at > rank.began_at)]
        return min(left, key=lambda each: each.left_at or 0, default=None)

    def _hear(self, rank: Rank) -> None:
        try:
            message = rank.link.recv()
        except (EOFError, OSError):
            self._drop(rank.link)
            while rank.control in self._readers and rank.control.poll():
                self._hear_where(rank)
            rank.go()
            self._release_store()
            return
        if isinstance(message, Found):
            rank.findings.append(message.finding)
        elif isinstance(message, Joining):
            rank.joining = message.size
        elif isinstance(message, Joined):
            self._join(rank, message)
        elif isinstance(message, Ended):
            rank.ended = message
            rank.leave(message.failure, message.is_cut_short)
            rank.answered()
            self._release_store()
        elif rank.judge is not None and rank.host is not None:
            rank.judge.hear(rank.host.rank, message)

    def _join(self, rank: Rank, joined: Joined) -> None:
        if joined.processes not in self.judges:
            self.judges[joined.processes] = Judge(len(joined.processes))
        rank.joining, rank.judge = 0, self.judges[joined.processes]
        rank.host = rank.judge.hosts[joined.rank]
        rank.host.reply = rank.reply
        if len(joined.processes) > 1 and not self.size:
            rank.number = joined.rank

    def _release_store(self) -> None:
        """Rank 0 has stayed for its sake."""
        if sum(rank.left_at is not None for rank in self.ranks) == self.size:
            self.ranks[0].reply(None)

    def _hear_where(self, rank: Rank) -> None:
        try:
            stopped = rank.control.recv()
        except (EOFError, OSError):
            self._drop(rank.control)
            return
        rank.stopped = rank.stopped or stopped
        if stopped or rank.ended:  # otherwise its program has just ended, and its report is on the way
            rank.answered()

    def _pass_on(self, pipe: Any, relay: Relay) -> None:
        if chunk := os.read(pipe.fileno(), 1 << 16):
            relay.write(chunk)
        else:
            relay.close()
            self._drop(pipe)

    def _drop(self, pipe: Any) -> None:
        del self._readers[pipe]
        pipe.close()
