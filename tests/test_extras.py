import shlex
import sys

import pytest
from typer.testing import CliRunner

from asyncgert.cli import app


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
    assert f"pip install 'asyncgert[{extra}]'" in result.stderr
