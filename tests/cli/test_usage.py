from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from asyncgert import compiling
from asyncgert.cli import app


@pytest.mark.parametrize("command", ["run", "graph", "explore", "replay", "trace", "check"])
def test_each_command_has_help_and_refuses_a_missing_argument(command):
    assert command in CliRunner().invoke(app, ["--help"], catch_exceptions=False).stdout
    assert CliRunner().invoke(app, [command, "--help"], catch_exceptions=False).exit_code == 0
    assert CliRunner().invoke(app, [command], catch_exceptions=False).exit_code == 2


def test_the_version():
    kind = "compiled)\n" if compiling.is_compiled() else "interpreted: "
    assert (
        CliRunner().invoke(app, ["--version"]).stdout.startswith(f"asyncgert {version('asyncgert')} ({kind}")
    )
