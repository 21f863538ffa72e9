"""What a node does when its kernel is slow or fails."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

from asyncgert.arguments import checked_count
from asyncgert.errors import GraphError

if TYPE_CHECKING:
    from asyncgert.graph.kernel import Kernel


@dataclass(frozen=True, slots=True)
class Retry:
    """Make up to `attempts` attempts in all. The pause starts at `backoff` seconds, and doubles."""

    attempts: int = 3
    on: type[BaseException] | tuple[type[BaseException], ...] = (Exception,)
    backoff: float = 0.5


@dataclass(frozen=True, slots=True)
class Policy:
    timeout: float | None
    retry: Retry | None
    fallback: Kernel[..., Any] | None

    def pause_after(self, attempt: int, error: BaseException) -> float | None:
        """The seconds until the next attempt. None if there is to be none."""
        if self.retry is None or attempt >= self.retry.attempts or not isinstance(error, self.retry.on):
            return None
        return math.ldexp(self.retry.backoff, min(attempt - 1, 64))

    def check_call(self, positional: int, keywords: Iterable[str]) -> None:
        """The fallback must take the node's arguments too."""
        try:
            if self.fallback is not None:
                self.fallback.check_call(1 + positional, keywords)
        except GraphError as error:
            raise unfit_fallback(error) from None

    def check(self) -> None:
        if self.timeout is not None and not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise GraphError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        if (retry := self.retry) is None:
            return
        if not isinstance(retry, Retry):
            raise GraphError(f"retry must be an ag.Retry(attempts=...), not {retry!r}")
        checked_count(retry.attempts, "attempts", GraphError)
        if not (isinstance(retry.backoff, Real) and 0 <= retry.backoff < math.inf):
            raise GraphError(f"backoff must be zero or more seconds, not {retry.backoff!r}")
        kinds = retry.on if isinstance(retry.on, tuple) else (retry.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise GraphError(f"Retry's `on` must be an exception class or a tuple of them, not {retry.on!r}")


def unfit_fallback(error: GraphError) -> GraphError:
    return GraphError(f"its fallback is called as fallback(error, *args, **kwargs), but {error}")
