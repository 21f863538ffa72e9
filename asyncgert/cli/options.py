"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import asyncgert as ag
from asyncgert.cli.terminal import BadInput
from asyncgert.files import MiB, SizeLimit
from asyncgert.frontends.onnx.loader import read_model
from asyncgert.source import Location

PYTHON_FILE = SizeLimit("a Python file", 64 * MiB, BadInput, "Keep data in files of its own.")

Model = Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="An ONNX model.", show_default=False)]
Backend = Annotated[Literal["numpy", "onnxruntime"], typer.Option(help="What computes the operators.")]
Requests = Annotated[int, typer.Option("--requests", "-n", min=1, help="How many runs to make.")]
Concurrency = Annotated[int, typer.Option("--concurrency", "-c", min=1, help="How many runs overlap.")]
Streams = Annotated[
    int | None,
    typer.Option(
        "--streams", "-s", min=1, help="Lower for the simulated device, on at most so many streams."
    ),
]


def load_model(path: Path) -> ag.ComputeGraph:
    """No line of the user's loads it, so errors cite the model's file."""
    return read_model(path, Location(str(path), 0))
