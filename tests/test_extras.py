import re
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app
from asyncgert.extras import require_extra

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))
EXTRAS = PROJECT["project"]["optional-dependencies"]


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("run model.onnx", "onnx", "onnx"),
        ("check script.py", "torch", "torch"),
        ("explore script.py:scenario --dask ''", "distributed", "dask"),
    ],
)
def test_a_command_says_how_to_install_its_extra(command, module, extra, tmp_path, monkeypatch):
    (tmp_path / "script.py").write_text("async def scenario(device): ...")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setitem(sys.modules, module, None)
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == 2
    [requirement] = EXTRAS[extra]
    [command] = re.findall("Run `(.*)`", result.stderr)
    assert shlex.split(command) == [sys.executable, "-m", "pip", "install", requirement]


@pytest.mark.parametrize("extra", ["dask", "onnx", "otel", "torch"])
def test_an_environment_without_pip_gets_uvs_command(extra, monkeypatch):
    for module in "pip", "distributed", "onnx", "opentelemetry.trace", "torch":
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    with pytest.raises(ag.MissingExtraError) as caught:
        require_extra(extra, "This")
    [command] = re.findall("Run `(.*)`", str(caught.value))
    assert shlex.split(command) == ["uv", "pip", "install", "--python", "/my tools/python", *EXTRAS[extra]]
