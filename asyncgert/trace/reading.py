"""Reading back what `perfetto.write` wrote. Every value is checked here, so the other modules trust them."""

from __future__ import annotations

import json
import os
import re
import reprlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple, get_args

from asyncgert.errors import TraceError
from asyncgert.hooks import Outcome
from asyncgert.trace.devices import peer_names
from asyncgert.trace.model import CLOCKS, MemorySample, Recording, SpanTable, TracedRun
from asyncgert.trace.perfetto import FIRST_DEVICE, FORMAT, end_of
from asyncgert.trace.storage import read_bytes

_LARGEST = 1e100  # so that no sum of times overflows


class _Check(NamedTuple):
    """What a JSON value must be, in words for the error and as a test."""

    description: str
    fits: Callable[[Any], bool]


def _whole(least: int) -> _Check:
    return _Check(
        f"a whole number from {least}", lambda value: type(value) is int and least <= value < _LARGEST
    )


def _one_of(description: str, *choices: str) -> _Check:
    return _Check(description, lambda value: value in choices)


def _list_of(description: str, item: _Check) -> _Check:
    return _Check(description, lambda value: type(value) is list and all(map(item.fits, value)))


_TEXT = _Check("text", lambda value: type(value) is str)
_NAME = _Check("a name", lambda value: type(value) is str and value != "")
_TEXTS = _list_of("a list of texts", _TEXT)
_OBJECT = _Check("a JSON object", lambda value: type(value) is dict)
_EVENTS = _list_of("a list of events", _OBJECT)
_NUMBER = _whole(0)
_ATTEMPT = _whole(1)
_POSITION = _list_of("a list of indices", _NUMBER)
_TIME = _Check("a time", lambda value: type(value) in (int, float) and abs(value) < _LARGEST)
_TIMES = _Check("two times", lambda value: _list_of("", _TIME).fits(value) and len(value) == 2)
_KIND = _one_of("a kind of span", "run", *CLOCKS)
_OUTCOME = _one_of("an outcome", *get_args(Outcome))
_DETAIL = _Check(
    "text, a number or a list of texts",
    lambda value: value is None or _TEXT.fits(value) or _TIME.fits(value) or _TEXTS.fits(value),
)
_FAILURE = ("error", "raised_at", "message")
# The details that are computed with. Any other is only shown.
_DETAILS = {
    **dict.fromkeys(_FAILURE, _TEXT),
    "finding": _TEXT,
    "cache": _TEXT,
    "batch": _whole(1),
    "items": _NUMBER,
    "keys": _TEXTS,
    "holders": _TEXTS,
    "holding": _TEXTS,
    "rates": _TEXTS,
    "source": _TEXT,
    "communicator": _TEXT,
    "meetings": _TEXTS,
    "absent": _TEXT,
    "late_device": _TEXT,
    "loop_blocked": _TIME,
    "released_at": _Check("a time", lambda value: value is None or _TIME.fits(value)),
}


class _Damage(Exception):
    """What is wrong, without the file's name."""


class _Fields:
    """A JSON object, whose values are checked as they are taken out."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self.values, self.where = values, where

    def take(self, key: str, check: _Check) -> Any:
        if key not in self.values:
            raise _Damage(f"{key!r} is missing from {self.where}")
        value = self.values.pop(key)
        if not check.fits(value):
            raise _Damage(f"{_show(value)} is not {check.description}, in {_show(key)} of {self.where}")
        return value

    def optional(self, key: str, check: _Check, default: Any = None) -> Any:
        return self.take(key, check) if key in self.values else default

    def part(self, key: str) -> _Fields:
        return _Fields(self.take(key, _OBJECT), self.where)


_DeviceOf = Callable[[_Fields, str], str]  # of an event, and the name of its track or counter


class _Slice(NamedTuple):
    """A run's or a span's event."""

    id: int
    kind: str
    start: float
    end: float
    event: _Fields
    args: _Fields


def read(path: str | os.PathLike[str]) -> Recording:
    name = os.fspath(path)
    document = _parse(name)
    if not isinstance(document, dict) or not isinstance(header := document.get("asyncgert"), dict):
        raise TraceError(
            f"{name} was not saved by asyncgert, as it has no format version; "
            "open another tool's trace in Perfetto"
        )
    try:
        version: Any = header.get("format")
        if not _whole(1).fits(version):
            raise _Damage(f"its format version is {_show(version)}")
        if version > FORMAT:
            raise TraceError(
                f"{name} has the format version {version}, and this asyncgert reads up to {FORMAT}; "
                "upgrade asyncgert"
            )
        events, fields = (
            _Fields(document, "the file").take("traceEvents", _EVENTS),
            _Fields(header, "its header"),
        )
        return _recording(events, fields, _device_by_name if version == 1 else _device_by_process(fields))
    except _Damage as damage:
        raise TraceError(f"{name} is a damaged trace ({damage}); save it again") from None


def _parse(name: str) -> Any:
    content = read_bytes(name)
    try:
        # Decoded here, as `loads` would accept encoded surrogates, which do not survive being saved again.
        return json.loads(content.decode(json.detect_encoding(content)))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).split(";")[0]
        if b'"asyncgert"' in content[:100] or not content:
            raise TraceError(f"{name} is truncated or damaged ({cause}); copy or save it again") from None
        raise TraceError(
            f"{name} is not whole JSON ({cause}); give a trace that was saved as .json or .json.gz"
        ) from None


def _device_by_process(header: _Fields) -> _DeviceOf:
    names = header.take("devices", _list_of("a list of names", _NAME))
    pids = range(FIRST_DEVICE, FIRST_DEVICE + len(names))
    a_device = _Check("one of its devices", lambda value: type(value) is int and value in pids)
    return lambda event, name: str(names[event.take("pid", a_device) - FIRST_DEVICE])


def _device_by_name(event: _Fields, name: str) -> str:
    """Format 1 has one process for all devices, and no peers. Only the names of tracks tell them apart."""
    match = re.search(r" \(device (\d{1,9})\)\Z", name)
    return peer_names(int(match[1]) if match else 1, 0).device


def _recording(events: list[dict[str, Any]], header: _Fields, device_of: _DeviceOf) -> Recording:
    slices, memory = [], []
    for index, values in enumerate(events):
        event = _Fields(values, f"event {index}")
        phase = event.take("ph", _TEXT)
        if phase == "X":
            slices.append(_slice(event))
        elif phase == "C":
            size = event.part("args").take("bytes", _NUMBER)
            name = event.take("name", _TEXT)
            memory.append(MemorySample(name, event.take("ts", _TIME), size, device_of(event, name)))
    runs = _runs([each for each in slices if each.kind == "run"])
    slices = [each for each in slices if each.kind != "run"]
    if len(slices) != (count := header.take("spans", _NUMBER)):
        raise _Damage(f"it has {len(slices)} of its {count} spans")
    spans = _spans(slices, runs, device_of)
    return Recording(spans, list(runs.values()), memory, header.take("findings", _TEXTS))


def _slice(event: _Fields) -> _Slice:
    args, start = event.part("args"), event.take("ts", _TIME)
    end = end_of(start, event.take("dur", _TIME))
    start, end = map(float, args.optional("exact", _TIMES, (start, end)))
    if end < start:
        raise _Damage(f"{event.where} ends before it starts")
    if not (_TIME.fits(end) and _TIME.fits(end - start)):
        raise _Damage(f"{event.where} ends too late, at {end}")
    return _Slice(args.take("id", _NUMBER), event.take("cat", _KIND), start, end, event, args)


def _runs(slices: list[_Slice]) -> dict[int, TracedRun]:
    runs: dict[int, TracedRun] = {}
    earlier = _Check("an earlier run", lambda value: type(value) is int and value in runs)
    for id, _, start, end, _, args in sorted(slices, key=attrgetter("start", "id")):
        if id in runs:
            raise _Damage(f"two runs have the id {id}")
        graph, part = args.take("graph", _TEXT), args.take("part", _TEXT)
        label = args.optional("label", _TEXT)
        outcome, parent = args.take("outcome", _OUTCOME), runs.get(args.optional("parent", earlier))
        details = {key: args.take(key, _TEXT) for key in _FAILURE if key in args.values}
        runs[id] = TracedRun(id, graph, part, label, start, end, outcome, parent, details)
    return runs


def _spans(slices: list[_Slice], runs: dict[int, TracedRun], device_of: _DeviceOf) -> SpanTable:
    spans = SpanTable()
    a_run = _Check("one of its runs", lambda value: type(value) is int and value in runs)
    a_span = _Check("one of its spans", lambda value: type(value) is int and 0 <= value < len(slices))
    previous = None
    for each in sorted(slices, key=attrgetter("id")):
        id, kind, start, end, event, args = each
        if id != len(spans):
            raise _Damage(
                f"two spans have the id {id}" if id < len(spans) else f"span {len(spans)} is missing"
            )
        if previous and _rank(previous) > _rank(each):
            raise _Damage(f"span {id} is out of order, in {event.where}")
        previous = each
        name, track = event.take("name", _TEXT), args.take("track", _TEXT)
        run, outcome = runs.get(args.optional("run", a_run)), args.take("outcome", _OUTCOME)
        ready = float(args.optional("ready", _TIME, start))
        position = tuple(args.optional("position", _POSITION, ()))
        attempt = args.optional("attempt", _ATTEMPT, 1)
        after, blocked_by = args.optional("after", a_span), args.optional("blocked_by", a_span)
        details, device = _details(kind, args), device_of(event, track) if CLOCKS[kind] == "virtual" else ""
        spans.add(name, kind, track, start, end, run, outcome, ready, details, position, attempt, device)
        spans.after[id], spans.blocked_by[id] = after, blocked_by
    return spans


def _rank(span: _Slice) -> tuple[bool, float]:
    """The order that analysis relies on: the wall clock's spans first, and each clock's by start."""
    return CLOCKS[span.kind] == "virtual", span.start


def _details(kind: str, args: _Fields) -> dict[str, Any]:
    """What is left of a span's `args`. It must include the details that the summary needs of such a span."""
    args.optional("label", _TEXT)  # its run's, repeated for Perfetto
    keys = dict.fromkeys(args.values)
    if kind == "key-wait":
        keys.update(keys=None, holders=None)
    if "loop_blocked" in keys:
        keys.update(source=None)
    return {key: args.take(key, _DETAILS.get(key, _DETAIL)) for key in keys}


def _show(value: Any) -> str:
    brief = reprlib.Repr()
    brief.maxlevel, brief.maxlist, brief.maxdict = 1, 3, 2
    return brief.repr(value)
