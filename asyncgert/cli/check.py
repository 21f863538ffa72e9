"""`asyncgert check`."""

import json
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

import asyncgert as ag
from asyncgert.cli.options import PYTHON_FILE
from asyncgert.cli.terminal import BadInput, say, stdout_to_stderr, stop
from asyncgert.cli.trace import TraceFile, tracing_to
from asyncgert.source import is_users

# Everything after the script's name is the script's own, as with `python`.
SETTINGS = {"allow_interspersed_args": False}


def check(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py", help="It runs as __main__, on the CPU.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="The script's.")] = None,
    profile: Annotated[str, typer.Option(help="cuda, or ascend for torch.npu.")] = "cuda",
    devices: Annotated[int, typer.Option(min=1, metavar="N", help="How many GPUs or NPUs it sees.")] = 1,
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
    failures: list[str] = []

    def run_script() -> None:
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ending:
            if ending.code not in (None, 0):
                failures.append(f"The script called sys.exit({ending.code!r}).")
        except ag.UnsupportedError:
            raise
        except Exception as error:
            failures.append(f"The script failed:\n{_users_traceback(error)}")

    output = stdout_to_stderr() if as_json else nullcontext()
    with tracing_to(trace_file) as trace, _as_main(script, arguments or []), output:
        report = ag.check_torch(run_script, profile, trace=trace, devices=devices)
    if failures:
        report.unchecked.append("the rest of the script, which did not reach its end")
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        say(str(report))
    if failures:
        stop(1, failures[0])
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


@contextmanager
def _as_main(script: Path, arguments: list[str]) -> Iterator[None]:
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        with chdir(Path.cwd()):  # the script may move, and --trace is relative to where we began
            yield
    finally:
        sys.argv, sys.path[:] = argv, path


def _users_traceback(error: Exception) -> str:
    """Without the frames that led to the script."""
    entry = error.__traceback__
    while entry is not None and not is_users(entry.tb_frame.f_code):
        entry = entry.tb_next
    return "".join(traceback.format_exception(type(error), error, entry)).rstrip()
