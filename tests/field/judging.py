"""Checks a case in a process of its own, as libraries keep state in their modules."""

import io
import json
import os
import subprocess
import sys
import tempfile
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from importlib import metadata
from multiprocessing import forkserver
from pathlib import Path

import asyncgert as ag
from tests.field.declaring import all_cases, run_case

ROOT = Path(__file__).parents[2]
TIMEOUT = 600
PRELOADED = ["asyncgert.frontends.torch.processes", "torch._dynamo", "torch.distributed.fsdp", "pydantic"]


def _beside(release):
    """A release in `requirements/beside.txt` has a folder of its own, which goes first on the path."""
    return Path(sys.prefix, "beside", release)


def environment_for(case):
    return environment_with([case.release, *case.beside])


def environment_with(releases):
    path = os.pathsep.join(map(str, [*map(_beside, releases), ROOT]))
    return {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}


def variants_of(case):
    """The runs that it takes to judge a case, each as a count of ranks and the name of its edits, if any."""
    edited = [(case.ranks[0], variant) for variant in ("plant", "fix") if getattr(case, variant)]
    return [(ranks, "") for ranks in case.ranks] + edited


def judge(case, ranks, variant):
    """Whether the verdict is the expected one, the verdict in a few words, and all that the run printed."""
    with tempfile.TemporaryDirectory() as folder:
        run = _run_here if ranks and not _beside(case.release).exists() else _run_apart
        output, saved = run(case, ranks, variant, folder), Path(folder, "report.json")
        if not saved.exists():
            return False, "raised", output
        return *verdict_on(case, variant, json.loads(saved.read_text())), output


def verdict_on(case, variant, report):
    findings = report["findings"]
    if variant == "fix" or not (variant or case.finds):
        is_expected = not findings
    elif variant == "plant":
        is_expected = bool(findings)
    else:
        kind, text = case.finds
        is_expected = any(found["kind"] == kind and text in found["message"] for found in findings)
    verdict = ", ".join(sorted({found["kind"] for found in findings})) or "clean"
    if report["unchecked"]:
        verdict += f" ({len(report['unchecked'])} unchecked)"
    return is_expected, verdict


def _run_apart(case, ranks, variant, folder):
    command = [sys.executable, "-m", "tests.field.judging", case.name, str(ranks or 0), variant]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    try:
        run = subprocess.run(command, cwd=folder, env=environment_for(case), timeout=2 * TIMEOUT, **options)
    except subprocess.TimeoutExpired as error:
        return str(error)
    return run.stdout


def _run_here(case, ranks, variant, folder):
    """Ranks are new processes anyway. All are forks of one server, so that torch is imported just once."""
    forkserver.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()
    with chdir(folder), redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        try:
            _check(case.name, ranks, variant)
        except Exception:
            traceback.print_exc()
    return output.getvalue()


def _check(name, ranks, variant):
    case = all_cases()[name]
    library, version = case.release.split("==")
    if (installed := metadata.version(library).partition("+")[0]) != version:
        raise LookupError(f"{name} needs {case.release}, not {installed}. Pin it in tests/field/requirements")
    use = partial(run_case, name, *filter(None, [variant]))
    report = ag.check_torch(use, ranks=int(ranks) or None, timeout=TIMEOUT, **case.options)
    print(report)
    Path("report.json").write_text(json.dumps(report.to_dict()))


if __name__ == "__main__":
    _check(*sys.argv[1:])
