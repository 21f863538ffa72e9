"""On a release of torch that a check does not fit, it says so."""

import pytest
import torch

import asyncgert as ag
from asyncgert.frontends.torch import versions


@pytest.fixture
def untested(monkeypatch):
    monkeypatch.setattr(versions, "installed_version", lambda: "2.99.0")


def test_this_release_is_a_tested_one():
    assert versions.is_tested()


@pytest.mark.parametrize(
    ("owner", "name"), [(torch.autograd, "_engine_run_backward"), (torch.cuda.nvtx, "_nvtx")]
)
def test_a_part_that_is_gone(untested, monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(ag.UnsupportedError, match=f"torch 2.99.0.*{name}.*Install torch 2.13 or 2.14"):
        ag.check_torch(print)
    assert not torch.cuda.is_initialized()


def test_a_call_that_has_gained_an_argument(untested):
    with pytest.raises(ag.UnsupportedError, match=r"does not fit torch 2\.99\.0.*argument"):
        ag.check_torch(lambda: torch.cuda.current_device("something new"))


def test_the_programs_own_errors_stay_its_own(untested):
    with pytest.raises(TypeError):
        ag.check_torch(lambda: len(3))


def test_a_release_that_fits_is_checked(untested):
    assert ag.check_torch(lambda: torch.ones(1, device="npu"), "ascend").coverage
