"""`asyncgert trace`, and the `--trace` option of other commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import asyncgert as ag
from asyncgert.cli.terminal import BadInput, say
from asyncgert.files import require_writable

TraceFile = Annotated[
    Path | None,
    typer.Option(
        "--trace", metavar="FILE", help="Save a trace: .html for a page, .json or .json.gz for Perfetto."
    ),
]


def trace(
    path: Annotated[
        Path, typer.Argument(metavar="FILE.json", help="A saved trace, also .json.gz.", show_default=False)
    ],
    run: Annotated[str | None, typer.Option(metavar="LABEL", help="Summarise only this run.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE.html", help="Also save it as one page, or as .json or .json.gz."
        ),
    ] = None,
) -> None:
    """Show where the time went in a saved trace."""
    if output is not None:
        check_target(output)
    loaded = ag.Trace.load(path)
    say(loaded.summary(run))
    if output is not None:
        save(loaded, output)


@contextmanager
def tracing_to(path: Path | None) -> Iterator[ag.Trace | None]:
    """Yield a Trace if there is a path, and save it afterwards, also if the work failed."""
    if path is None:
        yield None
        return
    check_target(path)
    trace = ag.Trace()
    try:
        yield trace
    except BaseException:
        if trace.spans:  # or nothing ran, and an earlier trace is worth more than an empty one
            save(trace, path)
        raise
    save(trace, path)


def check_target(path: Path) -> None:
    is_named_well = path.name.lower().endswith((".json.gz", ".json", ".html"))
    if not is_named_well or path.is_dir() or not path.parent.is_dir():
        raise BadInput(
            f"cannot save a trace to {path}; name a .json.gz, .json or .html file in a folder that exists"
        )
    require_writable(path)


def save(trace: ag.Trace, path: Path) -> None:
    trace.save(path)
    say(f"Saved the trace to {path}", stderr=True)
