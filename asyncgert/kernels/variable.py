"""Variables: arrays that a session owns and its graphs share."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from asyncgert.errors import GraphError
from asyncgert.graph.kernel import USE_MEMORY, kernel


class VariableShape(NamedTuple):
    origin: tuple[int, ...]  # as the model sees it
    storage: tuple[int, ...]  # as it lies in memory


class Variables(MutableMapping[str, Any]):
    """Arrays by name. A graph binds them at load: it sees later writes to an array, but not a new array."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[VariableShape, Any]] = {}

    def bind(self, name: str, storage: Any, origin_shape: Sequence[int] | None = None) -> None:
        """Like `variables[name] = storage`, for storage that is laid out in another shape than its origin."""
        if not hasattr(storage, "shape"):
            storage = np.asarray(storage)
        origin = storage.shape if origin_shape is None else origin_shape
        self._entries[name] = VariableShape(tuple(origin), tuple(storage.shape)), storage

    def shape(self, name: str) -> VariableShape:
        """Its `origin` shape, which a model sees, and the shape of its `storage`."""
        return self._entries[name][0]

    def __setitem__(self, name: str, storage: Any) -> None:
        if name not in self or self[name] is not storage:  # `variables[name] += 1` keeps the origin shape
            self.bind(name, storage)

    def __getitem__(self, name: str) -> Any:
        return self._entries[name][1]

    def __delitem__(self, name: str) -> None:
        del self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return f"<Variables {list(self)}>"


@kernel(name="SplitVariable", keys=[USE_MEMORY])
async def split_variable(variables: Variables, name: str) -> tuple[VariableShape, Any]:
    if name not in variables:
        raise GraphError(
            f"the session has no variable {name!r}; it has {sorted(variables)}. "
            f"Set session.variables[{name!r}] before loading the graph"
        )
    return variables.shape(name), variables[name]
