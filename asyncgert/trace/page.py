"""One HTML page with the timeline and the summary. The scripts in web/ draw the data that is made here."""

from __future__ import annotations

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
from asyncgert.trace.model import WAITS, Clock, Recording, SpanTable, TracedRun
from asyncgert.trace.summary import Summariser
from asyncgert.trace.tables import Table

# They are joined into one module, in this order. web/page.js says what each is for.
_SCRIPTS = "data text rows memory panel pen bars paint details view pointer keys search tables trouble page"
_MOST_TROUBLES = 200  # in each list; the search finds the rest
_MOST_RUN_SUMMARIES = 5000  # each takes about a kilobyte


def write(recording: Recording, file: TextIO) -> None:
    # With no "<" in it, no name can end the script element that holds the data.
    data = json.dumps(_data(recording), separators=(",", ":"), default=float).replace("<", "\\u003c")
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS.split())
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
    spans, runs, summariser = recording.spans, recording.runs, Summariser(recording)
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
            "title": _pooled(map(str, runs)),
            "outcome": _pooled(run.outcome for run in runs),
            "details": _pooled(json.dumps({"graph": printable(run.graph), **run.details}) for run in runs),
            "start": [run.start for run in runs],
            "end": [run.end for run in runs],
            "parent": [-1 if run.parent is None else place[run.parent.id] for run in runs],
            "path": [_paths(spans, summariser.tree.spans_within(run)) for run in runs],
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
        "waits": WAITS,
        "devices": list(map(printable, devices(recording))),
        "meetings": meetings(spans),
        "memory": [
            (printable(name), time, size, printable(device)) for name, time, size, device in recording.memory
        ],
        "path": _paths(spans, range(len(spans))),
        **_summaries(recording, summariser, place),
    }


def _summaries(recording: Recording, summariser: Summariser, place: dict[int, int]) -> dict[str, Any]:
    """The whole trace's, and the runs' by their place. Each text in them is an index into `texts`."""
    texts = _Pool()

    def packed(tables: list[Table]) -> list[Any]:
        """A row starts with the item that it leads to, numbered as in web/data.js."""
        return [
            [
                texts[json.dumps([table.title, table.names, table.figures])],
                texts[table.note],
                *([item(target), *map(texts.__getitem__, cells)] for cells, target in table.rows),
            ]
            for table in tables
        ]

    def item(target: int | TracedRun | None) -> int | None:
        return len(recording.spans) + place[target.id] if isinstance(target, TracedRun) else target

    whole = summariser.summarise(None, _MOST_TROUBLES)
    summaries = {-1: [texts[whole.headline], *packed(whole.tables)]}
    for run in _runs_to_summarise(recording, summariser):
        own = summariser.summarise(run)
        summaries[place[run.id]] = [texts[own.headline], *packed(own.tables)]
    trouble = {"counts": whole.trouble, "tables": packed(whole.trouble_tables), "findings": whole.findings}
    return {"summaries": summaries, "trouble": trouble, "texts": list(map(printable, texts))}


def _runs_to_summarise(recording: Recording, summariser: Summariser) -> Iterable[TracedRun]:
    """All of them, unless that would swell the page. Then the failed ones and the slowest."""
    runs = sorted(recording.runs, key=lambda run: (run.outcome != "failed", -run.duration))
    room = 4 * len(recording.spans) + 10_000  # a span is summarised again for each run around its own
    for run in runs[:_MOST_RUN_SUMMARIES]:
        if (room := room - len(summariser.tree.spans_within(run))) < 0:
            return
        yield run


def _paths(spans: SpanTable, ids: Sequence[int]) -> list[int]:
    return [id for clock in get_args(Clock) for id in critical_path(spans, ids, clock)]


class _Pool(dict[str, int]):
    """Numbers each different text. Most spans and cells repeat a few."""

    def __missing__(self, text: str) -> int:
        return self.setdefault(text, len(self))


def _pooled(texts: Iterable[str]) -> dict[str, Any]:
    pool = _Pool()
    indices = list(map(pool.__getitem__, texts))
    return {"pool": list(map(printable, pool)), "indices": indices}
