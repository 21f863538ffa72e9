"""`asyncgert graph`."""

from collections import Counter
from typing import Annotated, Literal

import typer

import asyncgert as ag
from asyncgert.cli.options import Backend, Model, Streams, load_model
from asyncgert.cli.terminal import BadInput, say, show_table
from asyncgert.lowering import PassDump

Format = Literal["summary", "text", "dot", "mermaid"]


def graph(
    path: Model,
    format: Annotated[Format, typer.Option("--format", "-f", help="How to show it.")] = "summary",
    streams: Streams = None,
    backend: Backend = "numpy",
    after: Annotated[
        str | None, typer.Option(metavar="PASS", help="Show it as this pass first left it.")
    ] = None,
) -> None:
    """Show the graph that a model is lowered to."""
    model = load_model(path)
    dumps: list[PassDump] = []
    placement = "device" if streams else "host"
    dump = dumps.append if after else None
    lowered = ag.lower(model, placement, backend=backend, streams=streams or 1, dump=dump)
    if after:
        stages = {dump.name: dump.graph for dump in dumps if dump.round <= 1}
        if after not in stages:
            raise BadInput(f"--after takes one of {list(stages)}, not {after!r}")
        lowered = stages[after]
    if format == "summary":
        _show_summary(model, lowered)
    elif format == "text":
        print(lowered)
    else:
        drawing = lowered.to_dot() if format == "dot" else lowered.to_mermaid()
        typer.echo(drawing.encode(), nl=False)  # their readers expect UTF-8, whatever the locale


def _show_summary(model: ag.ComputeGraph, lowered: ag.ExecuteGraph) -> None:
    at_load, per_run = (Counter(node.type for node in frame.walk()) for frame in (lowered.init, lowered.main))
    say(f"{model.name!r}: {per_run.total()} kernels in the main graph, {at_load.total()} at load\n")
    show_table(
        ["", "name", "type"],
        [("input", name, value.type or "any") for name, value in model.inputs.items()]
        + [("output", name, output.type or "any") for name, output in model.outputs.items()],
    )
    say("")
    show_table(
        ["kernel", "main", "at load"],
        [(kind, per_run[kind], at_load[kind]) for kind, _ in (per_run + at_load).most_common()],
    )
