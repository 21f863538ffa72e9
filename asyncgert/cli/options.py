"""The arguments and options that `demo`, `run` and `graph` share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX model.", show_default=False)]
Requests = Annotated[int, typer.Option("--requests", "-n", min=1, help="How many runs to make.")]
Concurrency = Annotated[int, typer.Option("--concurrency", "-c", min=1, help="How many runs overlap.")]
Streams = Annotated[
    int | None,
    typer.Option(
        "--streams", "-s", min=1, help="Lower for the simulated device, on at most so many streams."
    ),
]
