import pytest
import torch

from tests.frontends.torch import programs


@pytest.mark.check_torch
@pytest.mark.parametrize("steps", [3])
def test_a_marked_test_runs_in_a_check(steps):
    assert programs.double_buffer_overwritten(fixed=True, steps=steps)


@pytest.mark.check_torch(expect="race")
def test_a_marked_test_may_expect_a_finding():
    assert programs.missing_wait(fixed=False)


@pytest.mark.check_torch(profile="ascend", allow_unchecked=True)
def test_a_marked_test_may_accept_what_is_unchecked():
    assert torch.ones(1).npu().data_ptr()


async def coroutine():
    pass


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda: programs.missing_wait(fixed=False), {}, "fix: put `side.wait_stream"),
        (lambda: programs.missing_wait(fixed=True), {"expect": "race"}, "expected a finding"),
        (lambda: programs.missing_wait(fixed=False), {"expect": "use-after-free"}, "expected a finding"),
        (lambda: None, {}, "never put work"),
        (lambda: None, {"expect": "rase"}, "use one of"),
        (lambda: None, {"schedules": 3}, "takes only"),
        (coroutine, {}, "plain `def`"),
    ],
)
def test_why_a_marked_test_fails(request, body, options, message):
    item = pytest.Function.from_parent(request.node.parent, name="test_inner", callobj=body)
    item.add_marker(pytest.mark.check_torch(**options))
    with pytest.raises(pytest.fail.Exception, match=message):
        item.runtest()
