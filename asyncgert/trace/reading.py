"""Reading back what `perfetto.write` wrote."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any, TypeVar

from asyncgert.errors import TraceError
from asyncgert.trace.lanes import nanoseconds
from asyncgert.trace.model import CLOCKS, Span, Timeline, TracedRun
from asyncgert.trace.perfetto import FORMAT, Event

T = TypeVar("T")


def read(path: str | os.PathLike[str]) -> Timeline:
    name = os.fspath(path)
    document = _parse(name)
    if not isinstance(document, dict) or not isinstance(header := document.get("asyncgert"), dict):
        raise TraceError(
            f"{name} was not saved by asyncgert, as it has no format version; "
            "open another tool's trace in Perfetto"
        )
    if not isinstance(version := header.get("format"), int):
        raise TraceError(f"{name} is a damaged trace (its format version is {version!r}); save it again")
    if version != FORMAT:
        raise TraceError(
            f"{name} has the format version {version!r}, and this asyncgert reads version {FORMAT}; "
            "upgrade asyncgert"
        )
    try:
        return _timeline(document["traceEvents"], header)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise TraceError(f"{name} is a damaged trace ({fault}); save it again") from None


def _parse(name: str) -> Any:
    content = Path(name).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        if b'"asyncgert"' in content[:100] or not content:
            raise TraceError(f"{name} is truncated or damaged ({error}); copy or save it again") from None
        raise TraceError(
            f"{name} is not whole JSON ({error}); give a trace that was saved as .json"
        ) from None


def _timeline(events: list[Event], header: dict[str, Any]) -> Timeline:
    slices = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["args"]["id"])
    runs: dict[int, TracedRun] = {}
    for event in slices:
        if event["cat"] == "run":
            runs[event["args"]["id"]] = _run(event, runs)

    slices = [event for event in slices if event["cat"] != "run"]
    links = [(event["args"].pop("after", None), event["args"].pop("blocked_by", None)) for event in slices]
    spans = [_span(index, event, runs) for index, event in enumerate(slices)]
    if len(spans) != header["spans"]:
        raise ValueError(f"it has {len(spans)} of its {header['spans']} spans")
    for span, (after, blocked_by) in zip(spans, links, strict=True):
        span.after = None if after is None else spans[after]
        span.blocked_by = None if blocked_by is None else spans[blocked_by]

    memory = [
        (_typed(event["name"], str), _number(event["ts"]), int(event["args"]["bytes"]))
        for event in events
        if event["ph"] == "C"
    ]
    return Timeline(spans, list(runs.values()), memory, _texts(header["findings"]))


def _run(event: Event, earlier: dict[int, TracedRun]) -> TracedRun:
    args = event["args"]
    graph, part, outcome = _texts([args["graph"], args["part"], args["outcome"]])
    label = _typed(args["label"], str) if "label" in args else None
    parent = earlier[args["parent"]] if "parent" in args else None
    return TracedRun(_typed(args["id"], int), graph, part, label, *_times(event), outcome, parent)


def _span(index: int, event: Event, runs: dict[int, TracedRun]) -> Span:
    args = event["args"]
    if args.pop("id") != index:
        raise ValueError(f"span {index} is missing")
    name, kind, track, outcome = _texts([event["name"], event["cat"], args.pop("track"), args.pop("outcome")])
    if kind not in CLOCKS:
        raise ValueError(f"span {index} has the unknown kind {kind!r}")
    start, end = _times(event)
    args.pop("label", None)
    run = runs[args.pop("run")] if "run" in args else None
    ready = _number(args.pop("ready", start))
    position, attempt = tuple(args.pop("position", ())), _typed(args.pop("attempt", 1), int)
    # What is left are its details. The summary relies on these.
    if kind == "key-wait":
        _texts([*args["keys"], *args["holders"]])
    if "loop_blocked" in args:
        _number(args["loop_blocked"])
        _typed(args["source"], str)
    return Span(index, name, kind, track, start, end, run, outcome, ready, args, position, attempt)


def _times(event: Event) -> tuple[float, float]:
    start = _number(event["ts"])
    end = (nanoseconds(start) + nanoseconds(_number(event["dur"]))) / 1000
    start, end = map(_number, event["args"].pop("exact", (start, end)))
    if end < start:
        raise ValueError(f"{event['name']!r} ends before it starts")
    return start, end


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise ValueError(f"{value!r} is not a time")
    return value


def _texts(values: Any) -> list[str]:
    return [_typed(value, str) for value in values]


def _typed(value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{value!r} is not of the type {kind.__name__}")
    return value
