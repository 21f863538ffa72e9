"""`@pytest.mark.explore` and `@pytest.mark.check_torch`.

Every pytest run loads this, so the library itself is imported only on use.
"""

from __future__ import annotations

import functools
import inspect
import os
import pickle
import shlex
import sys
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

import asyncgert as ag

if TYPE_CHECKING:
    from asyncgert.explorer.harness import Scenario
    from asyncgert.pytest_fixtures import FreshFixtures

_DEVICE_FINDINGS = "race", "use-after-free", "deadlock", "collective-mismatch", "illegal-capture"
# For each mark: the options that it takes, and the kinds of finding that it may `expect`.
_MARKS = {
    "explore": (
        ("schedules", "seed", "strategy", "timeouts", "profile", "max_steps", "expect"),
        (*_DEVICE_FINDINGS, "lost-signal", "exception"),
    ),
    "check_torch": (
        (
            "profile",
            "devices",
            "ranks",
            "timeout",
            "queries",
            "shapes_only",
            "ignore",
            "expect",
            "allow_unchecked",
        ),
        _DEVICE_FINDINGS,
    ),
}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("asyncgert")
    group.addoption(
        "--check-torch",
        action="store_true",
        help="run every test's PyTorch stream code on the CPU, and fail those with a finding",
    )
    group.addoption("--check-torch-devices", type=int, metavar="N", help="how many GPUs those tests see")
    group.addoption(
        "--asyncgert-replay",
        metavar="SCHEDULE",
        help="run tests marked `explore` under this one schedule, and save the trace of one that fails",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest may ask for CUDA, so the check begins before any is loaded."""
    _check_suite(early_config, early_config.known_args_namespace)


def _check_suite(config: pytest.Config, options: Any) -> None:
    devices = options.check_torch_devices
    if not (options.check_torch or devices is not None) or config.pluginmanager.has_plugin("check_torch"):
        return
    from asyncgert.frontends.torch.versions import require_torch

    try:
        require_torch("--check-torch")
        from asyncgert.frontends.torch.options import checked_options
        from asyncgert.frontends.torch.suite import SuiteCheck
        from asyncgert.pytest_suite import SuitePlugin

        check = SuiteCheck(checked_options(devices=1 if devices is None else devices, folder=config.rootpath))
        check.begin()
    except ag.Error as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(check.end)
    config.pluginmanager.register(SuitePlugin(check), "check_torch")


def pytest_configure(config: pytest.Config) -> None:
    _check_suite(config, config.option)  # if this plugin was itself loaded by a conftest
    config.addinivalue_line(
        "markers",
        "explore(schedules=200, seed=0, strategy='pct', timeouts=False, profile='ascend', max_steps=200_000, "
        "expect=None): run the test under many schedules, each with new fixtures, and fail on a finding",
    )
    config.addinivalue_line(
        "markers",
        "check_torch(profile='cuda', devices=1, ranks=None, timeout=None, queries='clock', "
        "shapes_only=False, ignore=(), expect=None, allow_unchecked=False): "
        "run the test's PyTorch stream code on the CPU, and fail on a finding",
    )


class _DeviceToCome:
    """The fixture's value. Nobody gets it, as `FreshFixtures` passes each schedule's device instead."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`ag_device` is new for each schedule, so use `.{name}` in the test, not a fixture"
        )

    def __repr__(self) -> str:
        return "<a new device for each schedule>"


@pytest.fixture
def ag_device(request: pytest.FixtureRequest) -> object:
    """The checked device of the present schedule, in a test marked `explore`."""
    if request.node.get_closest_marker("explore") is None:
        _fail(
            "`ag_device` needs `@pytest.mark.explore` on the test; or make an `ag.Device(check=True)` in it"
        )
    return _DeviceToCome()


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> object:
    """Put off a fixture of an explored test, since each schedule makes its own."""
    if request.scope != "function" or not _is_explored(request.node):
        return None
    from asyncgert.pytest_fixtures import defer

    return None if _replays_a_released_string(request.config) else defer(fixturedef, request)


def _is_explored(item: pytest.Item) -> bool:
    is_called_by_us = isinstance(item, pytest.Function) and not _is_unittests(item)
    return is_called_by_us and bool(item.get_closest_marker("explore"))


def _is_unittests(item: pytest.Item) -> bool:
    unittest = sys.modules.get("unittest")
    return unittest is not None and isinstance(getattr(item, "instance", None), unittest.TestCase)


def _replays_a_released_string(config: pytest.Config) -> bool:
    """A string without `v` was found with no fixture made inside the schedule."""
    from asyncgert.explorer.schedule import Schedule

    try:
        text = config.getoption("asyncgert_replay")
        return text is not None and not Schedule.parse(text).is_virtual
    except ag.ScheduleError:  # the test will report it
        return False


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: object) -> None:
    """Make a marked test look like a plain function, or pytest-asyncio would run it on its own loop."""
    if inspect.iscoroutinefunction(obj) and collector.istestfunction(obj, name):
        marks = [*getattr(obj, "pytestmark", ()), *collector.iter_markers()]
        if any(mark.name in _MARKS for mark in marks):
            setattr(collector.obj, name, _disguised(obj))


def _disguised(test: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(test)
    def plain(*args: Any, **kwargs: Any) -> Any:
        return test(*args, **kwargs)

    return plain


def pytest_itemcollected(item: pytest.Item) -> None:
    """The disguise would make pytest-asyncio warn that a test with its mark is not async."""
    if _is_explored(item):
        item.add_marker(
            pytest.mark.filterwarnings("ignore:The test .* is marked with '@pytest.mark.asyncio'")
        )


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if pyfuncitem.get_closest_marker("check_torch"):
        _check_torch(pyfuncitem)
    elif pyfuncitem.get_closest_marker("explore"):
        _explore(pyfuncitem)
    else:
        return None  # pytest calls the test
    return True


def pytest_runtest_call(item: pytest.Item) -> None:
    """unittest calls its tests itself, so they never get to `pytest_pyfunc_call`."""
    if _is_unittests(item):
        for name in filter(item.get_closest_marker, _MARKS):
            message = f"`@pytest.mark.{name}` does nothing in a `TestCase`; call `ag.{name}` in the test"
            item.warn(pytest.PytestWarning(message))


def _read_marks(item: pytest.Function, name: str) -> tuple[dict[str, Any], str | None]:
    """The options, and the finding to expect. A test's own mark overrides its class's and its module's."""
    allowed, kinds = _MARKS[name]
    marks = list(item.iter_markers(name))
    options = {option: value for mark in reversed(marks) for option, value in mark.kwargs.items()}
    if any(mark.args for mark in marks) or options.keys() - allowed:
        _fail(f"`@pytest.mark.{name}` takes only these, by name: {', '.join(allowed)}")
    expect = options.pop("expect", None)
    if expect is not None and expect not in kinds:
        _fail(f"there is no finding {expect!r} to expect; use one of {', '.join(kinds)}")
    return options, expect


def _require_finding(report: ag.Report, kind: str) -> None:
    if all(finding.kind != kind for finding in report.findings):
        _fail(f"expected a finding of kind {kind!r}, but got:\n\n{report}")


def _fixtures(item: pytest.Function) -> dict[str, object]:
    return {name: item.funcargs[name] for name in item._fixtureinfo.argnames}


def _check_torch(item: pytest.Function) -> None:
    options, expect = _read_marks(item, "check_torch")
    if item.get_closest_marker("explore"):
        _fail("a test cannot be marked both `check_torch` and `explore`; one check judges every timing")
    if inspect.iscoroutinefunction(inspect.unwrap(item.obj)):
        _fail("`@pytest.mark.check_torch` needs a plain `def`; call `asyncio.run` inside the test")
    allows_unchecked = options.pop("allow_unchecked", False)
    if options.get("ranks") is None:
        report = ag.check_torch(functools.partial(item.obj, **_fixtures(item)), **options)
    else:
        report = _check_on_ranks(item, options)
    if expect is not None:
        _require_finding(report, expect)
    elif report.findings:
        _fail(str(report))
    elif report.unchecked and not allows_unchecked:
        _fail(f"{report}\n\nTo accept what was not checked, pass `allow_unchecked=True` to the marker.")


class _RanksVerdict(Exception):
    """Carries a skip, an xfail or a fail out of a rank, since pytest's own exceptions do not pickle."""


def _check_on_ranks(item: pytest.Function, options: dict[str, Any]) -> ag.Report:
    for name, value in (fixtures := _fixtures(item)).items():
        try:
            pickle.dumps(value)
        except Exception as error:
            _fail(f"the fixture `{name}` must pickle to reach the ranks ({error}); make it inside the test")
    try:
        return ag.check_torch(functools.partial(_call_on_rank, item.obj, fixtures), **options)
    except _RanksVerdict as verdict:
        name, reason = verdict.args
        notes = verdict.__notes__ if name == "fail" else []
        raise getattr(pytest, name).Exception("\n".join([reason, *notes]), pytrace=False) from None


def _call_on_rank(test: Any, fixtures: dict[str, object]) -> object:
    try:
        return test(**fixtures)
    except (pytest.skip.Exception, pytest.fail.Exception) as verdict:
        name = next(
            name for name in ("skip", "xfail", "fail") if type(verdict) is getattr(pytest, name).Exception
        )
        raise _RanksVerdict(name, verdict.msg or "") from verdict


def _explore(item: pytest.Function) -> None:
    from asyncgert.pytest_fixtures import FreshFixtures

    with closing(FreshFixtures(item)) as fixtures:
        _explore_with(item, fixtures)


def _explore_with(item: pytest.Function, fixtures: FreshFixtures) -> None:
    from asyncgert.explorer.campaign import MAX_STEPS
    from asyncgert.explorer.harness import Harness
    from asyncgert.explorer.postmortem import traceback_at

    options, expect = _read_marks(item, "explore")
    if item.config.getoption("trace", False):  # it would drop the coroutine, and the test would pass
        _fail("--trace cannot step into a test marked `explore`; use --pdb, or put a `breakpoint()` in it")

    verdicts: list[BaseException] = []
    scenario = _scenario(item, fixtures, verdicts)
    options = {"schedules": 200, "profile": "ascend", "max_steps": MAX_STEPS, **options}
    report = _run(scenario, options, item.config.getoption("asyncgert_replay"))
    if verdicts:
        raise verdicts[0]
    for what in report.unchecked:
        item.warn(pytest.PytestWarning(f"not checked: {what}, `ag_device`"))
    if expect is not None:
        _require_finding(report, expect)
    elif report.findings:
        failure = pytest.fail.Exception(f"{report}\n\n{_next_steps(item, report)}", pytrace=False)
        if item.config.getoption("usepdb", False):
            finding = next((each for each in report.findings if each.kind == "exception"), report.findings[0])
            harness = Harness(scenario, options["profile"], options["max_steps"])
            failure.__traceback__ = traceback_at(harness, finding)
        raise failure


def _next_steps(item: pytest.Function, report: ag.Report) -> str:
    if report.trace is not None:
        folder = item._request.getfixturevalue("tmp_path_factory").mktemp("asyncgert")
        for name in "trace.html", "trace.json":
            report.trace.save(folder / name)
        return f"The trace is {folder / 'trace.html'}, with trace.json beside it for Perfetto."
    test = shlex.quote(f"{os.path.relpath(item.path)}::{item.nodeid.partition('::')[2]}")
    schedules = dict.fromkeys(finding.schedule for finding in report.findings)
    commands = "".join(f"\n  pytest {test} --asyncgert-replay={schedule}" for schedule in schedules)
    return f"A replay saves the trace, and with --pdb it stops at the finding. Replay with:{commands}"


def _scenario(item: pytest.Function, fixtures: FreshFixtures, verdicts: list[BaseException]) -> Scenario:
    """The test as a scenario. A skip or an xfail is no finding, so it goes into `verdicts`."""
    arguments, test = _fixtures(item), item.obj
    # pytest-asyncio has wrapped the test if our mark came after collection, as from `pytest.param` or a hook.
    if getattr(test, "__globals__", {}).get("__package__") == "pytest_asyncio":
        test = test.__wrapped__

    async def scenario(device: ag.Device) -> None:
        try:
            async with fixtures.made(device):
                result = test(**{name: fixtures.value_of(name, value) for name, value in arguments.items()})
                if inspect.isawaitable(result):
                    await result
        except (pytest.skip.Exception, pytest.xfail.Exception) as verdict:
            verdicts.append(verdict)

    scenario.__qualname__ = item.name
    return scenario


def _run(scenario: Scenario, options: dict[str, Any], schedule: str | None) -> ag.Report:
    try:
        if schedule is None:
            return ag.explore(scenario, **options)
        return ag.replay(scenario, schedule, options["profile"], max_steps=options["max_steps"])
    except ag.Error as error:
        message = "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())])
        if isinstance(error, ag.ScheduleError):
            message += "\nTo explore it again, run the test without --asyncgert-replay."
        raise pytest.fail.Exception(message, pytrace=False) from None


def _fail(message: str) -> NoReturn:
    pytest.fail(message, pytrace=False)
