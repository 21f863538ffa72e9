"""Telling the scenario's own `sys.exit`, which is a finding, from a request to end the process."""

from __future__ import annotations

import inspect
import itertools
import traceback
from types import FrameType

from asyncgert.explorer import diagnosis


def raise_if_from_outside(error: BaseException) -> None:
    """Pass on Ctrl-C and a signal handler's `sys.exit`, which surface in whatever code was running."""
    for leaf in diagnosis.leaves(error):  # anyio's task groups wrap even these
        if isinstance(leaf, KeyboardInterrupt) or (isinstance(leaf, SystemExit) and _left_a_handler(leaf)):
            raise leaf


def _left_a_handler(error: SystemExit) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(_handles_a_signal(inner, outer) for outer, inner in itertools.pairwise(frames))


def _handles_a_signal(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is passed the frame that it interrupts. `getsignal` would miss one that removes itself."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest is not None and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(argument is interrupted for argument in arguments)
