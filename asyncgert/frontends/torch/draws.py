"""The random numbers of a captured graph.

A capture draws none, so its end puts each generator back. Each replay draws new ones. But the captured code
may have rewound a generator, as checkpointing does to get the same dropout mask twice, and no operator shows
that. So each state that a generator had during the capture is a *mark*. When a replay comes to a mark for the
second time, the generator goes back to what it was at the first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from asyncgert.frontends.torch.private import generator_key


class Mark(NamedTuple):
    generator: Generator
    state: Tensor

    @classmethod
    def of(cls, *arguments: Any) -> Mark:
        """The present state of the generator among an operator's arguments, or else of the default one."""
        generator = next((each for each in arguments if isinstance(each, Generator)), torch.default_generator)
        return cls(generator, generator.get_state())

    @property
    def key(self) -> tuple[int, int]:
        return generator_key(self.generator), hash(self.state.numpy().tobytes())


class Draws:
    """Call its methods `unobserved`. What they return is for each replay to call."""

    def __init__(self) -> None:
        self._first: dict[int, Mark] = {}  # of each generator
        self._in_replay: dict[tuple[int, int], Tensor] = {}  # the state at each mark that it has passed

    def around(self, before: Mark) -> tuple[Callable[[], None], Callable[[], None]]:
        """What to do before and after an operator that has just drawn."""
        generator = before.generator
        self._first.setdefault(generator_key(generator), before)
        return self._seek(before), partial(self._note, generator, Mark.of(generator).key)

    def end(self) -> list[Callable[[], None]]:
        """What to do last."""
        last = [self._seek(Mark.of(first.generator)) for first in self._first.values()]
        for generator, state in self._first.values():
            generator.set_state(state)
        return last

    def begin_replay(self) -> None:
        self._in_replay.clear()

    def _seek(self, mark: Mark) -> Callable[[], None]:
        generator, key = mark.generator, mark.key

        def seek() -> None:
            generator.set_state(self._in_replay.setdefault(key, generator.get_state()))

        return seek

    def _note(self, generator: Generator, key: tuple[int, int]) -> None:
        self._in_replay[key] = generator.get_state()
