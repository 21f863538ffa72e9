import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from typer.testing import CliRunner

import asyncgert as ag
from asyncgert.cli import app

SCENARIOS = (Path(__file__).parents[1] / "explorer" / "scenarios.py").read_text()


def invoke(command):
    return CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("my_cases.py").write_text(SCENARIOS + "\nprint('imported')\n")
    Path("broken.py").write_text("\nimport no_such_module\n")
    Path("script.py").write_text("raise SystemExit(0)\n")
    Path("loop.py").symlink_to("loop.py")
    yield
    for name in "my_cases", "broken", "script", "leaves":
        sys.modules.pop(name, None)


def test_a_failure_prints_the_command_that_replays_it():
    explored = invoke("explore my_cases.py:missing_wait --schedules 30 --profile cuda")
    assert explored.exit_code == 1
    command = explored.stdout.splitlines()[-1].strip().removeprefix("asyncgert ")
    assert command.endswith("--profile cuda")
    replayed = invoke(f"{command} --trace run.json")
    assert replayed.exit_code == 1
    assert "assert result[0] == 1" in replayed.stdout
    assert "use" in {span.name for span in ag.Trace.load("run.json").spans}


def test_a_search_saves_the_trace_of_its_first_failure():
    assert invoke("explore my_cases.py:two_delays --schedules 30 --trace run.json").exit_code == 1
    assert {"task two_delays", "task task #6"} <= {span.track for span in ag.Trace.load("run.json").spans}
    clean = invoke("explore my_cases.py:twin --schedules 3 --trace clean.json")
    assert clean.exit_code == 0 and "no trace" in clean.stderr and not Path("clean.json").exists()


def test_the_replay_command_knows_of_timeouts():
    assert invoke("explore my_cases.py:slow_work --schedules 10").exit_code == 0
    command = invoke("explore my_cases.py:slow_work --schedules 10 --timeouts").stdout.splitlines()[-1]
    assert "a timeout of 5 s fired" in invoke(command.strip().removeprefix("asyncgert ")).stdout


def test_json_is_all_of_the_output():
    clean = invoke("explore my_cases.py:twin --strategy exhaustive --json")
    assert clean.exit_code == 0
    assert json.loads(clean.stdout).items() >= {"findings": [], "exhausted": True}.items()


def test_a_child_process_does_not_write_into_the_json():
    Path("loud.py").write_text("import os\n\nasync def case(device):\n    os.system('echo 84')\n")
    command = [sys.executable, "-m", "asyncgert", "explore", "loud.py:case", "--json", "--schedules", "2"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["findings"] == []
    assert "84" in result.stderr


def test_jobs_do_not_change_the_report():
    command = "explore my_cases.py:two_delays --schedules 20 --json"
    alone = invoke(command).stdout
    del sys.modules["my_cases"]
    assert json.loads(alone)["findings"] and invoke(f"{command} --jobs 2").stdout == alone


def test_an_exit_does_not_decide_the_status():
    Path("leaves.py").write_text("async def case(device):\n    raise SystemExit(0)\n")
    result = invoke("explore leaves.py:case --schedules 5 --jobs 2 --json")
    assert result.exit_code == 1
    assert [finding["ops"] for finding in json.loads(result.stdout)["findings"]] == [["SystemExit"]]


NEVER_ENDS_IN_A_WORKER = """
import multiprocessing, os

async def case(device):
    if multiprocessing.parent_process():
        os.write(1, b"started\\n")
        while True:
            pass
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
@pytest.mark.parametrize(
    ("send", "name", "status"),
    [("killpg", "SIGINT", 130), ("kill", "SIGTERM", 143), ("kill", "SIGKILL", -9)],
)
def test_a_signal_ends_the_workers_in_the_middle_of_a_run(send, name, status):
    Path("endless.py").write_text(NEVER_ENDS_IN_A_WORKER)
    # Whoever started the tests may have left Ctrl-C ignored.
    code = "import signal, asyncgert.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", code, "explore", "endless.py:case", "--jobs", "2"]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True) as process:
        try:
            assert [process.stdout.readline() for _ in range(2)] == ["started\n"] * 2
            getattr(os, send)(process.pid, getattr(signal, name))
            _, errors = process.communicate(timeout=20)  # the workers hold the pipes open while they live
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == status and "Traceback" not in errors


def test_an_address_that_dask_refuses_gets_a_message():
    pytest.importorskip("distributed")
    command = [sys.executable, "-m", "asyncgert", "explore", "my_cases.py:twin", "--dask", "bogus://"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert "cannot connect to --dask 'bogus://': unknown address scheme" in result.stderr


def test_a_cluster_that_lacks_the_file_gives_the_same_report(dask_client):
    command = [sys.executable, "-m", "asyncgert", "explore", "my_cases.py:two_delays", "--schedules", "20"]
    Path("elsewhere").mkdir()
    Path("my_cases.py").rename("elsewhere/my_cases.py")
    alone, spread = (
        subprocess.run([*command, *more], cwd="elsewhere", capture_output=True, text=True)
        for more in ([], ["--dask", dask_client.scheduler.address])
    )
    assert (spread.returncode, spread.stdout) == (1, alone.stdout), spread.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explore my_cases.py", "FILE.py:SCENARIO"),
        ("explore absent.py:twin", "no file absent.py"),
        ("explore my_cases.py:twine", "missing_wait, twin"),
        ("explore my_cases.py:np", "one argument"),
        ("explore broken.py:twin", "broken.py:2 failed: ModuleNotFoundError"),
        ("explore my_cases.py:twin --jobs 2 --dask here", "one of them"),
        ("explore my_cases.py:twin --jobs 999999999999", "over the limit of 4096"),
        ("explore script.py:twin", "script.py:1 failed: SystemExit: 0\nput the code that exits under"),
        ("explore loop.py:twin", "no file loop.py"),
        ("explore my_cases.py:twin --trace run.txt", "cannot save"),
        ("replay my_cases.py:twin s1-12", "'s1-12' is garbled"),
        ("replay my_cases.py:twin s1-12 --trace run.txt", "cannot save"),
    ],
)
def test_bad_input_gets_a_message(command, message):
    result = invoke(command)
    assert result.exit_code == 2
    assert message in result.stderr
