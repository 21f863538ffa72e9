"""`pytest --check-torch`, on a suite that has never heard of it. Each run imports torch, so there are two."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

CONFTEST = """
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
"""
TESTS = """
import unittest
import pytest, torch
import asyncgert as ag
from conftest import HAS_CUDA, race

pytestmark = pytest.mark.skipif(not HAS_CUDA, reason="no GPU")
CONSTANT = torch.ones(4, device="cuda")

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
    torch.cuda.set_stream(torch.cuda.Stream())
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

class Old(unittest.TestCase):
    def test_failure_in_a_class(self):
        race()
"""
RACE = 'import torch\nx = torch.ones(4, device="cuda")\nwith torch.cuda.stream(torch.cuda.Stream()): x.sum()'


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_each_test_gets_its_own_verdict(tmp_path, workers):
    files = {"conftest.py": CONFTEST, "test_it.py": TESTS, "theirs.py": RACE, "test_error_on_import.py": RACE}
    for name, text in (files | {"pyproject.toml": '[tool.asyncgert]\nignore = ["theirs.py"]'}).items():
        (tmp_path / name).write_text(text)
    options = ["--check-torch", "--check-torch-devices", "2", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options, *workers, "--junitxml=out.xml"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    cases = ElementTree.parse(tmp_path / "out.xml").findall(".//testcase")
    outcomes = {case.get("name"): [child.tag for child in case] or ["passed"] for case in cases}
    assert len(outcomes) == 21, run.stdout
    assert outcomes == {name: [name.split("_")[1]] for name in outcomes}, run.stdout
    assert "race: nothing orders 'ones' and 'sum'" in run.stdout
    assert "illegal-capture" in run.stdout
    assert "1 finding ignored" in run.stdout
    assert "`data_ptr()`" in run.stdout.partition("= check_torch =")[2]
