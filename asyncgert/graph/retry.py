"""When a node tries again."""

import math
from dataclasses import dataclass
from numbers import Real

from asyncgert.arguments import checked_count
from asyncgert.errors import GraphError


@dataclass(frozen=True, slots=True)
class Retry:
    """Make up to `attempts` attempts in all. The pause starts at `backoff` seconds, and doubles."""

    attempts: int = 3
    """The most attempts, the first one included."""
    on: type[BaseException] | tuple[type[BaseException], ...] = (Exception,)
    """The exceptions that are worth another attempt."""
    backoff: float = 0.5
    """The seconds before the second attempt."""


def check_retry(retry: Retry) -> None:
    if not isinstance(retry, Retry):
        raise GraphError(f"retry must be an ag.Retry(attempts=...), not {retry!r}")
    checked_count(retry.attempts, "attempts", GraphError)
    if not (isinstance(retry.backoff, Real) and 0 <= retry.backoff < math.inf):
        raise GraphError(f"backoff must be zero or more seconds, not {retry.backoff!r}")
    kinds = retry.on if isinstance(retry.on, tuple) else (retry.on,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise GraphError(f"Retry's `on` must be an exception class or a tuple of them, not {retry.on!r}")
