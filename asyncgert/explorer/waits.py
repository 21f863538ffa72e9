"""Locks and a queue whose waits the explorer can see. Outside a run they are like the real ones.

`Condition.wait` blocks on a lock that it makes for the purpose, and so do Event, Queue, Semaphore, Barrier
and Future. So one `Waiter` in that place covers them all.
"""

from __future__ import annotations

import _thread
import math
import queue
import threading
from typing import Any

from asyncgert.explorer import diagnosis, watchdog
from asyncgert.explorer.held_locks import SeenLock
from asyncgert.explorer.surroundings import Surroundings, present


class Waiter:
    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self.release, self.locked = self._lock.release, self._lock.locked

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if not blocking or (here := present()) is None:
            return self._lock.acquire(blocking, timeout)
        left = here.wait(lambda: not self.locked(), None if timeout < 0 else timeout)
        return self._block_the_loop(here, left) if left else self._lock.acquire(False)

    def _block_the_loop(self, here: Surroundings, seconds: float) -> bool:
        """Only a thread that is not ours could still end the wait."""
        if here.loop.is_over:
            seconds = min(seconds, watchdog.IDLE_SECONDS)
        if self._lock.acquire(True, -1 if seconds == math.inf else seconds):
            return True
        here.pass_time(seconds)
        return False


class Lock(Waiter, SeenLock):
    """A `threading.Lock` that the scenario's own code has made."""

    _is_held_in_a_run = False

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if (here := present()) is not None:
            here.let_others_go()
        if has_it := super().acquire(blocking, timeout):
            self._is_held_in_a_run = here is not None
        return has_it

    def _block_the_loop(self, here: Surroundings, seconds: float) -> bool:
        if not self._is_held_in_a_run:
            return super()._block_the_loop(here, seconds)
        if seconds == math.inf:
            raise diagnosis.blocked_loop(here.loop)
        here.pass_time(seconds)
        return False

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()


_RLockInPython: Any = vars(threading)["_PyRLock"]


class RLock(_RLockInPython, SeenLock):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._block = Lock()

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if (here := present()) is not None:
            here.let_others_go()
        return bool(super().acquire(blocking, timeout))

    __enter__ = acquire


class SimpleQueue(queue.SimpleQueue[Any]):
    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if block and (timeout is None or timeout >= 0) and (here := present()) is not None:
            left = here.wait(lambda: not self.empty(), timeout)
            timeout = None if left == math.inf else left
        return super().get(block, timeout)
