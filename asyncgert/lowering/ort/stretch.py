"""A stretch: operators that onnxruntime computes in one call.

onnxruntime must be told the types of its inputs, and a ComputeGraph need not know them: a feed may be
undeclared, and a user's operator returns what it likes. So a stretch opens a session for each combination
of types that it meets. If all its inputs are declared, there is one, which `open_now` can make beforehand.

onnxruntime also lacks some operators for some types, such as Conv for float64, and it says so only then.
A stretch that it refuses is cut in two, again and again, until the operator at fault is alone and gets its
NumPy body. The others stay with onnxruntime:

    [a b c d]  refused    ->    [a b]  runs,  [c d]  refused    ->    [c]  NumPy,  [d]  runs
"""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from onnxruntime import RunOptions
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from asyncgert import ops
from asyncgert.errors import ModelError
from asyncgert.graph.compute_types import TensorType, ValueType
from asyncgert.listeners import logger
from asyncgert.lowering.boundary import copy_output
from asyncgert.lowering.ort.catalog import Opsets
from asyncgert.lowering.ort.export import Step
from asyncgert.lowering.ort.session import InputType, Unexchangeable, open_session, type_key, type_of
from asyncgert.ops.spec import Array

_MOST_SIZES = 16

Feeds = dict[str, Any]
Program = Callable[[Feeds, RunOptions], Sequence[Any]]  # gives the stretch's outputs, in order


@dataclass(frozen=True)
class Setting:
    """What a stretch shares with its halves."""

    weights: Mapping[str, Array]
    declared: Mapping[str, ValueType]  # the inputs whose types are checked before they get here
    opsets: Opsets
    threads: Iterator[int]  # for each session that is opened; 0 leaves it to onnxruntime


class Stretch:
    """It may be run by several threads at once."""

    def __init__(
        self, steps: Sequence[Step], inputs: Sequence[str], outputs: Sequence[str], setting: Setting
    ):
        self.inputs, self.outputs = inputs, outputs
        self._steps, self._setting = steps, setting
        self._undeclared = [name for name in inputs if name not in setting.declared]
        self._shared_axes = _shared_axes({name: setting.declared.get(name) for name in inputs})
        self._programs: dict[Hashable, Program] = {}
        self._divided: Program | None = None
        self._opening = threading.Lock()

    def open_now(self) -> bool:
        """Open the session if the types are known. False if they are not, or onnxruntime refuses.

        Raises:
            ModelError: onnxruntime finds the operators invalid, and NumPy could not run them either.
        """
        if self._undeclared:
            return False
        try:
            self._programs[()] = self._session({name: self._setting.declared[name] for name in self.inputs})
        except (MemoryError, Unexchangeable, NoKernel):
            return False
        except Exception as error:
            if all(step.has_numpy_body or step.has_subgraphs for step in self._steps):
                return False
            raise ModelError(f"onnxruntime refuses the model: {error}") from None
        return True

    def run(self, feeds: Feeds, options: RunOptions) -> Sequence[Any]:
        """Once `options.terminate` is set, it raises before the next operator."""
        undeclared: Sequence[str] = self._undeclared
        # onnxruntime plans on the equal sizes of axes with one name. Our feeds need not keep to that.
        for axes in self._shared_axes:
            if len({feeds[name].shape[axis] for name, axis in axes}) > 1:
                undeclared = self.inputs
        for name in undeclared:
            if isinstance(feeds[name], np.generic):
                feeds[name] = np.asarray(feeds[name])
        key = tuple([type_key(feeds[name]) for name in undeclared])
        if key not in self._programs:
            with self._opening:
                if key not in self._programs:
                    types = {**self._setting.declared, **{name: type_of(feeds[name]) for name in undeclared}}
                    self._programs[key] = self._program({name: types[name] for name in self.inputs})
        program = self._programs[key]
        try:
            return program(feeds, options)
        except Exception as error:
            # An older version of an operator may refuse a rank that only a run reveals.
            may_be_version = program is not self._divided and any(s.is_older_version for s in self._steps)
            if options.terminate or not may_be_version:
                raise
            divided = self._divide(error)
        results = divided(feeds, options)
        self._programs[key] = divided  # only now, so that a bad feed does not slow the runs after it
        return results

    def _session(self, types: Mapping[str, InputType]) -> Program:
        steps, setting = self._steps, self._setting
        weights = {name: setting.weights[name] for name in _reads(steps) if name in setting.weights}
        session = open_session(steps, types, self.outputs, weights, setting.opsets, next(setting.threads))
        return partial(session.run, self.outputs)

    def _program(self, types: Mapping[str, InputType]) -> Program:
        try:
            return self._session(types)
        except MemoryError:
            raise
        except Exception as error:
            return self._divide(error)

    def _divide(self, refusal: Exception) -> Program:
        if self._divided is None:
            if len(self._steps) > 1:
                self._divided = self._in_halves()
            else:
                self._divided = self._on_numpy(refusal) if self._steps[0].has_numpy_body else self._by_size()
        return self._divided

    def _in_halves(self) -> Program:
        middle = len(self._steps) // 2
        first, second = self._steps[:middle], self._steps[middle:]
        halves = self._part(first, {*self.outputs, *_reads(second)}), self._part(second, {*self.outputs})

        def run(feeds: Feeds, options: RunOptions) -> Sequence[Any]:
            values = dict(feeds)
            for half in halves:
                if half.outputs:
                    results = half.run({name: values[name] for name in half.inputs}, options)
                    values.update(zip(half.outputs, results, strict=True))
            return [values[name] for name in self.outputs]

        return run

    def _part(self, steps: Sequence[Step], wanted: set[str]) -> Stretch:
        made = _writes(steps)
        available = {*self.inputs, *_writes(self._steps)}.difference(made)
        inputs = [name for name in _reads(steps) if name in available]
        return Stretch(steps, inputs, [name for name in made if name in wanted], self._setting)

    def _by_size(self) -> Program:
        """Some of onnxruntime's own operators must know their inputs' sizes, as EmbedLayerNormalization."""

        @lru_cache(_MOST_SIZES)
        def session_for(*types: InputType) -> Program:
            try:
                return self._session(dict(zip(self.inputs, types, strict=True)))
            except Exception as error:
                name = self._steps[0].proto.name
                raise ModelError(f"Node {name!r}: onnxruntime cannot run it: {error}") from None

        def run(feeds: Feeds, options: RunOptions) -> Sequence[Any]:
            return session_for(*(type_of(feeds[name], sized=True) for name in self.inputs))(feeds, options)

        return run

    def _on_numpy(self, refusal: Exception) -> Program:
        [step] = self._steps
        untold = [str(refusal)]  # until NumPy has done better: the inputs may just be wrong
        body, weights = ops.bind(step.spec), self._setting.weights
        inputs, outputs = list(step.proto.input), list(step.proto.output)

        def run(feeds: Feeds, options: RunOptions) -> Sequence[Any]:
            if options.terminate:
                raise InterruptedError
            results = body(*(feeds[name] if name in feeds else weights.get(name) for name in inputs))
            for reason in untold:
                untold.clear()
                logger.info(
                    "node %r runs on NumPy, as onnxruntime cannot run it: %s", step.proto.name, reason
                )
            by_name = dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))
            return [copy_output(by_name[name]) for name in self.outputs]  # fresh, as onnxruntime's are

        return run


def _reads(steps: Sequence[Step]) -> list[str]:
    return list(dict.fromkeys(name for step in steps for name in step.reads))


def _writes(steps: Sequence[Step]) -> list[str]:
    return [name for step in steps for name in step.proto.output if name]


def _shared_axes(types: Mapping[str, ValueType]) -> list[list[tuple[str, int]]]:
    """For each dimension that is named more than once, the inputs and axes that have it."""
    places = defaultdict(list)
    for name, declared in types.items():
        for axis, dim in enumerate(declared.shape or () if isinstance(declared, TensorType) else ()):
            if isinstance(dim, str):
                places[dim].append((name, axis))
    return [axes for axes in places.values() if len(axes) > 1]
