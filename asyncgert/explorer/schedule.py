"""The schedule string, such as `s1-cuda-tv-42e3da-3.1-0.2-f52`.

    s1       the version of the format
    cuda     the device's profile, which is left out for `ascend`
    t        timeouts may fire early
    v        the run used threads, or something else that is virtual here (`surroundings.py`)
    42e3da   the run's fingerprint
    3.1      a departure: take 3 defaults, then option 1
    0.2      another: at the very next choice, option 2
    f52      check digits, which catch a string that was mistyped or cut short

All numbers but the version are hexadecimal. Each letter switches on choices that the first release lacked, so
its strings, which have none, still meet the choices that they were saved with.
"""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass, field

from asyncgert.errors import ScheduleError

VERSION = 1  # would go up if the choices under the same letters, or their order, changed
FINGERPRINT_BITS = 24
# Pasting adds quotes around it, and a terminal may wrap it.
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_HEAD = re.compile(rf"s{VERSION}-(?:(cuda|custom)-)?(?:([tv]+)-)?([0-9a-f]{{6}})")
_DEPARTURE = re.compile(r"-([0-9a-f]{1,12})\.([1-9a-f][0-9a-f]{0,11})")


@dataclass(frozen=True)
class Schedule:
    """Option 0 at every choice but the `departures`. The fingerprint is of all the choices on offer."""

    departures: dict[int, int]  # the option taken, by the position of the choice, in ascending order
    fingerprint: int
    profile: str = "ascend"  # or "cuda", or "custom" for any other
    timeouts: bool = False
    # Not compared: the first run alone may import something that reads the time.
    is_virtual: bool = field(default=False, compare=False)

    @classmethod
    def parse(cls, text: object) -> Schedule:
        if not isinstance(text, str):
            raise ScheduleError(f"a schedule is a string, not {type(text).__name__}; pass `finding.schedule`")
        bare = "".join(text.split()).strip(_QUOTES)
        if (version := re.match(r"s([1-9][0-9]{0,8})-", bare)) and int(version[1]) != VERSION:
            age = "a newer" if int(version[1]) > VERSION else "an older"
            raise refusal(
                text,
                f"comes from {age} version of asyncgert (format {version[1]}, and this one reads {VERSION}); "
                "replay it with that version, or explore again",
            )
        if stray := re.search(r"[^-.0-9a-z]", bare):
            raise refusal(
                text,
                f"is garbled: no schedule has {stray[0]!a}; copy only the schedule, from `s{VERSION}-` on",
            )
        if head := _HEAD.match(bare):
            departures, position = {}, -1
            for departure in _DEPARTURE.finditer(bare):
                position += int(departure[1], 16) + 1
                departures[position] = int(departure[2], 16)
            letters = head[2] or ""
            schedule = cls(departures, int(head[3], 16), head[1] or "ascend", "t" in letters, "v" in letters)
            if str(schedule) == bare:  # this tests the check digits, and that nothing stray was skipped
                return schedule
        raise refusal(text, "is garbled: it is cut short or mistyped; copy all of it from the finding")

    def __str__(self) -> str:
        profile = "" if self.profile == "ascend" else f"{self.profile}-"
        letters = "t" * self.timeouts + "v" * self.is_virtual
        text, previous = f"s{VERSION}-{profile}{letters and letters + '-'}{self.fingerprint:06x}", -1
        for position, option in self.departures.items():
            text += f"-{position - previous - 1:x}.{option:x}"
            previous = position
        return f"{text}-{zlib.crc32(text.encode()) & 0xFFF:03x}"


def refusal(text: str, why: str) -> ScheduleError:
    shown = ascii(text)
    return ScheduleError(f"the schedule {shown if len(shown) <= 200 else shown[:200] + '...'} {why}")
