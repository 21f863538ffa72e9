"""One HTML page with the timeline and the summary. The scripts in web/ draw the data that is made here."""

from __future__ import annotations

import dataclasses
import html
import io
import json
from collections.abc import Iterable
from importlib.resources import files
from string import Template
from typing import Any, TextIO, get_args

from asyncgert.text import printable
from asyncgert.trace.critical import critical_path, spans_by_run
from asyncgert.trace.lanes import pack, tracks
from asyncgert.trace.model import Clock, Span, Timeline
from asyncgert.trace.summary import summarise


def write(timeline: Timeline, file: TextIO) -> None:
    # With no "<" in it, no name can end the script element that holds the data.
    data = json.dumps(_data(timeline), separators=(",", ":"), default=float).replace("<", "\\u003c")
    script = "\n".join(map(_asset, ["timeline.js", "paint.js", "page.js"]))
    file.write(Template(_asset("page.html")).substitute(style=_asset("page.css"), script=script, data=data))


def inline(timeline: Timeline) -> str:
    """For a notebook. The frame keeps the page's styles and the notebook's apart."""
    page = io.StringIO()
    write(timeline, page)
    return (
        '<iframe title="asyncgert trace" sandbox="allow-scripts" style="width:100%;height:640px;border:0" '
        f'srcdoc="{html.escape(page.getvalue())}"></iframe>'
    )


def _asset(name: str) -> str:
    return files("asyncgert.trace").joinpath("web", name).read_text(encoding="utf-8")


def _data(timeline: Timeline) -> dict[str, Any]:
    """Spans and runs are given by column, and referred to by their place in it; -1 is none."""
    spans, runs = timeline.spans, timeline.runs
    place = {run.id: index for index, run in enumerate(runs)}
    return {
        "spans": {
            "title": _pooled(map(str, spans)),
            "name": _pooled(span.name for span in spans),
            "kind": _pooled(span.kind for span in spans),
            "outcome": _pooled(span.outcome for span in spans),
            "details": _pooled(json.dumps(span.details, default=float) for span in spans),
            "start": [span.start for span in spans],
            "end": [span.end for span in spans],
            "delay": [round(span.start - span.ready, 3) for span in spans],
            "run": [-1 if span.run is None else place[span.run.id] for span in spans],
            "after": [-1 if span.after is None else span.after.id for span in spans],
            "blockedBy": [-1 if span.blocked_by is None else span.blocked_by.id for span in spans],
        },
        "runs": {
            "title": [printable(str(run)) for run in runs],
            "graph": [printable(run.graph) for run in runs],
            "outcome": [run.outcome for run in runs],
            "start": [run.start for run in runs],
            "end": [run.end for run in runs],
            "parent": [-1 if run.parent is None else place[run.parent.id] for run in runs],
            "path": list(map(_paths, spans_by_run(timeline).values())),
        },
        "runLanes": [[place[run.id] for run in lane] for lane in pack(runs)],
        "tracks": [
            {
                "name": printable(track.name),
                "clock": track.clock,
                "lanes": [[span.id for span in lane] for lane in track.lanes],
            }
            for track in tracks(timeline)
        ],
        "memory": timeline.memory,
        "path": _paths(spans),
        "summary": dataclasses.asdict(summarise(timeline)),
    }


def _paths(spans: list[Span]) -> list[int]:
    return [span.id for clock in get_args(Clock) for span in critical_path(spans, clock)]


def _pooled(texts: Iterable[str]) -> dict[str, Any]:
    pool: dict[str, int] = {}
    indices = [pool.setdefault(text, len(pool)) for text in texts]
    return {"pool": list(map(printable, pool)), "indices": indices}
