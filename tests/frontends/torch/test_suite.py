"""`pytest --check-torch`, on a suite that has never heard of it. Each run imports torch, so there are two."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

CONFTEST = """
import multiprocessing
import pytest, torch

HAS_CUDA = torch.cuda.is_available()

def race():
    x = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()

@pytest.fixture(scope="session")
def weights():
    with torch.cuda.stream(torch.cuda.Stream()):
        made = torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    return made

@pytest.fixture
def unawaited():
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.ones(4, device="cuda")

@pytest.fixture
def racy_setup():
    race()

@pytest.fixture
def racy_teardown():
    yield
    race()

def race_and_live_on(has_raced):
    kept = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        kept.cumsum(0)
    has_raced.set()
    FORK.Event().wait()

FORK = multiprocessing.get_context("fork")
"""
TESTS = """
import unittest
import pytest, torch
import asyncgert as ag
from conftest import FORK, HAS_CUDA, race, race_and_live_on

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="no GPU")
CONSTANT = torch.ones(4, device="cuda")
torch.cuda.Stream().cuda_stream

def test_passed_with_a_constant():
    with torch.cuda.stream(torch.cuda.Stream()):
        assert CONSTANT.sum().item() == 4

@pytest.mark.parametrize("again", range(2))
def test_failure_of_one_race_each_time(again):
    race()

@pytest.mark.parametrize("again", range(2))
def test_passed_as_devices_are_synchronised_between_tests(weights, again):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights.add_(1)

def test_failure_between_a_fixture_and_its_test(unawaited):
    unawaited.sum()

def test_error_in_setup(racy_setup): pass

def test_error_in_teardown(racy_teardown): pass

def test_failure_of_its_own():
    race()
    assert 1 == 2

@pytest.mark.xfail(strict=True)
def test_skipped_as_expected():
    race()

def test_passed_though_unchecked():
    CONSTANT.data_ptr()

def test_passed_on_two_devices():
    assert torch.ones(1, device=1).to(0).item() == 1

def test_skipped_for_a_third_device():
    torch.ones(1, device=2)

def test_failure_inside_a_capture():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin()
        CONSTANT.sum().item()

def test_passed_after_that():
    assert CONSTANT.sum().item() == 4

@pytest.mark.check_torch(profile="ascend")
def test_passed_with_its_own_options():
    assert torch.npu.device_count() == 1
    torch.ones(1, device="npu")

@pytest.mark.check_torch(expect="race")
def test_passed_with_its_expected_race():
    race()

def test_passed_with_a_check_of_its_own():
    assert len(ag.check_torch(race).findings) == 1
    assert CONSTANT.is_cuda and torch.cuda.device_count() == 2

def test_passed_as_ignored():
    import theirs

def test_failure_of_a_refusal_in_its_own_check():
    ag.check_torch(lambda: torch.ones(1, device=1))

def test_passed_with_its_default_device():
    torch.set_default_device("cuda")
    try:
        ag.check_torch(print)
        assert torch.ones(1).is_cuda
    finally:
        torch.set_default_device(None)

def test_passed_leaving_a_process():
    FORK.Process(target=race_and_live_on, args=[has_raced := FORK.Event()], daemon=True).start()
    has_raced.wait()

def test_failure_in_a_later_process():
    (process := FORK.Process(target=race)).start()
    process.join()

def test_passed_with_the_whole_pool():
    side = torch.cuda.Stream()
    others = [torch.cuda.Stream() for _ in range(32)]

def test_failure_with_its_own_names():
    x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    with torch.cuda.stream(side):
        x.neg()

def test_failure_and_no_error_as_pytest_prints_a_tensor(unawaited):
    raise ValueError

def test_error_for_an_array_that_was_never_waited_for():
    global KEPT
    KEPT = torch.ones(4, device="cuda").to("cpu", non_blocking=True).numpy()

class Old(unittest.TestCase):
    def test_failure_in_a_class(self):
        with self.subTest():
            race()

    @pytest.mark.explore
    def test_passed_with_a_warning(self): pass
"""
RACE = 'import torch\nx = torch.ones(4, device="cuda")\nwith torch.cuda.stream(torch.cuda.Stream()): x.sum()'


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_each_test_gets_its_own_verdict(tmp_path, workers):
    files = {"conftest.py": CONFTEST, "test_it.py": TESTS, "theirs.py": RACE, "test_error_on_import.py": RACE}
    files["test_error_before_a_skip.py"] = f"{RACE}\nimport pytest\npytest.skip(allow_module_level=True)"
    for name, text in (files | {"pyproject.toml": '[tool.asyncgert]\nignore = ["theirs.py"]'}).items():
        (tmp_path / name).write_text(text)
    options = ["--check-torch", "--check-torch-devices", "2", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options, *workers, "--junitxml=out.xml"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    cases = ElementTree.parse(tmp_path / "out.xml").findall(".//testcase")
    outcomes = {case.get("name"): [child.tag for child in case] or ["passed"] for case in cases}
    assert len(outcomes) == 31, run.stdout
    assert outcomes == {name: [name.split("_")[1]] for name in outcomes}, run.stdout
    assert "race: nothing orders 'ones' and 'sum'" in run.stdout
    assert "illegal-capture" in run.stdout
    assert "1 finding ignored" in run.stdout
    assert "on stream 'side', 'neg' reads" in run.stdout
    assert "`side.wait_stream(torch.cuda.default_stream(0))` before 'neg'" in run.stdout
    assert "`@pytest.mark.explore` does nothing in a `TestCase`" in run.stdout
    summary = run.stdout.partition("= check_torch =")[2]
    assert "`data_ptr()`" in summary and "in test_it.py\n" in summary, summary
    assert "FAILED at the end of the session" in summary and "'cumsum'" in summary, summary
