"""`asyncgert check` runs a script as `python` would."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from asyncgert.cli import app

WORK = "import os, subprocess, sys, torch\ngröße = torch.ones(2, device='cuda')\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(command):
    return CliRunner().invoke(app, ["check", *command.split()], catch_exceptions=False)


def test_a_script_may_change_its_directory(tmp_path):
    Path("data").mkdir()
    Path("s.py").write_text(WORK + "os.chdir('data')\nassert os.path.exists(__file__)", "utf-8")
    assert check("--trace run.json s.py").exit_code == 0
    assert (tmp_path / "run.json").exists()


def test_a_child_process_does_not_write_into_the_json():
    Path("s.py").write_text(WORK + "subprocess.run([sys.executable, '-c', 'print(42 * 2)'])", "utf-8")
    command = [sys.executable, "-m", "asyncgert", "check", "--json", "s.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["findings"] == []
    assert "84" in result.stderr


@pytest.mark.parametrize(("encoding", "status"), [("utf-8-sig", 0), ("utf-16", 2), ("cp1252", 2)])
def test_encodings(encoding, status):
    Path("s.py").write_text(WORK, encoding, newline="\r\n")
    result = check("s.py")
    assert (result.exit_code, "save it as UTF-8" in result.stderr) == (status, status == 2)


@pytest.mark.parametrize("text", ["-" * 100_000 + "1", "1" + "+1" * 100_000], ids=["parser", "compiler"])
def test_a_script_that_is_nested_too_deeply(text):
    Path("s.py").write_text(text)
    result = check("s.py")
    assert result.exit_code == 2 and "s.py is nested too deeply" in result.stderr
