"""The `asyncgert` command. It exits with 0 if clean, 1 for findings or a failed run, 2 for bad input."""

from collections.abc import Callable

import typer

from asyncgert.cli import check, demo, explore, graph, run, trace
from asyncgert.cli.terminal import reporting_bad_input

app = typer.Typer(
    help="Run dataflow graphs of coroutines, and see how they ran.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Callable[..., None]] = [
    demo.demo,
    run.run,
    graph.graph,
    explore.explore,
    explore.replay,
    trace.trace,
]
for command in _COMMANDS:
    app.command()(reporting_bad_input(command))
app.command(context_settings=check.SETTINGS)(reporting_bad_input(check.check))


def main() -> None:
    app()
