"""`asyncgert run`."""

import traceback
from pathlib import Path
from typing import Annotated, Any

import typer

import asyncgert as ag
from asyncgert.cli import arrays, load_test
from asyncgert.cli.made_up import make_up, some_of
from asyncgert.cli.options import Backend, Concurrency, Model, Requests, Streams, load_model
from asyncgert.cli.terminal import BadInput, run_loop, say, show_table, stop
from asyncgert.cli.trace import TraceFile, tracing_to
from asyncgert.files import require_writable

_MOST_ROWS = 8  # for one output


def run(
    path: Model,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", "-i", help="FILE.npz, FILE.npy or NAME=FILE.npy. The other inputs are made up."
        ),
    ] = None,
    dims: Annotated[
        list[str] | None,
        typer.Option("--dim", help="NAME=SIZE: a free dimension of made-up inputs (default 1)."),
    ] = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help="NAME=1,576: the whole shape of one made-up input."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of made-up inputs.")] = 0,
    requests: Requests = 1,
    concurrency: Concurrency = 4,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Save the outputs as .npz.")] = None,
    streams: Streams = None,
    check: Annotated[bool, typer.Option("--check", help="Check the device's order for races.")] = False,
    trace: TraceFile = None,
    backend: Backend = "numpy",
    threads: Annotated[
        int | None, typer.Option(min=1, help="onnxruntime's threads for an operator (default: the cores).")
    ] = None,
) -> None:
    """Run a model many times at once, and report throughput and latency."""
    sources = [arrays.split_source(source) for source in inputs or ()]
    if output:
        _check_output(output, [path, *(file for _, file in sources)])
    model = load_model(path)
    given = arrays.read_feeds(model, sources)
    made_up = make_up(model, given, dims or (), shapes or (), seed)
    if sources and made_up.feeds:  # in case one was forgotten
        say(f"No file gives {some_of(list(made_up.feeds))}, so made-up values are used.", stderr=True)
    feeds = given | made_up.feeds
    device = ag.Device(check=check) if streams or check else None
    placement = "device" if device else "host"
    graph = ag.lower(model, placement, backend=backend, threads=threads, streams=streams or 1)
    with tracing_to(trace) as recording:
        try:
            results = run_loop(_serve(graph, device, recording, feeds, requests, concurrency))
        except ag.FeedError:
            raise
        except Exception as error:
            message = "The run failed: " + "".join(traceback.format_exception_only(error)).strip()
            if made_up.feeds:
                message += (
                    f"\n\n{made_up}\nThe inputs were made up. Size them with --dim NAME=SIZE or "
                    "--shape INPUT=SIZE,SIZE,..., or pass some or all of yours with --input."
                )
            stop(1, message)

    say("")
    show_table(["output", "dtype", "shape"], [row for each in results.items() for row in _rows(*each)])
    if output:
        arrays.save_arrays(output, dict(item for each in results.items() for item in arrays.flatten(*each)))
        say(f"Saved to {output}")
    if device and check:
        report_findings(device)


def _rows(name: str, value: Any) -> list[tuple[object, ...]]:
    """A row for each array of an output, or one for all if they are many."""
    items = list(arrays.flatten(name, value))
    if len(items) <= _MOST_ROWS:
        return [(label, array.dtype, array.shape) for label, array in items]
    dtypes = {"str" if array.dtype.kind == "U" else str(array.dtype) for _, array in items}
    shapes = sorted({array.shape for _, array in items})
    shown = f"each {shapes[0]}" if len(shapes) == 1 else f"from {shapes[0]} to {shapes[-1]}"
    return [
        (f"{items[0][0]} to {items[-1][0]}", ", ".join(sorted(dtypes)), f"{len(items):,} arrays, {shown}")
    ]


def _check_output(output: Path, read: list[Path]) -> None:
    if output.suffix.lower() != ".npz" or output.is_dir() or not output.parent.is_dir():
        raise BadInput(f"cannot save to {output}; name a .npz file in a folder that exists")
    if output.exists() and any(file.exists() and file.samefile(output) for file in read):
        raise BadInput(f"saving to {output} would overwrite a file that the run reads; choose another name")
    require_writable(output)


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
