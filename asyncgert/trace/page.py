"""One HTML page with the timeline and the summary. The scripts in web/ draw the data that is made here."""

from __future__ import annotations

import dataclasses
import html
import io
import json
from collections.abc import Iterable, Sequence
from importlib.resources import files
from string import Template
from typing import Any, TextIO, get_args

from asyncgert.text import printable
from asyncgert.trace.critical import critical_path
from asyncgert.trace.layout import devices, meetings, run_lanes, tracks
from asyncgert.trace.model import Clock, Recording, SpanTable
from asyncgert.trace.runs import spans_by_run
from asyncgert.trace.summary import summarise


def write(recording: Recording, file: TextIO) -> None:
    # With no "<" in it, no name can end the script element that holds the data.
    data = json.dumps(_data(recording), separators=(",", ":"), default=float).replace("<", "\\u003c")
    script = "\n".join(map(_asset, ["timeline.js", "paint.js", "page.js"]))
    file.write(Template(_asset("page.html")).substitute(style=_asset("page.css"), script=script, data=data))


def inline(recording: Recording) -> str:
    """For a notebook. The frame keeps the page's styles and the notebook's apart."""
    page = io.StringIO()
    write(recording, page)
    return (
        '<iframe title="asyncgert trace" sandbox="allow-scripts" style="width:100%;height:640px;border:0" '
        f'srcdoc="{html.escape(page.getvalue())}"></iframe>'
    )


def _asset(name: str) -> str:
    return files("asyncgert.trace").joinpath("web", name).read_text(encoding="utf-8")


def _data(recording: Recording) -> dict[str, Any]:
    """Spans and runs are given by column, and referred to by their place in it; -1 is none."""
    spans, runs = recording.spans, recording.runs
    place = {run.id: index for index, run in enumerate(runs)}
    return {
        "spans": {
            "title": _pooled(str(spans.unlinked(id)) for id in range(len(spans))),
            "name": _pooled(spans.name),
            "kind": _pooled(spans.kind),
            "outcome": _pooled(spans.outcome),
            "details": _pooled(json.dumps(details, default=float) for details in spans.details),
            "start": spans.start,
            "end": spans.end,
            "delay": [round(start - ready, 3) for start, ready in zip(spans.start, spans.ready, strict=True)],
            "run": [-1 if run is None else place[run.id] for run in spans.run],
            "after": [-1 if id is None else id for id in spans.after],
            "blockedBy": [-1 if id is None else id for id in spans.blocked_by],
        },
        "runs": {
            "title": [printable(str(run)) for run in runs],
            "graph": [printable(run.graph) for run in runs],
            "outcome": [run.outcome for run in runs],
            "start": [run.start for run in runs],
            "end": [run.end for run in runs],
            "parent": [-1 if run.parent is None else place[run.parent.id] for run in runs],
            "path": [_paths(spans, ids) for ids in spans_by_run(recording).values()],
        },
        "runLanes": run_lanes(runs),
        "tracks": [
            {
                "name": printable(track.name),
                "clock": track.clock,
                "device": printable(track.device),
                "lanes": track.replays + track.lanes,
            }
            for track in tracks(spans)
        ],
        "devices": list(map(printable, devices(recording))),
        "meetings": meetings(spans),
        "memory": [(name, time, size, printable(device)) for name, time, size, device in recording.memory],
        "path": _paths(spans, range(len(spans))),
        "summary": dataclasses.asdict(summarise(recording)),
    }


def _paths(spans: SpanTable, ids: Sequence[int]) -> list[int]:
    return [id for clock in get_args(Clock) for id in critical_path(spans, ids, clock)]


def _pooled(texts: Iterable[str]) -> dict[str, Any]:
    """Each different text once, and an index for each item. Most spans repeat a few names."""
    pool: dict[str, int] = {}
    indices = [pool.setdefault(text, len(pool)) for text in texts]
    return {"pool": list(map(printable, pool)), "indices": indices}
