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

@pytest.mark.asyncio
@pytest.mark.explore(schedules=2)
async def test_passes_with_both_marks():
    await asyncio.sleep(3600)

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


FIXTURES = """
import asyncio, logging, os, time
import aiosqlite, pytest

pytestmark = pytest.mark.explore(schedules=20)
events = []

async def fill(cache, load):
    async def get(delay):
        await asyncio.sleep(delay)
        if "key" not in cache:
            cache["key"] = await load()
            return 1
        return 0
    assert 1 == max(1, sum(await asyncio.gather(get(0), get(1))))

@pytest.fixture
def cache():
    return {}

async def test_fails_though_the_first_schedule_fills_the_cache(cache):
    await fill(cache, lambda: asyncio.sleep(0))

@pytest.fixture
async def db(tmp_path):
    async with aiosqlite.connect(tmp_path / "db") as db:
        await db.executescript("PRAGMA synchronous = OFF; CREATE TABLE t (x)")
        yield db

async def test_fails_with_an_async_fixture(cache, db):
    await fill(cache, lambda: db.execute_fetchall("SELECT * FROM t"))

@pytest.fixture(scope="module")
def wide():
    events.append("wide")

@pytest.fixture(params=[1, 2])
def outer(request, wide):
    events.append("outer")
    request.addfinalizer(lambda: events.append("finalizer"))
    yield asyncio.run(asyncio.sleep(0, request.param))
    events.append("outer ends")

class TestInAClass:
    def setup_method(self):
        self.seen = []

    @pytest.fixture
    async def outer(self, outer, ag_device):
        self.seen.append(ag_device)
        yield outer * 10
        await asyncio.sleep(1)
        events.append("inner ends")

    @pytest.mark.parametrize("outer", [3], indirect=True)
    async def test_passes_with_an_override(self, outer, ag_device, request, caplog, capsys):
        assert outer == 30 and self.seen == [ag_device] and not caplog.records
        assert request.getfixturevalue("cache") == {} and capsys.readouterr().out == ""
        request.getfixturevalue("cache")["key"] = logging.warning("once"), print("once")

def test_passes_after_them_in_order():
    assert events == ["wide", *["outer", "inner ends", "outer ends", "finalizer"] * 20]

async def test_passes_with_parameters(outer):
    assert outer in (1, 2)

@pytest.fixture
async def stubborn(monkeypatch):
    monkeypatch.setenv("PLANTED", "1")
    yield
    await asyncio.Event().wait()

@pytest.fixture
async def also_stubborn(stubborn):
    yield
    await asyncio.Event().wait()

async def test_fails_on_a_hang(also_stubborn):
    await asyncio.Event().wait()

def test_passes_once_that_is_undone():
    assert "PLANTED" not in os.environ

@pytest.fixture
async def absent():
    pytest.skip("no server")

async def test_is_skipped(absent): ...

@pytest.fixture
def started():
    return time.monotonic()

async def test_passes_on_one_clock(started):
    await asyncio.sleep(5)
    assert time.monotonic() - started == 5

@pytest.fixture
def anyio_backend():
    return "asyncio"

@pytest.mark.anyio
async def test_passes_beside_anyios_plugin(db):
    await db.execute("DROP TABLE t")

@pytest.fixture
def checks_afterwards(cache):
    yield
    assert not cache

async def test_fails_in_a_teardown(checks_afterwards, cache):
    cache["left"] = 1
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
    assert len(verdicts) == 17, output
    assert set(verdicts) == {("passes", "PASSED"), ("fails", "FAILED"), ("is", "SKIPPED"), ("errs", "ERROR")}
    for message in "nothing orders 'first' and 'second'", "of kind 'deadlock'", "takes only these", "'rice'":
        assert message in output
    assert "a device of its own" in output and "return instead of exiting" in output
    if mode == "auto":
        command = re.search(r"pytest (\S+some_schedules --asyncgert-replay=\S+)", output)[1]
        replayed = run(tmp_path, *shlex.split(command))
        assert "assert [2, 1] == [1, 2]" in replayed and "in 1 schedule\n" in replayed


def test_each_schedule_has_its_own_fixtures(tmp_path):
    (tmp_path / "test_it.py").write_text(FIXTURES)
    output = run(tmp_path, "--asyncio-mode=auto", "-p", "anyio")
    verdicts = re.findall(r"::test_(passes|fails|is)\S* ([A-Z]+)", output)
    assert len(verdicts) == 12, output
    assert set(verdicts) == {("passes", "PASSED"), ("fails", "FAILED"), ("is", "SKIPPED")}, output
    command = re.search(r"pytest (\S+async_fixture --asyncgert-replay=\S+)", output)[1]
    assert "assert 1 == 2" in run(tmp_path, *shlex.split(command), "-p", "anyio")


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
    spans = ag.Trace.load(page.with_suffix(".json")).spans
    assert [span.kind for span in spans if span.track != "task test_race"] == ["launch"] * 5


def test_stepping_from_the_start_is_refused_and_does_not_pass(tmp_path):
    (tmp_path / "test_it.py").write_text(BUGS)
    output = run(tmp_path, "-k", "test_race", "--trace", typed="continue\n" * 30)
    assert "1 failed" in output and "--trace cannot step" in output


def test_loading_it_imports_nothing_heavy():
    code = "import sys, asyncgert.pytest_plugin; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert {name for name in modules if name.startswith(("asyncgert", "numpy", "anyio"))} == {
        "asyncgert",
        "asyncgert.compiling",
        "asyncgert.pytest_plugin",
    }
