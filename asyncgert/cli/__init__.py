"""The `asyncgert` command. It exits with 0 if clean, 1 for findings or a failed run, 2 for bad input."""

import io
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from asyncgert import compiling
from asyncgert.cli import check, demo, explore, graph, run, trace
from asyncgert.cli.terminal import reporting_bad_input

app = typer.Typer(
    help="Run dataflow graphs of coroutines, and see how they ran.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in demo.demo, run.run, graph.graph, explore.explore, explore.replay, trace.trace:
    app.command()(reporting_bad_input(command))
app.command(context_settings=check.SETTINGS)(reporting_bad_input(check.check))


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"asyncgert {version('asyncgert')} ({compiling.describe()})")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, help="Show the version, and if it is compiled."),
    ] = False,
) -> None:
    pass


def main() -> None:
    # A name that the locale cannot encode is spelled out, as Python does on stderr.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app()
