"""Runs the offloading and stream tests of real projects, unmodified, under `pytest --check-torch`.

docs/found.md says why some are left out.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from tests.field.judging import ROOT, environment_with


@dataclass(frozen=True)
class Suite:
    release: str
    arguments: str
    counts: dict[str, int]
    beside: tuple[str, ...] = ()


SUITES = [
    Suite(
        "accelerate==1.16.0",
        "tests/test_big_modeling.py tests/test_hooks.py tests/test_offload.py "
        "--deselect=tests/test_big_modeling.py::BigModelingTester::test_dispatch_model_tied_weights_memory",
        {"passed": 49, "skipped": 6},
    ),
    Suite(
        "compressed-tensors==0.21.0",
        "tests/test_offload --ignore-glob=*_dist* --ignore-glob=*/convert "
        "--ignore=tests/test_offload/test_conftest.py --ignore=tests/test_offload/test_load.py "
        "--deselect=tests/test_offload/test_dispatch.py::test_offload_and_dispatch_model",
        {"passed": 226},
    ),
    Suite(
        "timm==1.0.32",
        "-p vision_operators tests/test_data.py::test_prefetch_loader_consumer_lifetime "
        "tests/test_optim.py::test_adam_clipping_threshold_cuda_graph",
        {"passed": 6},
        beside=("torchvision==0.28.0",),
    ),
]


def source_of(release):
    """The unpacked source package, which is kept in the environment."""
    folder = Path(sys.prefix, "sources", release)
    if not folder.exists():
        with tempfile.TemporaryDirectory() as downloads:
            options = ["-q", "--no-deps", "--no-build-isolation", "--no-binary=:all:", "-d", downloads]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, release], check=True)
            with tarfile.open(next(Path(downloads).iterdir())) as archive:
                archive.extractall(folder, filter="data")
    return next(folder.iterdir())


def outcomes_of(suite):
    source, environment = source_of(suite.release), environment_with(suite.beside)
    paths = [source / "src", ROOT / "tests" / "field" / "plugins", environment["PYTHONPATH"]]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = ["--check-torch", "--check-torch-devices=2", "--timeout=600"]
        options += ["-qrfEs", "--disable-warnings", f"--junitxml={results}"]
        # An empty configuration keeps pytest from finding this project's, above the environment.
        options += ["-c", os.devnull, f"--rootdir={source}", f"--confcutdir={source}"]
        command = [sys.executable, "-m", "pytest", *options, *suite.arguments.split()]
        subprocess.run(command, cwd=source, env=environment)
        return Counter(map(_outcome, ElementTree.parse(results).iter("testcase")))


def _outcome(test):
    tags = {child.tag for child in test}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def main(only):
    failed = []
    for suite in SUITES:
        if suite.release.startswith(only):
            counts = dict(outcomes_of(suite))
            print("ok  " if counts == suite.counts else "FAIL", suite.release, counts, flush=True)
            failed += [f"{suite.release} should give {suite.counts}"] * (counts != suite.counts)
    return "\n".join(failed) or 0


if __name__ == "__main__":
    sys.exit(main(tuple(sys.argv[1:]) or ""))
