"""What a replay adds to its trace: each turn of a task or a thread."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class StepRecord:
    name: str
    track: str  # its task or thread
    start: float  # by `perf_counter`
    end: float
    outcome: str
    details: dict[str, Any]
