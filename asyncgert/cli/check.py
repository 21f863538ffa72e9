"""`asyncgert check`."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import asyncgert as ag
from asyncgert.cli.options import PYTHON_FILE
from asyncgert.cli.terminal import BadInput, say, stdout_to_stderr, stop
from asyncgert.cli.trace import TraceFile, tracing_to
from asyncgert.frontends.torch import outcome_of
from asyncgert.frontends.torch.scripts import run_script
from asyncgert.source import users_traceback

# Everything after the script's name is the script's own, as with `python`.
SETTINGS = {"allow_interspersed_args": False}


def check(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="It runs as __main__, on the CPU.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's.")] = None,
    profile: Annotated[str, typer.Option(help="cuda, or ascend for torch.npu.")] = "cuda",
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs or NPUs it sees.")] = 1,
    ranks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run it in N processes, as torchrun would.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Then stop the ranks, and say where each is.")
    ] = None,
    allow_unchecked: Annotated[
        bool, typer.Option("--allow-unchecked", help="Exit with 0 even if a part could not be modelled.")
    ] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the report as JSON, and the script's output to stderr.")
    ] = False,
    trace_file: TraceFile = None,
) -> None:
    """Find the stream bugs of a PyTorch script, without a GPU. Options go before the script."""
    _require_python(script)
    script = script.absolute()  # as `python` makes `__file__`
    program = partial(run_script, script, arguments or [])
    with tracing_to(trace_file) as trace, stdout_to_stderr() if as_json else nullcontext():
        outcome = outcome_of(program, profile, trace, devices, ranks, timeout)
        if isinstance(outcome.error, ag.UnsupportedError):
            raise outcome.error
    report = outcome.report
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        say(str(report))
    if outcome.error is not None:
        stop(130 if isinstance(outcome.error, KeyboardInterrupt) else 1, _failure(outcome.error))
    if report.findings:
        raise typer.Exit(1)
    if report.unchecked and not allow_unchecked:
        stop(2, "Some of the script was not checked. To accept that, pass --allow-unchecked.")


def _require_python(script: Path) -> None:
    try:
        with PYTHON_FILE.open(script) as file:
            text = file.read()
        compile(text, script, "exec", dont_inherit=True)
    except OSError as error:
        raise BadInput(f"cannot read the script {script}: {error.strerror}") from None
    except (MemoryError, RecursionError):  # the parser reports its own full stack as a MemoryError
        raise BadInput(
            f"{script} is nested too deeply, or is too large, for Python to compile. Split it up."
        ) from None
    except (SyntaxError, ValueError) as error:
        raise BadInput(
            f"{script} is not a Python script: {error}. Correct it, or save it as UTF-8 if it is not."
        ) from None


def _failure(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"The script called sys.exit({error.code!r})."
    if isinstance(error, KeyboardInterrupt) or error.__traceback__ is None:  # the latter is from the ranks
        return "\n".join([str(error) or "The script was interrupted.", *getattr(error, "__notes__", ())])
    return f"The script failed:\n{users_traceback(error)}"
