"""`asyncgert run`."""

import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

import asyncgert as ag
from asyncgert.cli import arrays, load_test
from asyncgert.cli.options import Concurrency, Model, Requests, Streams
from asyncgert.cli.terminal import BadInput, run_loop, say, show_table, stop
from asyncgert.cli.trace import TraceFile, tracing_to


def run(
    path: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", help="FILE.npz, FILE.npy or NAME=FILE.npy. Without any, inputs are made up."
        ),
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option("--dim", help="NAME=SIZE: a free dimension of made-up inputs (default 1)."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of made-up inputs.")] = 0,
    requests: Requests = 1,
    concurrency: Concurrency = 4,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs as .npz.")] = None,
    streams: Streams = None,
    check: Annotated[bool, typer.Option("--check", help="Check the device's order for races.")] = False,
    trace: TraceFile = None,
) -> None:
    """Run a model many times at once, and report throughput and latency."""
    if inputs and dims:
        raise BadInput("--dim sizes made-up inputs, and files have their own sizes; drop --dim or --input")
    sources = [arrays.split_source(source) for source in inputs or ()]
    if output:
        _check_output(output, [path, *(file for _, file in sources)])
    model = ag.load_onnx(path)
    feeds = arrays.read_feeds(model, sources) if sources else arrays.seeded_feeds(model, dims or (), seed)
    device = ag.Device(check=check) if streams or check else None
    graph = ag.lower(model, "device" if device else "host", streams=streams or 1)
    with tracing_to(trace) as recording:
        try:
            results = run_loop(_serve(graph, device, recording, feeds, requests, concurrency))
        except ag.FeedError:
            raise
        except Exception as error:
            message = "The run failed: " + "".join(traceback.format_exception_only(error)).strip()
            if feeds and not sources:
                message += "\nThe inputs were made up. Size them with --dim, or pass yours with --input."
            stop(1, message)

    flat = dict(item for name, value in results.items() for item in arrays.flatten(name, value))
    say("")
    show_table(
        ["output", "dtype", "shape"], [(name, array.dtype, array.shape) for name, array in flat.items()]
    )
    if output:
        arrays.save_arrays(output, flat)
        say(f"Saved to {output}")
    if device and check:
        report_findings(device)


def _check_output(output: Path, read: list[Path]) -> None:
    if output.suffix.lower() != ".npz" or output.is_dir() or not output.parent.is_dir():
        raise BadInput(f"cannot save to {output}; name a .npz file in a folder that exists")
    if output.exists() and any(file.exists() and file.samefile(output) for file in read):
        raise BadInput(f"saving to {output} would overwrite a file that the run reads; choose another name")


def report_findings(device: ag.Device) -> None:
    for finding in (*device.findings, *device.warnings):
        say(f"\n{finding}", style="yellow")
    if device.findings:
        stop(1, "The checker found the device's work misordered.")
    say("The checker found nothing misordered.", style="green")


async def _serve(
    graph: ag.ExecuteGraph,
    device: ag.Device | None,
    trace: ag.Trace | None,
    feeds: dict[str, Any],
    requests: int,
    concurrency: int,
) -> dict[str, Any]:
    results: dict[str, Any] = {}

    async def request(number: int) -> None:
        results.update(await executor.run(feeds, label=f"request {number}", trace=trace))

    async with ag.Session(device=device) as session:
        executor = await session.load(graph)
        loaded_at = device.now if device else 0
        await load_test.send(request, requests, concurrency)
        if device:
            say(f"device      {device.now - loaded_at:,.1f} virtual microseconds")
    return results
