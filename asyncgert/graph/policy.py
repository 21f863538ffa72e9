"""What a node does when its kernel is slow or fails."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from asyncgert.arguments import plain
from asyncgert.errors import GraphError
from asyncgert.graph.kernel import Kernel, KernelOptions, as_kernel
from asyncgert.graph.retry import Retry, check_retry

_FALLBACK = "its fallback is called as fallback(error, *args, **kwargs), but"


@dataclass(frozen=True, slots=True)
class Policy:
    timeout: float | None
    retry: Retry | None
    fallback: Kernel[..., Any] | None

    def check_call(self, positional: int, keywords: Iterable[str]) -> None:
        """The fallback must take the node's arguments too."""
        try:
            if self.fallback is not None:
                self.fallback.check_call(1 + positional, keywords)
        except GraphError as error:
            raise GraphError(f"{_FALLBACK} {error}") from None


def policy_of(options: KernelOptions) -> Policy | None:
    """None for a node without one, which the scheduler runs by a shorter path."""
    timeout, retry, fallback = options.get("timeout"), options.get("retry"), options.get("fallback")
    if timeout is None and retry is None and fallback is None:
        return None
    if timeout is not None and not (isinstance(timeout, Real) and timeout > 0):
        raise GraphError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if retry is not None:
        check_retry(retry)
    try:
        return Policy(plain(timeout), retry, None if fallback is None else as_kernel(fallback))
    except GraphError as error:
        raise GraphError(f"{_FALLBACK} {error}") from None
