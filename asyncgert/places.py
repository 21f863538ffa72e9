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
        # By the instruction and the code's id, since hashing code is slow. Each entry holds its code,
        # so that no other can take that id. `_latest` is by the instruction alone, which mostly will do.
        self._answers: dict[tuple[int, int], tuple[CodeType, T | None]] = {}
        self._latest: dict[int, tuple[CodeType, T | None]] = {}

    def nearest(self) -> T:
        """The innermost answer. The function that asks must be one of those that have none."""
        frame = sys._getframe(2)
        while True:
            try:
                code, answer = self._latest[frame.f_lasti]
                if code is not frame.f_code:
                    answer = self._look_up(frame)
            except KeyError:
                answer = self._look_up(frame)
            if answer is not None:
                return answer
            if (outer := frame.f_back) is None:
                return self._otherwise(frame)
            frame = outer

    def _look_up(self, frame: FrameType) -> T | None:
        code, instruction = frame.f_code, frame.f_lasti
        if (known := self._answers.get((instruction, id(code)))) is None:
            if len(self._answers) > _MOST_REMEMBERED:
                self._answers.clear()
                self._latest.clear()
            known = self._answers[instruction, id(code)] = code, self._answer_at(frame)
        self._latest[instruction] = known
        return known[1]
