"""Who has to give a resource back."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Protocol

from asyncgert.device.operation import Operation


class Named(Protocol):
    @property
    def name(self) -> str: ...


class Title:
    """The title to a stream, event, notify or allocation. It does not keep the user's handle alive."""

    __slots__ = ("_give_back", "_handle", "ended", "made", "name", "owner")

    def __init__(self, handle: Named, made: Operation, give_back: Callable[[Title], object] | None) -> None:
        self.name = handle.name
        self.made = made
        self.owner = made.owner
        self.ended: str | None = None  # why
        self._handle: weakref.ref[Named] | None = weakref.ref(handle)
        self._give_back = give_back
        if give_back is not None:
            made.owner.adopt(self)

    @property
    def is_abandoned(self) -> bool:
        """Nobody can use the resource again, nor give it back."""
        return self._handle is None or self._handle() is None

    def end(self, why: str) -> None:
        if self.ended is None:
            self.ended = why
            self.owner.titles.pop(self, None)
            give_back, self._give_back = self._give_back, None
            if give_back is not None:
                give_back(self)
            # Queued work may keep the handle, and so this, for a long time.
            self._handle = None
            del self.made

    def __str__(self) -> str:
        by = "" if self.made.run is None else f" by {self.made.owner}"
        return f"made at {self.made.where}{by}"
