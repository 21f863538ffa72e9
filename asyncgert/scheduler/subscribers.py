"""Who hears of a run."""

from __future__ import annotations

from collections.abc import Iterable
from contextvars import ContextVar
from time import perf_counter
from weakref import WeakValueDictionary

from asyncgert.hooks import Execution, Subscriber, Wait, outcome_of
from asyncgert.listeners import Listeners

# Set only in runs that have subscribers, so it may belong to an enclosing run.
current_execution: ContextVar[Execution | None] = ContextVar("asyncgert.execution", default=None)
_END_AFTER_ERROR = "execute_end, after a kernel's error,"  # as the log words it


class Subscribers(Listeners[Subscriber]):
    """A session's subscribers. A run with a `trace=` gets an *extension*, which adds that trace's recorder.

    A subscriber that raises is removed from the session's list and from every extension.
    """

    def __init__(self, members: Iterable[Subscriber], base: Subscribers | None = None) -> None:
        super().__init__(Subscriber, members)
        self._base = base
        self._extensions: WeakValueDictionary[tuple[Subscriber, ...], Subscribers] = WeakValueDictionary()

    def extended(self, others: tuple[Subscriber, ...]) -> Subscribers:
        extension = self._extensions.get(others)
        if extension is None:
            new = [other for other in others if all(other is not each for each in self.members)]
            extension = self._extensions[others] = Subscribers([*self.members, *new], self)
        return extension

    def replace(self, members: Iterable[Subscriber]) -> None:
        super().replace(members)
        every_end = self.methods[_END_AFTER_ERROR] = self.methods["execute_end"]
        self.methods["execute_end"] = [each for each in every_end if not _is_for_errors_only(each[1])]
        self.starts, self.ends = self.methods["execute_start"], self.methods["execute_end"]
        wanted = [getattr(method, "most_ahead", None) for _, method in self.methods["key_wait_start"]]
        self.most_ahead = None if None in wanted else max(filter(None, wanted), default=0)

    def remove(self, member: Subscriber) -> None:
        if self._base is not None:
            return self._base.remove(member)
        for subscribers in self, *self._extensions.values():
            Listeners.remove(subscribers, member)
        return None

    def start(self, execution: Execution) -> None:
        """Call this in the kernel's context."""
        current_execution.set(execution)
        self.tell("execute_start", execution)

    def end(self, execution: Execution, error: BaseException | None) -> None:
        execution.end, execution.outcome = perf_counter(), outcome_of(error)
        self.tell("execute_end" if error is None else _END_AFTER_ERROR, execution, error)

    def end_wait(self, wait: Wait, error: BaseException | None) -> None:
        wait.end, wait.outcome = perf_counter(), outcome_of(error)
        self.tell("wait_end", wait, error)


def _is_for_errors_only(method: object) -> bool:
    return getattr(method, "errors_only", None) is True
