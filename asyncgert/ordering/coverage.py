"""How much work a program put on each stream. "Clean" says little if nothing could overlap."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from asyncgert.hooks import DeviceOperation, DeviceStream, Observer
from asyncgert.ordering.edits import split_device
from asyncgert.text import counted

_WORK = "launch", "copy", "collective"
_MOST_LISTED = 6


@dataclass(frozen=True)
class StreamCoverage:
    """One stream's share of a report's `coverage`."""

    rank: int | None
    """None unless the program ran in several processes."""
    device: int
    """The device's index."""
    stream: str
    """The stream's name."""
    launches: int
    """Its launches, copies and collectives."""


class Coverage(Observer):
    def __init__(self) -> None:
        self.launches: Counter[DeviceStream] = Counter()

    def submitted(self, op: DeviceOperation) -> None:
        if op.kind in _WORK:
            self.launches[op.stream] += 1

    def streams(self) -> list[StreamCoverage]:
        return [
            StreamCoverage(None, stream.device_index, _own_name(stream), count)
            for stream, count in sorted(
                self.launches.items(), key=lambda each: (each[0].device_index, each[0].id)
            )
        ]


def _own_name(stream: DeviceStream) -> str:
    return split_device(stream.name)[0] if stream.device_index else stream.name


def in_words(coverage: Sequence[StreamCoverage], is_clean: bool) -> str:
    ranks = Counter(each.rank for each in coverage)
    total = counted(sum(each.launches for each in coverage), "launch", "launches")
    if len(ranks) > 1:
        total += f" on {len(ranks)} ranks"
    if max(ranks.values()) == 1:
        verdict = ", so being clean says nothing about overlap" if is_clean else ""
        return f"{total}; {'each' if len(ranks) > 1 else 'it'} never used a second stream{verdict}"
    has_peers = len({each.device for each in coverage}) > len(ranks)
    by_name: Counter[str] = Counter()
    for each in coverage:
        by_name[f"{each.stream}:{each.device}" if has_peers and each.device else each.stream] += each.launches
    listed = [f"{count:,} on {name!r}" for name, count in by_name.most_common(_MOST_LISTED)]
    if len(by_name) > _MOST_LISTED:
        listed.append(f"and the rest on {counted(len(by_name) - _MOST_LISTED, 'other stream')}")
    return f"{total}: {', '.join(listed)}"
