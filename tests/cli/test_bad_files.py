"""Files that are too large, paths that lead nowhere, and a terminal that knows only ASCII."""

import gzip
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from asyncgert.cli import app, arrays
from asyncgert.files import GiB, MiB
from asyncgert.trace import storage
from tests.ops.support import parse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a limit on memory")


def invoke(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def spawn(command, *, before="", input=None, **environment):
    program = f"from asyncgert.cli import main\n{before}\nmain()"
    arguments = [sys.executable, "-c", program, *command.split()]
    return subprocess.run(arguments, input=input, capture_output=True, env=os.environ | environment)


def sparse(name, size):
    with open(name, "wb") as file:
        file.truncate(size)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Relu(x) }"), "m.onnx")


@pytest.mark.parametrize(
    ("command", "limit", "message"),
    [
        ("run big.py", 2 * GiB, "2 GiB for an ONNX file"),
        ("graph big.py", 2 * GiB, "2 GiB for an ONNX file"),
        ("run m.onnx -i big.py", 8 * GiB, "8 GiB for a file of inputs"),
        ("trace big.py", 4 * GiB, "4 GiB for a trace"),
        ("check big.py", 64 * MiB, "64 MiB for a Python file"),
        ("explore big.py:scenario", 64 * MiB, "64 MiB for a Python file"),
    ],
)
def test_each_kind_of_file_has_a_limit(command, limit, message):
    sparse("big.py", limit + 1)
    result = invoke(command)
    assert result.exit_code == 2 and f"big.py is over the limit of {message}" in result.stderr


def test_a_packed_file_is_judged_by_its_content(monkeypatch):
    for module in arrays, storage:
        monkeypatch.setattr(module, "LIMIT", replace(module.LIMIT, most=MiB))
    np.savez_compressed("x.npz", x=np.zeros(MiB, np.float32))
    Path("run.json.gz").write_bytes(gzip.compress(b" " * 2 * MiB))
    for command in "run m.onnx -i x.npz", "trace run.json.gz":
        result = invoke(command)
        assert result.exit_code == 2 and "unpacked, is over the limit of 1 MiB" in result.stderr


@pytest.mark.parametrize(("count", "status"), [(10, 0), (MiB, 2)])
def test_a_pipe_is_read_up_to_the_limit(count, status):
    np.save("x.npy", np.zeros(count, np.float32))
    lower = "from asyncgert.cli import arrays; object.__setattr__(arrays.LIMIT, 'most', 2**20)"
    result = spawn("run m.onnx -i x=/dev/stdin", before=lower, input=Path("x.npy").read_bytes())
    assert (result.returncode, b"over the limit" in result.stderr) == (status, status == 2)


@pytest.mark.parametrize("command", ["run big", "run m.onnx -i big.npy", "trace big", "run external.onnx"])
def test_a_file_under_its_limit_may_still_not_fit(command):
    sparse("big", GiB)
    np.lib.format.open_memmap("big.npy", "w+", np.uint8, (GiB,))
    model = parse("g () => (uint8[n] y) { y = Identity(w) }")
    weight = model.graph.initializer.add(name="w", data_type=2, dims=[GiB], data_location=1)
    weight.external_data.add(key="location", value="big")
    Path("external.onnx").write_bytes(model.SerializeToString())
    leave_half_a_gib = """import onnx, resource
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)"""
    result = spawn(command, before=leave_half_a_gib)
    assert result.returncode == 2 and b"does not fit in this machine's memory" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "run m.onnx --trace loop.json",
        "run m.onnx -o loop.npz",
        "run loop.json",
        "trace loop.json",
        "check loop.py",
    ],
)
def test_a_loop_of_links_is_refused_before_any_work(command):
    for name in "loop.json", "loop.npz", "loop.py":
        os.symlink(name, name)
    result = invoke(command)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "symbolic links" in result.stderr and "loop." in result.stderr


def test_a_report_prints_in_the_c_locale():
    Path("case.py").write_text("""async def scenario(device):
    a, b = device.stream(), device.stream()
    x = device.alloc(8, stream=a, name="caf\\u00e9")
    a.launch(None, writes=[x])
    b.launch(None, reads=[x])
""")
    result = spawn("explore case.py:scenario --schedules 2", LC_ALL="C", PYTHONUTF8="0")
    assert (result.returncode, result.stderr) == (1, b"")
    assert rb"caf\xe9" in result.stdout
