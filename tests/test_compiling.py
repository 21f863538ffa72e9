"""The choice between compiled and interpreted, on a package that has only one small module to compile."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from asyncgert import compiling

PACKAGE = Path(compiling.PACKAGE)
MODULE = """
from asyncgert import source

def ask():
    return source.users_line()

@source.boundary
def call(fn):
    return fn()

@source.boundary
def generate(fn):
    yield fn()

@source.boundary
async def wait(fn):
    return fn()

def fail(fn):
    fn()
"""
REPORT = "from asyncgert import compiling, hot; print(compiling.describe(), type(hot.ask).__name__)"
BUILD = "-m", "asyncgert.compiling.build"


def python(root, *args, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "ASYNCGERT_INTERPRETED"}
    environment = inherited | {"PYTHONPATH": str(root)} | environment
    return subprocess.run([sys.executable, *args], cwd=root, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    (root / "asyncgert/compiling").mkdir(parents=True)
    for name in "__init__.py", "source.py", "compiling/__init__.py", "compiling/build.py":
        shutil.copy(PACKAGE / name, root / "asyncgert" / name)
    for path in PACKAGE.glob("places.p*"):
        shutil.copy(path, root / "asyncgert")
    (root / "asyncgert/hot.py").write_text(MODULE)
    (root / "asyncgert/hot.pxd").write_text("from asyncgert.places cimport Places\n")
    assert python(root, "-c", REPORT).stdout == "interpreted: no build for this Python function\n"
    result = python(root, *BUILD)
    assert result.returncode == 0, result.stderr
    return root


@pytest.fixture
def root(built, tmp_path):
    return shutil.copytree(built, tmp_path / "copy")


def append(path, text="# edited\n"):
    with path.open("a") as file:
        file.write(text)


def test_a_build_is_used_unless_it_is_refused(built):
    result = python(built, "-c", REPORT)
    assert (result.stdout, result.stderr) == ("compiled cython_function_or_method\n", "")
    result = python(built, "-c", REPORT, ASYNCGERT_INTERPRETED="1")
    assert (result.stdout, result.stderr) == ("interpreted: ASYNCGERT_INTERPRETED is set function\n", "")


@pytest.mark.parametrize("file", ["hot.py", "hot.pxd", "places.pyx", "places.py", "source.pxd"])
def test_one_edit_or_new_file_makes_all_run_interpreted_with_a_warning(root, file):
    append(root / "asyncgert" / file)
    result = python(root, "-c", REPORT)
    assert result.stdout == f"interpreted: the build of asyncgert.{Path(file).stem} is out of date function\n"
    assert "RuntimeWarning" in result.stderr and "`make compile`" in result.stderr


@pytest.mark.parametrize("pattern", ["asyncgert.places-*", "places.pxd"])
def test_so_does_a_missing_file(root, pattern):
    next(root.rglob(pattern)).unlink()
    assert "asyncgert.places is out of date function" in python(root, "-c", REPORT).stdout


def test_only_what_changed_is_rebuilt_and_a_failure_leaves_the_old_build(root):
    assert python(root, *BUILD).stdout == ""
    failed = python(root, *BUILD, CC="no-such-compiler")
    assert failed.returncode == 1 and "the C compiler failed" in failed.stderr
    assert python(root, "-c", REPORT).stdout.startswith("compiled")

    names = (
        "from asyncgert.compiling import build, modules;"
        "print(*(build._library_name(name, modules()) for name in modules()))"
    )
    hot, places = python(root, "-c", names).stdout.split()
    append(root / "asyncgert/places.pyx")
    same_hot, new_places = python(root, "-c", names).stdout.split()
    assert same_hot == hot and new_places != places
    append(root / "asyncgert/places.pxd")
    assert hot not in python(root, "-c", names).stdout.split()


@pytest.mark.parametrize("interpreted", ["0", "1"])
def test_the_users_line_is_the_same_either_way(built, interpreted, tmp_path):
    (script := tmp_path / "script.py").write_text("""\
import asyncio
from asyncgert import hot, source
assert hot.ask() == (__file__, 3)
assert hot.call(lambda: hot.ask()) == (__file__, 4)
assert source.is_ours(hot.call(hot.ask).file)
assert source.is_ours(next(hot.generate(hot.ask)).file)
assert source.is_ours(asyncio.run(hot.wait(hot.ask)).file)
for line in range(1, 30_000):  # more places than are remembered
    code = compile("hot.ask()", "made.py", "eval").replace(co_firstlineno=line)
    assert eval(code) == ("made.py", line)
try:
    hot.fail(lambda: 1 / 0)
except ZeroDivisionError as error:
    print(source.users_traceback(error.with_traceback(error.__traceback__.tb_next)))
""")
    result = python(built, script, ASYNCGERT_INTERPRETED=interpreted)
    assert result.returncode == 0, result.stderr
    assert "line 12, in <lambda>" in result.stdout and "hot.py" not in result.stdout


def test_a_library_that_cannot_be_loaded_is_reported_with_the_remedy(root):
    next(root.rglob("asyncgert.places-*")).write_bytes(b"")
    message = python(root, "-c", REPORT).stderr.splitlines()[-1]
    assert message.startswith("ImportError: asyncgert's compiled build cannot be loaded")
    assert f"ASYNCGERT_INTERPRETED=1, or delete {root}" in message
