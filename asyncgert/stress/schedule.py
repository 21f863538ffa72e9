"""The schedule string: `s1-[<profile>-]<fingerprint>-<departures>-<check>`. No profile means `ascend`."""

from __future__ import annotations

import re
import zlib
from dataclasses import dataclass

from asyncgert.errors import ScheduleError

VERSION = 1  # goes up whenever the choices that a scenario meets, or their order, change
FINGERPRINT_BITS = 24
_DEPARTURE = r"[0-9a-f]{1,12}\.[1-9a-f][0-9a-f]{0,11}"
_FORM = re.compile(rf"(s{VERSION}-(?:(cuda|custom)-)?([0-9a-f]{{6}})((?:-{_DEPARTURE})*))-([0-9a-f]{{3}})")


@dataclass(frozen=True)
class Schedule:
    """Option 0 at every choice but the `departures`. The fingerprint is of all the choices on offer."""

    departures: dict[int, int]  # the option taken, by the position of the choice, in ascending order
    fingerprint: int
    profile: str = "ascend"  # or "cuda", or "custom" for any other

    @classmethod
    def parse(cls, text: object) -> Schedule:
        if not isinstance(text, str):
            raise ScheduleError(f"a schedule is a string, not {text!r:.80}; pass `finding.schedule`")
        text = text.strip()
        version = re.match(r"s([0-9]{1,9})-", text)
        if version and int(version[1]) != VERSION:
            age = "a newer" if int(version[1]) > VERSION else "an older"
            raise ScheduleError(
                f"the schedule {text!r:.200} comes from {age} version of asyncgert (format {version[1]}, and "
                f"this one reads {VERSION}); replay it with that version, or explore again"
            )
        parts = _FORM.fullmatch(text)
        if parts is None or parts[5] != _check(parts[1]):
            raise ScheduleError(f"the schedule {text!r:.200} is garbled; copy all of it from the finding")
        departures, position = {}, -1
        for departure in parts[4].split("-")[1:]:
            gap, option = (int(number, 16) for number in departure.split("."))
            position += gap + 1
            departures[position] = option
        return cls(departures, int(parts[3], 16), parts[2] or "ascend")

    def __str__(self) -> str:
        profile = "" if self.profile == "ascend" else f"{self.profile}-"
        text, previous = f"s{VERSION}-{profile}{self.fingerprint:06x}", -1
        for position, option in self.departures.items():
            text += f"-{position - previous - 1:x}.{option:x}"
            previous = position
        return f"{text}-{_check(text)}"


def _check(text: str) -> str:
    return f"{zlib.crc32(text.encode()) & 0xFFF:03x}"
