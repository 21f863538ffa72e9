"""The less common ways to copy a tensor or to reach its memory."""

import _thread
import threading

import pytest
import torch
from torch.nn.functional import one_hot
from torch.utils.dlpack import to_dlpack

import asyncgert as ag
from tests.frontends.torch.support import checked, clean, findings, lines


def ones():
    return torch.ones(4, device="cuda")


def pinned():
    return torch.zeros(4, pin_memory=True)


def copy_each(target, source, non_blocking):
    torch._foreach_copy_([target], [source], non_blocking=non_blocking)
    return target


@pytest.mark.parametrize(
    "download",
    [
        lambda x, non_blocking: x.type(torch.FloatTensor, non_blocking),
        lambda x, non_blocking: x.type("torch.LongTensor", non_blocking=non_blocking),
        lambda x, non_blocking: copy_each(pinned(), x, non_blocking),
    ],
)
def test_a_download_waits_only_if_it_blocks(download):
    def program(non_blocking):
        return download(ones(), non_blocking).tolist()

    assert clean(program, False) == [1] * 4
    assert [finding.ops for finding in findings(program, True)] == [("copy to the host", "tolist")]


@pytest.mark.parametrize(
    "upload",
    [
        lambda host, non_blocking: host.type("torch.cuda.DoubleTensor", non_blocking),
        lambda host, non_blocking: copy_each(ones(), host, non_blocking),
    ],
)
def test_an_upload_waits_only_if_it_blocks(upload):
    def program(non_blocking):
        host = pinned()
        x = upload(host, non_blocking)
        host.fill_(2)
        return x.is_cuda, x.tolist()

    assert clean(program, False) == (True, [0] * 4)
    assert [finding.ops for finding in findings(program, True)] == [("copy to the device", "fill_")]


@pytest.mark.parametrize(("classes", "kinds"), [(2, ["race"]), (-1, [])])
def test_one_hot_waits_only_to_count_the_classes(classes, kinds):
    def program():
        x = ones()
        hot = one_hot(x.long(), num_classes=classes)
        with torch.cuda.stream(torch.cuda.Stream()):
            x.sum()
        return hot.is_cuda, hot.tolist()

    report, result = checked(program)
    assert [finding.kind for finding in report.findings] == kinds
    assert result == (True, [[0, 1]] * 4)


def test_a_storage_is_downloaded_like_a_tensor():
    def program(stream):
        x = torch.ones(2, dtype=torch.uint8, device="cuda")
        with torch.cuda.stream(stream()):
            return x.untyped_storage().cpu().tolist()

    assert clean(program, lambda: None) == [1, 1]
    [race] = findings(program, lambda: torch.cuda.Stream())
    assert lines(race)[1] == "return x.untyped_storage().cpu().tolist()"


def on_a_bare_thread():
    x, done = ones(), threading.Event()
    _thread.start_new_thread(lambda: (x.add_(1), done.set()), ())
    done.wait()


def back_from_numpy():
    return torch.from_numpy(pinned().numpy()[1:])


@pytest.mark.parametrize(
    ("program", "entry"),
    [
        (lambda: ones().untyped_storage()[:8], "part of a storage"),
        (lambda: to_dlpack(ones()), "to_dlpack"),
        (lambda: torch.utils.dlpack.to_dlpack(ones()), "to_dlpack"),
        (on_a_bare_thread, "another thread"),
        (lambda: back_from_numpy().cuda(non_blocking=True), "back from NumPy"),
        (lambda: back_from_numpy().copy_(ones()[1:], non_blocking=True), "back from NumPy"),
    ],
)
def test_a_way_round_the_check_is_listed(program, entry):
    [listed] = ag.check_torch(program).unchecked
    assert entry in listed
    assert to_dlpack is torch.utils.dlpack.to_dlpack is torch._C._to_dlpack


def test_other_copies_from_numpy_are_not_listed():
    def program():
        staging = pinned().numpy()
        torch.from_numpy(staging.copy()).cuda(non_blocking=True)
        return torch.from_numpy(staging).cuda().tolist()

    assert clean(program) == [0] * 4
