"""The plugin, as installed, in a pytest of its own."""

import re
import shlex
import subprocess
import sys

import pytest

import asyncgert as ag

TESTS = """
import asyncio
import pytest

devices = []

async def race(device):
    x = device.alloc(1)
    device.stream().launch(None, writes=[x], name="first")
    device.stream().launch(None, writes=[x], name="second")

@pytest.mark.explore(schedules=7, profile="cuda")
@pytest.mark.parametrize("size", [1, 2])
async def test_passes_with_fixtures(ag_device, tmp_path, size):
    assert tmp_path.is_dir() and ag_device.profile.name == "cuda" and ag_device not in devices
    devices.append(ag_device)
    await asyncio.sleep(3600)

@pytest.mark.asyncio
async def test_passes_on_asyncio():
    assert len(devices) == 14

@pytest.mark.asyncio
@pytest.mark.parametrize("explored", [False, pytest.param(True, marks=pytest.mark.explore(schedules=2))])
async def test_passes_with_a_mark_on_one_case(explored):
    assert (asyncio.get_running_loop().time() == 0) == explored

@pytest.mark.explore(schedules=2)
async def test_fails_on_a_warning_of_another_device():
    import asyncgert
    asyncgert.Device()

@pytest.mark.explore(schedules=5)
class TestClass:
    @pytest.mark.explore(expect="race")
    async def test_passes_as_expected(self, ag_device):
        await race(ag_device)

    async def test_fails_on_a_race(self, ag_device):
        await race(ag_device)

    async def test_is_skipped(self):
        pytest.skip("not today")

@pytest.mark.explore(schedules=20)
async def test_fails_on_some_schedules():
    log = []
    async def note(name):
        await asyncio.sleep(0)
        log.append(name)
    await asyncio.gather(note(1), note(2))
    assert log == [1, 2]

@pytest.mark.explore(schedules=2, expect="deadlock")
async def test_fails_without_the_expected(ag_device):
    await race(ag_device)

@pytest.mark.explore(schedules=2)
async def test_fails_on_an_exit():
    raise SystemExit(0)

@pytest.mark.explore(schedules=2, expect="race")
async def test_passes_with_a_race_before_an_exit(ag_device):
    await race(ag_device)
    raise SystemExit(0)

@pytest.mark.explore(shedules=2)
async def test_fails_on_a_typo(): ...

@pytest.mark.explore(expect="rice")
async def test_fails_on_an_unknown_kind(): ...

def test_errs_unmarked(ag_device): ...
"""

# Each test has its bug on a line that ends in `# here`, where `clue` is the test's number.
BUGS = """
import asyncio
import pytest

pytestmark = pytest.mark.explore(schedules=20, profile="cuda")

async def test_race(ag_device):
    x, streams = ag_device.alloc(1), [ag_device.stream(), ag_device.stream()]
    for clue in range(5):
        streams[clue == 1].launch(None, writes=[x], name=f"write {min(clue, 2)}")  # here

async def test_assertion_beside_a_race(ag_device):
    clue, log, x = 2, [], ag_device.alloc(1)
    for name in "ab":
        ag_device.stream().launch(lambda _, name=name: log.append(name), writes=[x])
    await ag_device.synchronize()
    assert log == ["a", "b"]  # here

async def test_launched_function(ag_device):
    def kernel(clue=3):
        raise ValueError  # here
    ag_device.default_stream.launch(kernel)
    await ag_device.synchronize()

async def test_unheard_task():
    async def dies(clue):
        await asyncio.sleep(None)  # here
    task = asyncio.create_task(dies(4))
    await asyncio.sleep(1)

async def test_hang():
    clue = 5
    await asyncio.Event().wait()  # here

async def test_stuck_stream(ag_device):
    clue, stream = 6, ag_device.stream()
    stream.wait(ag_device.notify())
    await stream.synchronize()  # here
"""


def run(folder, *arguments, typed=None):
    options = "-W", "error", "--strict-markers", "-o", "asyncio_default_fixture_loop_scope=function"
    plugins = "--disable-plugin-autoload", "-p", "asyncgert", "-p", "pytest_asyncio.plugin"
    command = [sys.executable, "-m", "pytest", "-v", *options, *plugins, *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, input=typed).stdout


@pytest.mark.parametrize("mode", ["auto", "strict"])
def test_marked_tests_are_scenarios_beside_pytest_asyncio(tmp_path, mode):
    (tmp_path / "test_it.py").write_text(TESTS)
    output = run(tmp_path, f"--asyncio-mode={mode}")
    verdicts = re.findall(r"::test_(passes|fails|is|errs)\S* ([A-Z]+)", output)
    assert len(verdicts) == 16, output
    assert set(verdicts) == {("passes", "PASSED"), ("fails", "FAILED"), ("is", "SKIPPED"), ("errs", "ERROR")}
    for message in "nothing orders 'first' and 'second'", "of kind 'deadlock'", "takes only these", "'rice'":
        assert message in output
    assert "a device of its own" in output and "return instead of exiting" in output
    if mode == "auto":
        command = re.search(r"pytest (\S+some_schedules --asyncgert-replay=\S+)", output)[1]
        replayed = run(tmp_path, *shlex.split(command))
        assert "assert [2, 1] == [1, 2]" in replayed and "in 1 schedule\n" in replayed


def test_the_debugger_opens_at_the_finding(tmp_path):
    (tmp_path / "test_it.py").write_text(BUGS)
    output = run(tmp_path, "--pdb", typed="print('clue', clue)\ncontinue\n" * 6)
    stops = re.findall(r"^-> .*# here\n\(Pdb\) clue (\d)", output, re.MULTILINE)
    assert stops == list("123456"), output


def test_a_replay_saves_its_trace_and_can_be_debugged(tmp_path):
    (tmp_path / "test_it.py").write_text(BUGS)
    command = re.search(r"pytest (\S+ --asyncgert-replay=\S+)", run(tmp_path, "-k", "test_race"))[1]
    output = run(tmp_path, *shlex.split(command), "--basetemp=kept", "--pdb", typed="p clue\ncontinue\n")
    assert "# here\n(Pdb) 1\n" in output
    [page] = (tmp_path / "kept").glob("*0/trace.html")
    assert str(page) in output and "nothing orders" in page.read_text()
    assert len(ag.Trace.load(page.with_suffix(".json")).spans) == 5


def test_stepping_from_the_start_is_refused_and_does_not_pass(tmp_path):
    (tmp_path / "test_it.py").write_text(BUGS)
    output = run(tmp_path, "-k", "test_race", "--trace", typed="continue\n" * 30)
    assert "1 failed" in output and "--trace cannot step" in output


def test_loading_it_imports_nothing_heavy():
    code = "import sys, asyncgert.pytest_plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert {name for name in modules if name.startswith(("asyncgert", "numpy", "anyio"))} == {
        "asyncgert",
        "asyncgert.pytest_plugin",
    }
