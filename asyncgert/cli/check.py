"""`asyncgert check`."""

import json
from contextlib import nullcontext
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

import asyncgert as ag
from asyncgert.cli.options import PYTHON_FILE
from asyncgert.cli.terminal import BadInput, say, stdout_to_stderr, stop
from asyncgert.cli.trace import TraceFile, tracing_to
from asyncgert.frontends.torch import outcome_of
from asyncgert.frontends.torch.options import checked_options
from asyncgert.frontends.torch.scripts import run_as_main
from asyncgert.source import users_traceback

# Everything after the script's name is the script's own, as with `python`.
SETTINGS = {"allow_interspersed_args": False}


def check(
    program: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="It runs as __main__, on the CPU.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's.")] = None,
    is_module: Annotated[
        bool, typer.Option("-m", help="Run a module in place of a script, as python does.")
    ] = False,
    profile: Annotated[str, typer.Option(help="cuda, or ascend for torch.npu.")] = "cuda",
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs or NPUs it sees.")] = 1,
    ranks: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run it in N processes, as torchrun would.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Then stop the ranks, and say where each is.")
    ] = None,
    queries: Annotated[
        str, typer.Option(metavar="MODE", help="What query() says of unfinished work: clock, early or late.")
    ] = "clock",
    shapes_only: Annotated[
        bool, typer.Option("--shapes-only", help="Give large float tensors no values and no real memory.")
    ] = False,
    memory: Annotated[
        int | None, typer.Option(min=1, metavar="GIB", help="Of each device: 32, or 80 with --shapes-only.")
    ] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Do not fail on findings in files that match.")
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
    card = profile if memory is None else ag.DeviceProfile.named(profile, memory=memory << 30)
    options = checked_options(card, devices, ranks, timeout, queries, shapes_only, ignore or ())
    (_require_module if is_module else _require_python)(program)
    main = program if is_module else Path(program).absolute()  # as `python` makes `__file__`
    with tracing_to(trace_file) as trace, stdout_to_stderr() if as_json else nullcontext():
        outcome = outcome_of(partial(run_as_main, main, arguments or []), options, trace)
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


def _require_module(name: str) -> None:
    """Only its outermost package is looked for, since to look further would run that outside the check."""
    package = name.partition(".")[0]
    if not all(part.isidentifier() for part in name.split(".")):
        raise BadInput(
            f"{name!r} is no module's name. Write `-m package.module`, or give a script without -m."
        )
    if PathFinder.find_spec(package, [str(Path.cwd())]) is None and find_spec(package) is None:
        raise BadInput(
            f"there is no module {package!r}. Install it, or run this from the folder that has it."
        )


def _require_python(name: str) -> None:
    script = Path(name)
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
