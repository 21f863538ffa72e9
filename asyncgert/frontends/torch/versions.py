"""Which releases of torch a check is known to fit. It relies on private parts, which may change."""

from __future__ import annotations

import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata

from asyncgert.errors import UnsupportedError
from asyncgert.extras import require_extra

TESTED = (2, 13), (2, 14)
_OURS = os.path.dirname(__file__) + os.sep


@cache
def installed_version() -> str:
    """Without importing torch. Empty if it is missing, or was not installed as a package."""
    try:
        return metadata.version("torch")
    except metadata.PackageNotFoundError:
        return ""


def is_tested() -> bool:
    return tuple(map(int, re.findall(r"\d+", installed_version())[:2])) in TESTED


def misfit(error: BaseException) -> UnsupportedError:
    tested = " or ".join(f"{major}.{minor}" for major, minor in TESTED)
    refusal = UnsupportedError(
        f"A check does not fit torch {installed_version()}: {error}. "
        f"Install torch {tested}, or a newer asyncgert."
    )
    refusal.__cause__ = error
    return refusal


@contextmanager
def fitting_torch() -> Iterator[None]:
    """Around code that takes hold of torch's private parts."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise misfit(error) from error


def require_torch(purpose: str) -> None:
    require_extra("torch", purpose)
    with fitting_torch():
        import_module(f"{__package__}.running")


def explained(error: BaseException) -> BaseException:
    """On an untested release, a stand-in that cannot take the arguments of its call does not fit."""
    if not isinstance(error, TypeError) or is_tested():
        return error
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return misfit(error) if files and files[-1] == f"{_OURS}patches.py" else error
