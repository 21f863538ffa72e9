"""Whether moving the clock would bring some unfinished work any nearer.

It would if a chain of waits leads from that work's stream to a stream that can run:

    consumer (wanted)  ->  notify  ->  producer (can run)

The question is asked at every step of the clock, and either end of the chain may be crowded. Ten thousand
wanted streams may stand still while one producer runs, or one may be wanted among ten thousand that wait. So
the driver searches from both ends in step, and the end that has less to look at gives the answer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain
from typing import TypeVar

from asyncgert.device.core.operation import Operation, StreamState
from asyncgert.device.core.signal import Signal, signal_of
from asyncgert.waiting.waitfor import Party

T = TypeVar("T")
Waited = StreamState | Operation | Signal


def leads_to_runnable(streams: Iterable[Party]) -> bool:
    return any(map(_can_run, _walk(streams, _waits_for)))


def are_linked(wanted: Collection[Party], runnable: Iterable[Waited]) -> bool:
    """As `leads_to_runnable(wanted)`, from both ends.

    The way back knows only waits for operations and signals. So `wanted` must have every stream that a task
    waits for, no record may be in line for an event slot, and there may be no collectives.
    """
    # Whichever walk runs out first has seen all that there is, and so proves that there is no chain.
    both_ways = zip(_walk(wanted, _waits_for), _walk(runnable, _holds_up), strict=False)
    return any(_can_run(ahead) or behind in wanted for ahead, behind in both_ways)


def _walk(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Depth first. It yields the end of every edge, seen before or not, so that no step is a long one."""
    seen: set[T] = set()
    path = [iter(starts)]
    while path:
        node = next(path[-1], None)
        if node is None:
            path.pop()
            continue
        yield node
        if node not in seen:
            seen.add(node)
            path.append(iter(neighbours(node)))


def _can_run(party: Party) -> bool:
    return isinstance(party, StreamState) and party.blocker is None and bool(party.queue)


def _waits_for(party: Party) -> Iterable[Party]:
    return chain.from_iterable(party.blockers())


def _holds_up(waited: Waited) -> Iterable[Waited]:
    if isinstance(waited, StreamState):
        return waited.queue
    if isinstance(waited, Signal):
        return waited.waiting
    # Any other watcher stands for the operation itself, which has been seen.
    streams = (each if isinstance(each, StreamState) else waited for each in waited.watchers or ())
    signal = signal_of(waited) if waited.kind == "record" else None
    return streams if signal is None else chain([signal], streams)
