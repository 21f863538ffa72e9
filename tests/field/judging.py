"""Checks a case in a process of its own, as libraries keep state in their modules."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

import asyncgert as ag
from tests.field.declaring import all_cases, run_case

ROOT = Path(__file__).parents[2]
TIMEOUT = 600


def environment_for(case):
    """A release in `requirements/beside.txt` has a folder of its own, which goes first on the path."""
    beside = Path(sys.prefix, "beside", case.release)
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [beside, ROOT]))}


def variants_of(case):
    """The runs that it takes to judge a case, each as a count of ranks and the name of its edits, if any."""
    edited = [(case.ranks[0], variant) for variant in ("plant", "fix") if getattr(case, variant)]
    return [(ranks, "") for ranks in case.ranks] + edited


def judge(case, ranks, variant):
    """Whether the verdict is the expected one, the verdict in a few words, and all that the run printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "tests.field.judging", case.name, str(ranks or 0), variant]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        try:
            run = subprocess.run(
                command, cwd=folder, env=environment_for(case), timeout=2 * TIMEOUT, **options
            )
        except subprocess.TimeoutExpired as error:
            return False, "hung", str(error)
        if run.returncode:
            return False, "raised", run.stdout
        report = json.loads(Path(folder, "report.json").read_text())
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
    return is_expected, verdict, run.stdout


def _check(name, ranks, variant):
    case = all_cases()[name]
    library, version = case.release.split("==")
    if (installed := metadata.version(library).partition("+")[0]) != version:
        sys.exit(f"{name} needs {case.release}, not {installed}. Pin it in tests/field/requirements/")
    use = partial(run_case, name, *filter(None, [variant]))
    report = ag.check_torch(use, ranks=int(ranks) or None, timeout=TIMEOUT, **case.options)
    print(report)
    Path("report.json").write_text(json.dumps(report.to_dict()))


if __name__ == "__main__":
    _check(*sys.argv[1:])
