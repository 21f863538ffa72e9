"""When a node tries again."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from asyncgert.arguments import checked_count, is_amount
from asyncgert.errors import GraphError, InputError


@dataclass(frozen=True, slots=True)
class Retry:
    """Make up to `attempts` attempts in all. The pause starts at `backoff` seconds, and doubles."""

    attempts: int = 3
    """The most attempts, the first one included."""
    on: type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object] = (Exception,)
    """The exceptions that are worth another attempt, or a function that says whether an error is."""
    backoff: float | Callable[[int, Any], float] = 0.5
    """The seconds before the second attempt. A function gets the failed attempt's number and its error."""
    jitter: float = 0
    """Each pause is shortened by a random share of up to this, which is from 0 to 1."""
    max_backoff: float | None = None
    """The longest pause, in seconds."""

    def __hash__(self) -> int:
        return hash((self.attempts, self.jitter, self.max_backoff))  # a callable need not be hashable


def check_retry(retry: Retry) -> None:
    if not isinstance(retry, Retry):
        raise GraphError(f"retry must be an ag.Retry(attempts=...), not {retry!r}")
    checked_count(retry.attempts, "attempts", GraphError)
    if not (is_amount(retry.backoff) or callable(retry.backoff)):
        raise GraphError(f"backoff must be zero or more seconds, or a function, not {retry.backoff!r}")
    if not (is_amount(retry.jitter) and retry.jitter <= 1):
        raise GraphError(f"jitter must be a share from 0 to 1, not {retry.jitter!r}")
    if not (retry.max_backoff in (None, math.inf) or is_amount(retry.max_backoff)):
        raise GraphError(f"max_backoff must be zero or more seconds, or None, not {retry.max_backoff!r}")
    kinds = retry.on if isinstance(retry.on, tuple) else (retry.on,)
    if not (
        _is_predicate(retry.on) or all(isinstance(k, type) and issubclass(k, BaseException) for k in kinds)
    ):
        raise GraphError(
            f"Retry's `on` must be an exception class or a tuple of them, or a function, not {retry.on!r}"
        )


def pause_after(retry: Retry, attempt: int, error: Exception, draw: Callable[[], float]) -> float | None:
    """The seconds until the next attempt, or None if there is to be none. `draw` is as `random.random`."""
    on: Any = retry.on
    if attempt >= retry.attempts or not (on(error) if _is_predicate(on) else isinstance(error, on)):
        return None
    if not callable(retry.backoff):
        pause = math.ldexp(retry.backoff, min(attempt - 1, 64))
    elif not is_amount(pause := retry.backoff(attempt, error)):
        raise InputError(f"Retry's `backoff` returned {pause!r}; it must return zero or more seconds")
    if retry.max_backoff is not None:
        pause = min(pause, retry.max_backoff)
    return float(pause * (1 - retry.jitter * draw()) if retry.jitter else pause)


def _is_predicate(on: object) -> bool:
    return callable(on) and not isinstance(on, type)
