"""Stepping coroutines by hand, one after another. It is written twice: see `stepper.pyx`.

A coroutine's own `send` ends in a StopIteration, which costs more than a small kernel does. So here a
generator awaits each one, and yields DONE at its end.
"""

from __future__ import annotations

import time
import types
from collections.abc import Callable, Generator
from contextvars import Context
from typing import Any

DONE = object()
# A worker uses these at each step. Compiled, they are C calls.
perf_counter = time.perf_counter
run_in = Context.run


class Stepper:
    """`send(coroutine)` starts one, and `send(None)` or `throw(error)` resumes it.

    They return what it yields, or DONE when its value is in `result`. After an exception, make a new Stepper.
    """

    __slots__ = ("result", "send", "stepped", "throw")

    def __init__(self) -> None:
        self.result: Any = None
        self.stepped: Any = self._await_each()  # for `source.awaits`
        self.send: Callable[[Any], Any] = self.stepped.send
        self.throw: Callable[[Any], Any] = self.stepped.throw
        self.send(None)

    @types.coroutine
    def _await_each(self) -> Generator[Any, Any, None]:
        while (coroutine := (yield DONE)) is not None:
            self.result = yield from coroutine

    def is_running(self) -> bool:
        return bool(self.stepped.gi_running)

    def close(self) -> None:
        """Between two coroutines. It ends the generator, which refers back here."""
        next(self.stepped, None)
