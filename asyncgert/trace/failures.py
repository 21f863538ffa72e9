"""What a trace keeps of an exception: a few short texts, and never the exception, which holds values."""

from __future__ import annotations

import os
import re
import traceback
from functools import lru_cache

from asyncgert.source import Location, is_installed, is_ours, is_users

Failure = dict[str, str]  # details of a span or a run: "error", and perhaps "raised_at" and "message"
_LONGEST_MESSAGE = 1000
_MOST_CAUSES = 8  # they may form a ring
_POOL_NOTE = "In the pool's process:"  # `remote.py` sends a traceback as text, since pickling drops it


def describe_failure(
    error: BaseException, with_message: bool, site: tuple[str, int] | None = None
) -> Failure:
    """`site` stands in for the line of an error that no code of the user's has raised."""
    failure = {"error": type(error).__name__}
    if (site := _raised_at(error) or site) is not None:
        failure["raised_at"] = brief_location(site)
    if with_message and (message := _message(error)):
        failure["message"] = message
    return failure


@lru_cache(maxsize=4096)  # which also lets records share the text
def brief_location(site: tuple[str, int]) -> str:
    """Without its folder, as traces are made to be passed around."""
    return str(Location(os.path.basename(site[0]), site[1]))


def _raised_at(error: BaseException) -> Location | None:
    """The user's innermost line, or else an installed library's.

    An error that we raise, such as a timeout, has neither. Its cause shows where the kernel stood.
    """
    for _ in range(_MOST_CAUSES):
        if lines := _lines(error):
            return next((line for line in reversed(lines) if not is_installed(line.file)), lines[-1])
        cause = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
        if cause is None:
            break
        error = cause
    return None


def _lines(error: BaseException) -> list[Location]:
    """Those of its traceback that are not ours, the innermost last."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [Location(frame.f_code.co_filename, line) for frame, line in frames if is_users(frame.f_code)]
    notes = vars(error).get("__notes__")
    for note in notes if isinstance(notes, list) else ():
        if isinstance(note, str) and note.startswith(_POOL_NOTE):
            found = re.findall(r'^  File "(.*)", line (\d+), in ', note, re.MULTILINE)
            lines += [Location(file, int(line)) for file, line in found if not is_ours(file)]
    return lines


def _message(error: BaseException) -> str:
    try:
        message = "".join(str(error)[: _LONGEST_MESSAGE + 1])  # a subclass of str could hold values
    except Exception:  # a user's `__str__` may raise anything
        return ""
    return message if len(message) <= _LONGEST_MESSAGE else message[:_LONGEST_MESSAGE] + "..."
