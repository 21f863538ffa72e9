"""Passes on what a rank prints, in whole lines that say whose they are."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Literal


class Relay:
    def __init__(self, name: Literal["stdout", "stderr"], rank: Callable[[], int]) -> None:
        self._name, self._rank = name, rank
        self._pending = bytearray()

    def write(self, chunk: bytes) -> None:
        lines, newline, rest = chunk.rpartition(b"\n")
        if newline:
            self._print(self._pending + lines)
            self._pending.clear()
        self._pending += rest

    def close(self) -> None:
        if self._pending:
            self.write(b"\n")

    def _print(self, lines: bytearray) -> None:
        file, label = getattr(sys, self._name), f"[rank {self._rank()}] "
        text = label + lines.decode(errors="backslashreplace").replace("\n", f"\n{label}") + "\n"
        encoding = getattr(file, "encoding", None) or "utf-8"
        with suppress(OSError, ValueError):  # nobody is listening, which must not stop the ranks
            print(text.encode(encoding, "backslashreplace").decode(encoding), end="", file=file, flush=True)
