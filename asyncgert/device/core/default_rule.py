"""The default-stream rule: the default stream and the blocking streams wait for each other.

Read literally, each operation on the default stream follows the last one of every blocking stream. But the
default stream is a queue, so it need only name what came since its own previous operation:

    blocking a:  a1
    blocking b:  b1        b2
    default:          d1        d2      d1 names a1 and b1; d2 names only b2

So a blocking stream costs nothing while it is idle.
"""

from __future__ import annotations

from operator import attrgetter

from asyncgert.device.core.operation import Operation, StreamState


class DefaultStreamRule:
    def __init__(self) -> None:
        self._last_of_default: tuple[Operation, ...] = ()
        self._since: dict[
            StreamState, Operation
        ] = {}  # the last of each blocking stream that has had work after it

    def include(self, stream: StreamState, default: StreamState) -> None:
        """Make `stream` a blocking one. Until there is one, the default stream pays nothing for the rule."""
        stream.is_blocking = default.is_blocking = True
        self._last_of_default = () if default.last is None else (default.last,)

    def enqueue(self, op: Operation) -> tuple[Operation, ...]:
        """Note an operation of the default stream or of a blocking one, and return those that it follows."""
        if not op.stream.is_default:
            self._since[op.stream] = op
            return self._last_of_default
        self._last_of_default = (op,)
        if not self._since:
            return ()
        since, self._since = self._since, {}
        return tuple(sorted(since.values(), key=attrgetter("stream.id")))

    def forget(self, stream: StreamState) -> None:
        """`stream` is closed, and its work has ended."""
        self._since.pop(stream, None)
