"""Arguments with holders inside lists, tuples and dicts.

A node's inputs are a flat row of values. So `g.call(f, {"a": [x, 1]}, y)` has the inputs (x, y), and a
template that puts their values back where the holders were: `[{"a": [<input 0>, 1]}, <input 1>]`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from asyncgert.errors import GraphError

CONTAINERS = (list, tuple, dict, set, frozenset)
_MAX_DEPTH = 100


@dataclass(frozen=True, slots=True)
class Template:
    """A container with holes. Each hole takes the input at a position, or another filled template."""

    blank: list[Any] | dict[Any, Any]
    holes: tuple[tuple[Any, int | Template], ...]
    finish: Callable[[Any], Any] | None  # turns the filled list back into its kind of tuple

    def fill(self, inputs: Sequence[Any]) -> Any:
        filled = copy.copy(self.blank)
        for key, hole in self.holes:
            filled[key] = inputs[hole] if isinstance(hole, int) else hole.fill(inputs)
        return filled if self.finish is None else self.finish(filled)


def contains(value: object, kind: type) -> bool:
    if not isinstance(value, CONTAINERS):  # most arguments, for which a search would cost ten times as much
        return isinstance(value, kind)
    return next(instances_in(value, kind), None) is not None


def instances_in(value: object, kind: type) -> Iterator[Any]:
    unseen, seen = [value], set()
    while unseen:
        item = unseen.pop()
        if isinstance(item, kind):
            yield item
        elif isinstance(item, CONTAINERS) and id(item) not in seen:
            seen.add(id(item))
            for parts in (item, item.values()) if isinstance(item, dict) else (item,):
                # A large flat constant is passed over at C's speed.
                if any(issubclass(each, (kind, *CONTAINERS)) for each in set(map(type, parts))):
                    unseen.extend(parts)


def cut_out(container: Any, kind: type, found: list[Any], depth: int = 0) -> Template:
    """Move each instance of `kind` to `found`. Parts without one stay the very same objects."""
    is_dict = isinstance(container, dict)
    if isinstance(container, set | frozenset) or (is_dict and contains(list(container), kind)):
        raise GraphError("a holder cannot be in a set or be a dict's key; use a list or a dict's value")
    if depth > _MAX_DEPTH:
        raise GraphError(f"a holder is more than {_MAX_DEPTH} containers deep; flatten the argument")

    is_tuple = isinstance(container, tuple)
    blank = list(container) if is_tuple else copy.copy(container)
    holes: list[tuple[Any, int | Template]] = []
    for key, item in container.items() if is_dict else enumerate(container):
        if isinstance(item, kind):
            holes.append((key, len(found)))
            found.append(item)
        elif contains(item, kind):
            holes.append((key, cut_out(item, kind, found, depth + 1)))
        else:
            continue
        blank[key] = None
    return Template(blank, tuple(holes), getattr(container, "_make", type(container)) if is_tuple else None)
