"""Which line of the user's program the running code acts for."""

from __future__ import annotations

import sys
import warnings
from types import FrameType


def users_frame() -> FrameType:
    """The innermost frame that is neither ours nor the standard library's."""
    frame = sys._getframe()
    while frame.f_back is not None and _is_library(frame):
        frame = frame.f_back
    return frame


def _is_library(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package == "asyncgert" or package in sys.stdlib_module_names


def warn(warning: Warning) -> None:
    """Issue it at the user's line."""
    user, frame, level = users_frame(), sys._getframe(), 1
    while frame is not user and frame.f_back is not None:
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)
