import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app

EXAMPLE = Path(__file__).parents[3] / "examples" / "prefetch_race.py"
START = "import sys, torch\nx = torch.ones(2, device='cuda' if torch.cuda.is_available() else 'cpu')\n"
RACE = "with torch.cuda.stream(torch.cuda.Stream()): x.sum()\n"


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


def test_the_example_has_a_bug_until_it_is_fixed(tmp_path):
    racy = check("--trace", tmp_path / "run.json", EXAMPLE)
    assert racy.exit_code == 1
    assert "`batch.record_stream(torch.cuda.default_stream())`" in racy.stdout
    assert "copier" in {span.track for span in ag.Trace.load(tmp_path / "run.json").spans}
    fixed = check(EXAMPLE, "--fixed")
    assert (fixed.exit_code, "0 findings" in fixed.stdout) == (0, True)


@pytest.mark.parametrize(
    ("source", "options", "status", "texts"),
    [
        (START + "sys.exit(0)", [], 0, ["0 findings"]),
        (START + RACE + "sys.exit()", [], 1, ["race:"]),
        (START + "sys.exit(3)", [], 1, ["sys.exit(3)"]),
        (START + RACE + "1 / 0", [], 1, ["race:", "ZeroDivisionError", "did not reach its end"]),
        (START + "x.data_ptr()", [], 2, ["not checked", "--allow-unchecked"]),
        (START + "x.data_ptr()", ["--allow-unchecked"], 0, ["not checked"]),
        (START + "x.cuda(1)", [], 2, ["second device", "script.py:3"]),
        (START + "x.npu()", ["--profile", "ascend"], 0, ["0 findings"]),
        (START, ["--profile", "tpu"], 2, ["no device profile"]),
        ("print(1)", [], 2, ["never put work"]),
        ("def (", [], 2, ["not a Python script"]),
        (None, [], 2, ["cannot read the script"]),
    ],
)
def test_exit_status(tmp_path, source, options, status, texts):
    if source is not None:
        (tmp_path / "script.py").write_text(source)
    result = check(*options, tmp_path / "script.py")
    assert result.exit_code == status
    assert all(text in result.output for text in texts), result.output


def test_the_script_gets_its_arguments_and_its_neighbours(tmp_path):
    (tmp_path / "script_neighbour.py").write_text("GREETING = 'hello'")
    script = tmp_path / "script.py"
    script.write_text(
        START + RACE + "from script_neighbour import *; print(GREETING, __name__, sys.argv[1:])"
    )
    before = sys.argv[:], sys.path[:]
    result = check("--json", script, "--help", "--profile", "x")
    assert "hello __main__ ['--help', '--profile', 'x']" in result.stderr
    assert [site["line"] for site in json.loads(result.stdout)["findings"][0]["sites"]] == [2, 3]
    assert (sys.argv, sys.path) == before
