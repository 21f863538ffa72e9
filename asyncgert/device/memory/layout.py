"""Which elements of an allocation a view names. A layout holds no memory, so a view of any size is cheap.

Column 1 of a 4 x 2 buffer is `Strided(offset=1, shape=(4,), strides=(2,))`, as in NumPy. What strides cannot
express, such as `x[[3, 0, 1]]`, is `Gathered`: a list of positions. The checker needs the exact bytes of
either.
"""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncgert.ranges import Ranges, merged_runs


@dataclass(slots=True)
class Strided:
    """The result of integers and slices. The offset and strides count elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def dense(cls, shape: tuple[int, ...], offset: int = 0) -> Strided:
        if len(shape) == 1:
            return cls(offset, shape, (1,))
        return cls(offset, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    def index(self, key: Any) -> Layout:
        if self.shape and all(self.shape):  # rows, which are most views, without NumPy's help
            if type(key) is int and 0 <= key < self.shape[0]:
                return Strided(self.offset + key * self.strides[0], self.shape[1:], self.strides[1:])
            if type(key) is slice and key.step is None and (rows := range(self.shape[0])[key]):
                shape = len(rows), *self.shape[1:]
                return Strided(self.offset + rows.start * self.strides[0], shape, self.strides)
        parts = key if isinstance(key, tuple) else (key,)
        shape = _hollow(self.shape)[key].shape
        if not all(map(_is_basic, parts)):
            return self._gather(key, shape)
        # Each part of the key uses up axes from the front, which is the end of this list.
        axes = list(zip(self.shape, self.strides, strict=True))[::-1]
        skipped = len(axes) - sum(part is not None and part is not ... for part in parts)
        offset, strides = self.offset, []
        for part in parts:
            if part is None:
                strides.append(0)
            elif part is ...:
                strides.extend(axes.pop()[1] for _ in range(skipped))
            elif isinstance(part, slice):
                length, stride = axes.pop()
                start, _, step = part.indices(length)
                offset += start * stride
                strides.append(step * stride)
            else:
                length, stride = axes.pop()
                offset += operator.index(part) % length * stride
        strides.extend(stride for _, stride in reversed(axes))
        return Strided(offset, shape, tuple(strides)) if all(shape) else Strided.dense(shape)

    def _gather(self, key: Any, shape: tuple[int, ...]) -> Gathered:
        # Axis by axis, so that the cost follows the size of the result and not that of the buffer.
        elements = np.full(shape, self.offset, np.intp)
        for axis, stride in zip(np.indices(self.shape, sparse=True), self.strides, strict=True):
            elements += np.broadcast_to(axis, self.shape)[key] * stride
        return Gathered(elements)

    def reshape(self, shape: tuple[int, ...]) -> Layout:
        dense = Strided.dense(self.shape)
        if all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, dense.strides, strict=True)):
            return Strided.dense(_hollow(self.shape).reshape(shape).shape, self.offset)
        return self._gather(..., self.shape).reshape(shape)

    def load(self, flat: NDArray[Any]) -> NDArray[Any]:
        if self.strides == (1,):
            return flat[self.offset : self.offset + self.shape[0]]
        size = flat.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat, self.offset * size, strides)

    def store(self, flat: NDArray[Any], array: NDArray[Any]) -> None:
        """Nothing to do: `load` gave a view."""

    def ranges(self, itemsize: int) -> Ranges:
        if not all(self.shape):
            return []
        if self.strides == (1,):
            return [(self.offset * itemsize, (self.offset + self.shape[0]) * itemsize)]
        # The order of the elements does not matter here, so turn each backward axis round.
        first, axes = self.offset, []
        for stride, length in zip(self.strides, self.shape, strict=True):
            if length > 1:
                first += min(stride, 0) * (length - 1)
                axes.append((abs(stride), length))
        # Axes that follow on from each other make one run of elements. The others repeat that run.
        run, outer = 1, []
        for stride, length in sorted(axes):
            if stride == run:
                run *= length
            else:
                outer.append((stride, length))
        if not outer:
            return [(first * itemsize, (first + run) * itemsize)]
        if len(outer) == 1 and outer[0][0] > run:  # evenly spaced, and so already sorted and separate
            [(stride, length)] = outer
            starts = range(first * itemsize, (first + stride * length) * itemsize, stride * itemsize)
            return [(start, start + run * itemsize) for start in starts]
        steps = np.ix_(*(np.arange(length) * stride for stride, length in outer))
        return merged_runs(np.ravel(first + sum(steps)) * itemsize, run * itemsize)


@dataclass(slots=True)
class Gathered:
    """The result of index arrays or masks: the position of every element."""

    elements: NDArray[np.intp]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    def index(self, key: Any) -> Layout:
        return Gathered(np.asarray(self.elements[key]))

    def reshape(self, shape: tuple[int, ...]) -> Layout:
        return Gathered(self.elements.reshape(shape))

    def load(self, flat: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(flat[self.elements])

    def store(self, flat: NDArray[Any], array: NDArray[Any]) -> None:
        flat[self.elements] = array

    def ranges(self, itemsize: int) -> Ranges:
        return merged_runs(self.elements * itemsize, itemsize)


Layout = Strided | Gathered


def _hollow(shape: tuple[int, ...]) -> NDArray[Any]:
    """An array that takes no memory. Using it leaves the rules, and the error messages, to NumPy."""
    return np.ndarray(shape, bool, b"\0", 0, (0,) * len(shape))


def _is_basic(part: object) -> bool:
    if isinstance(part, bool):
        return False
    return part is None or part is ... or isinstance(part, slice | int | np.integer)
