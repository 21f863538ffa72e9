"""The walk behind `source.users_line`, which every launch takes. It is written twice: see `places.pyx`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Generic, TypeVar

T = TypeVar("T")
_MOST_REMEMBERED = 20_000


class Places(Generic[T]):
    """Remembers what `answer_at` says of each instruction that it passes, where None means to go on outwards.

    If it says None of all frames, `otherwise` is asked about the outermost, or about None if there is none.
    """

    def __init__(
        self, answer_at: Callable[[FrameType], T | None], otherwise: Callable[[FrameType | None], T]
    ) -> None:
        self._answer_at, self._otherwise = answer_at, otherwise
        self._answers: dict[int, dict[int, T | None]] = {}  # by the code's id, since hashing code is slow
        self._codes: dict[int, CodeType] = {}  # so that no other code can take such an id

    def nearest(self) -> T:
        """The innermost answer. The function that asks must be one of those that have none."""
        frame = sys._getframe(2)
        while True:
            try:
                answer = self._answers[id(frame.f_code)][frame.f_lasti]
            except KeyError:
                answer = self._learn(frame)
            if answer is not None:
                return answer
            if (outer := frame.f_back) is None:
                return self._otherwise(frame)
            frame = outer

    def _learn(self, frame: FrameType) -> T | None:
        if len(self._codes) > _MOST_REMEMBERED:
            self._answers.clear()
            self._codes.clear()
        answer, code = self._answer_at(frame), frame.f_code
        self._codes[id(code)] = code
        self._answers.setdefault(id(code), {})[frame.f_lasti] = answer
        return answer
