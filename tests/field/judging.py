"""Checks a case in a process of its own, as libraries keep state in their modules.

All those processes are forks of one server, so that torch is imported just once.
"""

import io
import json
import os
import sys
import tempfile
import traceback
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from importlib import metadata
from multiprocessing import forkserver, get_context
from pathlib import Path
from unittest import mock

import asyncgert as ag
from tests.field.declaring import all_cases, run_case

ROOT = Path(__file__).parents[2]
TIMEOUT = 600
PRELOADED = ["asyncgert.frontends.torch.processes", "torch._dynamo", "torch.distributed.fsdp", "pydantic"]
# The stall is in with the fix, as on a GPU. So it is known to apply, and to bring no bug of its own.
EDITS = {"": (), "plant": ("plant",), "fix": ("fix", "stall")}
_SERVER = get_context("forkserver")


def _folders_of(releases):
    """A release in `requirements/beside.txt` has a folder of its own, which goes first on the path."""
    return [str(Path(sys.prefix, "beside", release)) for release in releases]


def environment_for(case):
    return environment_with([case.release, *case.beside])


def environment_with(releases):
    path = os.pathsep.join([*_folders_of(releases), str(ROOT)])
    return {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}


def variants_of(case):
    """The runs that it takes to judge a case, each as a count of ranks and the name of its edits, if any."""
    edited = [(case.ranks[0], variant) for variant in ("plant", "fix") if getattr(case, variant)]
    return [(ranks, "") for ranks in case.ranks] + edited


def judge(case, ranks, variant):
    """Whether the verdict is the expected one, the verdict in a few words, and all that the run printed."""
    _SERVER.set_forkserver_preload(PRELOADED)
    forkserver.ensure_running()
    with tempfile.TemporaryDirectory() as folder:
        output = _run_on_ranks(case, ranks, variant, folder) if ranks else _run_apart(case, variant, folder)
        if not (saved := Path(folder, "report.json")).exists():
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


def _run_apart(case, variant, folder):
    output = Path(folder, "output.txt")
    process = _SERVER.Process(target=_check_into, args=(output, case.name, variant))
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return output.read_text(errors="replace")


def _check_into(output, name, variant):
    os.chdir(output.parent)
    with output.open("w") as file:
        for stream in sys.stdout, sys.stderr:
            os.dup2(file.fileno(), stream.fileno())
    _check(all_cases()[name], None, variant)


def _run_on_ranks(case, ranks, variant, folder):
    """Ranks are new processes anyway."""
    with chdir(folder), redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
        try:
            _check(case, ranks, variant)
        except Exception:
            traceback.print_exc()
    return output.getvalue()


def _check(case, ranks, variant):
    library, version = case.release.split("==")
    use = partial(run_case, case.name, *EDITS[variant])
    with mock.patch.object(sys, "path", _folders_of([case.release, *case.beside]) + sys.path):
        if (installed := metadata.version(library).partition("+")[0]) != version:
            raise LookupError(f"{case.name} needs {case.release}, not {installed}. Pin it in requirements/")
        report = ag.check_torch(use, ranks=ranks, timeout=TIMEOUT, **case.options)
    print(report)
    Path("report.json").write_text(json.dumps(report.to_dict()))
