"""The names of a check's streams and tensors, and which of those a fix may use as code.

In `stager = Stager()` or `out = model(x)`, streams and tensors are made that are not the variable. Its
name still helps the reader to find them, but a fix must not call `wait_stream` or `record_stream` on it.
"""

from __future__ import annotations

import os
from collections import Counter

from asyncgert.frontends.torch.citing import stream_callers_frame
from asyncgert.frontends.torch.names import Assignment, assignment_in
from asyncgert.frontends.torch.shadows import TORCH_FOLDER
from asyncgert.source import users_frame

# torch's packages that return things other than the tensors they make: modules, optimisers, states.
_BUILDERS = tuple(
    os.path.join(TORCH_FOLDER[0], part)
    for part in ("nn/m", "nn/p", "optim", "distributed", "utils/data", "autograd/__init__", "serialization")
)


class Naming:
    def __init__(self, devices: int) -> None:
        self.assignment: Assignment | None = None  # that the user's line is evaluating
        self.tensors: set[str] = set()  # the names that are code for a tensor
        self._streams: set[str] = set()  # and for a stream
        self.hidden_streams: set[str] = set()  # those of a backend or a future, which no code can reach
        self._counts = Counter(("default", device) for device in range(devices))
        self._at_first = self._counts.copy()
        # A suite's tests share torch's pool of streams, but each has its own names for them.
        self._tests_counts: Counter[tuple[str, int]] | None = None
        self._tests_names: dict[tuple[str, int], tuple[str, bool]] = {}

    def name_or(self, default: str) -> str:
        return default if self.assignment is None else self.assignment.name.replace("[]", "[i]")

    def new_tensor(self) -> str:
        name, assignment = self.name_or("tensor"), self.assignment
        if assignment is not None and assignment.is_result and name not in self.tensors:
            if assignment.is_tensor is None:
                assignment.is_tensor = _is_called_directly()
            if assignment.is_tensor:
                self.tensors.add(name)
        return name

    def expect_several_tensors(self) -> None:
        """Then the variable may hold a tuple, as it does for `topk`."""
        if self.assignment is not None:
            self.assignment.is_tensor = False

    def new_stream(self, device: int, name: str | None = None) -> str:
        """`side`, `side_2` and so on, or `streams[0]`, `streams[1]` if they go into a list."""
        name, is_code = _stream_name(self._counts, device, name)
        if is_code:
            self._streams.add(name)
        return name

    def begin_test(self) -> None:
        self._tests_counts = self._at_first.copy()
        self._tests_names.clear()

    def hand_out(self, name: str, device: int) -> None:
        """The program gets this stream of the pool, which an earlier test may have named."""
        if self._tests_counts is not None and (name, device) not in self._tests_names:
            self._tests_names[name, device] = _stream_name(self._tests_counts, device, None)

    def stream_now(self, name: str, device: int) -> tuple[str, bool]:
        """What the present test calls that stream, and whether that is code for it."""
        if known := self._tests_names.get((name, device)):
            return known
        if any(name == taken and device == on for (_, on), (taken, _) in self._tests_names.items()):
            return f"earlier {name}", False
        return name, name in self._streams


def _stream_name(counts: Counter[tuple[str, int]], device: int, name: str | None) -> tuple[str, bool]:
    assignment = None if name else assignment_in(stream_callers_frame())
    name = name or (assignment.name if assignment else "stream")
    is_listed = name.endswith("[]")
    earlier = counts[key := (name, 0 if is_listed else device)]
    counts[key] += 1
    name = f"{name[:-2]}[{earlier}]" if is_listed else f"{name}_{earlier + 1}" if earlier else name
    return name, assignment is not None and assignment.is_result and (is_listed or not earlier)


def _is_called_directly() -> bool:
    user, frame = users_frame(TORCH_FOLDER), users_frame()
    while frame is not user and frame.f_back is not None:
        if frame.f_code.co_filename.startswith(_BUILDERS):
            return False
        frame = frame.f_back
    return True
