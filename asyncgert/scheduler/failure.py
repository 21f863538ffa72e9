"""What a failed run raises."""

from __future__ import annotations

import asyncio
import copy
import traceback
from contextlib import suppress
from types import MemberDescriptorType
from typing import Any

from asyncgert.errors import EndOfSequence, KernelError, OverloadedError
from asyncgert.graph import Node
from asyncgert.listeners import logger

_MOST_ERRORS_NOTED = 10
_MOST_NOTES = 32
_LONGEST_NOTE = 4000


class Failures:
    """The errors of one run, in order. Reporting empties it, as a traceback leads back to the run."""

    def __init__(self, graph: str, is_shared: bool) -> None:
        self._graph = graph
        self._is_shared = is_shared  # then each member's run names its own node
        self._errors: list[tuple[str | None, BaseException]] = []  # with the node, if any, in words

    def add(self, node: Node | None, error: BaseException, position: tuple[int, ...]) -> None:
        item = f" for item {''.join(f'[{index}]' for index in position)}" if position else ""
        self._errors.append((None if node is None else f"{node}{item}", error))

    def take_first(self) -> BaseException | None:
        """The first error, with notes that name its node and the other errors."""
        if not self._errors:
            return None
        node, first = self._errors.pop(0)
        if isinstance(first, asyncio.CancelledError):
            cause = first
            first = KernelError(
                f"{node or 'a worker'} was cancelled although its run was not; "
                "it may have awaited a task or future that someone else cancelled"
            )
            first.__cause__ = cause
        if node is not None and not (self._is_shared or isinstance(first, EndOfSequence)):
            add_note(first, f"raised by {node} in graph {self._graph!r}")
        self.report_beside(first, log=False)
        return first

    def report_beside(self, main: BaseException, *, log: bool) -> None:
        """Note the errors on `main`. Log them too if nobody is likely to look at it."""
        errors, self._errors = self._errors, []
        errors = [(node or "the scheduler", error) for node, error in errors if error is not main]
        for node, error in errors[:_MOST_ERRORS_NOTED]:
            add_note(main, f"{node} also failed: {summary(error)}")
        if (more := len(errors) - _MOST_ERRORS_NOTED) > 0:
            add_note(main, f"{more} more nodes failed; they are in the 'asyncgert' log")
        for node, error in errors if log else errors[_MOST_ERRORS_NOTED:]:
            if not isinstance(error, asyncio.CancelledError | EndOfSequence | OverloadedError):
                logger.error("%s failed as a run of %r was ending", node, self._graph, exc_info=error)


def summary(error: BaseException, *, with_notes: bool = False) -> str:
    """Its type and message. A note that quoted the notes of a shared exception would double them."""
    described = traceback.TracebackException(type(error), error, None, compact=True)
    if not with_notes:
        described.__notes__ = None
    return "".join(described.format_exception_only()).strip()


def copy_of(error: BaseException) -> BaseException:
    """For one of several runs that it fails, as each adds notes about itself.

    `copy.copy` comes second, since it calls `__init__` with `args`, which many exceptions do not take.
    """
    kind = type(error)
    try:
        twin = kind.__new__(kind, *error.args)
    except Exception:
        try:
            twin = copy.copy(error)
        except Exception:
            return error
    fields: list[Any] = [
        BaseException.args,
        BaseException.__traceback__,
        BaseException.__cause__,
        BaseException.__context__,
    ]
    fields += [
        each for base in kind.__mro__ for each in vars(base).values() if type(each) is MemberDescriptorType
    ]
    for field in fields:  # such as an OSError's `errno`, or the slots of a class
        with suppress(AttributeError, TypeError):
            if (value := field.__get__(error)) is not None or field.__objclass__.__module__ != "builtins":
                field.__set__(twin, value)
    vars(twin).update(
        {name: list(value) if name == "__notes__" else value for name, value in vars(error).items()}
    )
    return twin


class _Note(str):
    """A note of ours, which may be dropped. The user's own never are."""

    __slots__ = ()

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def add_note(error: BaseException, note: str) -> None:
    """One exception object may fail any number of runs, so it keeps only our first and latest notes."""
    if len(note) > _LONGEST_NOTE:
        note = f"{note[: _LONGEST_NOTE // 2]} [...] {note[-_LONGEST_NOTE // 2 :]}"
    with suppress(Exception):  # a frozen exception refuses notes
        if note not in getattr(error, "__notes__", ()):
            error.add_note(_Note(note))
            ours = [index for index, each in enumerate(error.__notes__) if type(each) is _Note]
            if len(ours) > _MOST_NOTES:
                del error.__notes__[ours[_MOST_NOTES // 2]]
