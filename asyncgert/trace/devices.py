"""What a trace calls its devices, and their tracks.

Peers share a clock, as do the ranks of one job, and any other two devices do not. A name says both:

    device             the first that the trace saw        its tracks:  upload
    device:1           that one's peer of index 1                       upload:1
    device 2           one with another clock                           upload (device 2)
    device 2:1         and its peer                                     upload:1 (device 2)
    rank 3             the device of a rank's process                   upload (rank 3)
    rank 3:1           one of several that this rank used               upload:1 (rank 3)
    job 2, rank 3      a rank of a later job                            upload (job 2, rank 3)
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple


class DeviceNames(NamedTuple):
    device: str
    memory: str  # its counter
    suffix: str  # of its tracks, after the stream's name


def peer_names(number: int, index: int) -> DeviceNames:
    """`number` counts the trace's clocks from 1."""
    peer = f":{index}" if index else ""
    if number == 1:
        return DeviceNames(f"device{peer}", f"memory{peer}", "")
    return DeviceNames(f"device {number}{peer}", f"memory{peer} (device {number})", f" (device {number})")


def rank_names(job: int, rank: int, index: int | None) -> DeviceNames:
    """`index` is None if the rank used only one device."""
    name = f"rank {rank}" if job == 1 else f"job {job}, rank {rank}"
    peer = "" if index is None else f":{index}"
    return DeviceNames(name + peer, f"memory{peer} ({name})", f" ({name})")


def clock_of(device: str) -> str:
    """A text that is equal for the devices that share a clock."""
    return re.sub(r"(?<=rank) \d+|:\d+", "", device)


def in_order(devices: Iterable[str]) -> list[str]:
    """Each once, by clock and then by rank and index."""

    def padded(name: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(12), name)

    return sorted(set(devices), key=lambda device: (padded(clock_of(device)), padded(device), device))
