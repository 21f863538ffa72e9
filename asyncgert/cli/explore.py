"""`asyncgert explore` and `asyncgert replay`."""

import importlib.util
import inspect
import json
import os
import shlex
import sys
import traceback
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import asyncgert as ag
from asyncgert.cli.options import PYTHON_FILE
from asyncgert.cli.pools import open_pool
from asyncgert.cli.terminal import BadInput, progress_bar, say, stdout_to_stderr
from asyncgert.cli.trace import TraceFile, check_target, save
from asyncgert.explorer.campaign import MAX_STEPS, StrategyName
from asyncgert.explorer.harness import Scenario

Target = Annotated[
    str, typer.Argument(metavar="FILE.py:SCENARIO", help="An async function of a device.", show_default=False)
]
Profile = Annotated[str, typer.Option(help="The device's rules: ascend or cuda.")]
MaxSteps = Annotated[int, typer.Option(min=1, help="Give up on a run that takes more steps.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]


def explore(
    target: Target,
    schedules: Annotated[int, typer.Option(min=1, help="How many to run, at most.")] = 100,
    seed: int = 0,
    strategy: StrategyName = "pct",
    timeouts: Annotated[bool, typer.Option("--timeouts", help="Let timeouts fire at any point.")] = False,
    profile: Profile = "ascend",
    jobs: Annotated[int, typer.Option(min=1, help="Spread the runs over this many processes.")] = 1,
    dask: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Or over this Dask cluster.")] = None,
    trace: TraceFile = None,
    max_steps: MaxSteps = MAX_STEPS,
    as_json: AsJson = False,
) -> None:
    """Run a scenario under many schedules, and report its ordering bugs. A trace is the first one's."""
    if trace is not None:
        check_target(trace)
    with stdout_to_stderr() if as_json else nullcontext():
        scenario = _load(target)
        with open_pool(jobs, dask, scenario) as pool, progress_bar("schedules", schedules) as progress:
            arguments = scenario, schedules, seed, strategy, profile, pool
            report = ag.explore(*arguments, timeouts=timeouts, max_steps=max_steps, progress=progress)
        if trace is not None and report.findings:
            save(ag.replay(scenario, report.findings[0].schedule, profile, max_steps=max_steps).trace, trace)
        elif trace is not None:
            say(f"No schedule failed, so there is no trace to save to {trace}", stderr=True)
    _show(report, as_json, target, profile, max_steps)


def replay(
    target: Target,
    schedule: Annotated[str, typer.Argument(help="From a finding.", show_default=False)],
    profile: Annotated[str | None, typer.Option(help="The device's rules. The schedule knows them.")] = None,
    trace: TraceFile = None,
    max_steps: MaxSteps = MAX_STEPS,
    as_json: AsJson = False,
) -> None:
    """Run a scenario under one schedule again."""
    if trace is not None:
        check_target(trace)
    with stdout_to_stderr() if as_json else nullcontext():
        report = ag.replay(_load(target), schedule, profile, max_steps=max_steps)
    if trace is not None:
        save(report.trace, trace)
    _show(report, as_json, target, profile, max_steps)


def _show(report: ag.Report, as_json: bool, target: str, profile: str | None, max_steps: int) -> None:
    options = ["--profile", profile] if profile and profile != "ascend" else []
    options += ["--max-steps", str(max_steps)] if max_steps != MAX_STEPS else []
    commands = {
        finding.schedule: shlex.join(["asyncgert", "replay", target, finding.schedule, *options])
        for finding in report.findings
    }
    if as_json:
        document = report.to_dict()
        for finding in document["findings"]:
            finding["replay"] = commands[finding["schedule"]]
        print(json.dumps(document, indent=2))
    else:
        say(str(report))
        if commands and report.trace is None:
            say("\n  ".join(["\nReplay with:", *commands.values()]))
    raise typer.Exit(1 if report.findings else 0)


def _load(target: str) -> Scenario:
    """Import FILE.py and return its SCENARIO."""
    file, _, name = target.rpartition(":")
    path = Path(os.path.realpath(file))  # `resolve` raises for a loop of links
    if not name or path.suffix != ".py":
        raise BadInput(f"{target!r} does not name a scenario; write FILE.py:SCENARIO")
    if not path.is_file():
        raise BadInput(f"there is no file {file}")
    PYTHON_FILE.check(file, path.stat().st_size)
    # A pool's processes will import it by its file's name, so it must have that name and be on the path.
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    try:
        spec.loader.exec_module(module)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{file}:{lines[-1]}" if lines else file
        message = f"importing {where} failed: {type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            message += '\nput the code that exits under `if __name__ == "__main__":`'
        raise BadInput(message) from None
    if not hasattr(module, name):
        known = [each for each, value in vars(module).items() if inspect.iscoroutinefunction(value)]
        raise BadInput(f"{file} has no {name!r}; its async functions are: {', '.join(known) or 'none'}")
    scenario: Scenario = getattr(module, name)
    return scenario
