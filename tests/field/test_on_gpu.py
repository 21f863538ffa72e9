"""On real CUDA, with a stream held up, each bug of docs/found.md gives a wrong value until it is fixed.

Run these in the environment of `make field`. They were written without a GPU, and have never run.
"""

import subprocess
import sys

import pytest

from tests.field.declaring import all_cases
from tests.field.judging import environment_for


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name, case in all_cases().items() if case.stall])
def test_a_stalled_stream_gives_a_wrong_value(name, tmp_path):
    torch, case = pytest.importorskip("torch"), all_cases()[name]
    ranks = case.ranks[0]
    if torch.cuda.device_count() < (needed := ranks or case.options.get("devices", 1)):
        pytest.skip(f"needs {needed} CUDA device(s)")
    script = tmp_path / "run.py"
    script.write_text("import sys, tests.field.declaring as field\nfield.run_case(*sys.argv[1:])\n")
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []

    def run(*variants):
        command = [sys.executable, *torchrun, script, name, *variants]
        return subprocess.run(
            command, cwd=tmp_path, env=environment_for(case), capture_output=True, text=True
        )

    stalled = run("stall")
    assert "AssertionError" in stalled.stderr, stalled.stderr
    if case.fix:  # otherwise a later release has it
        mended = run("fix", "stall")
        assert mended.returncode == 0, mended.stderr
