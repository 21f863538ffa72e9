"""`@pytest.mark.check_torch`."""

from __future__ import annotations

import inspect

import pytest

from asyncgert.frontends.torch import check_torch

_OPTIONS = ("profile", "expect", "allow_unchecked")
_KINDS = ("race", "use-after-free")


def run_marked(item: pytest.Function) -> str | None:
    """Run the test in a check, and return why it fails, if it does. Its own exceptions pass through."""
    marks = list(item.iter_markers("check_torch"))
    options = {name: value for mark in reversed(marks) for name, value in mark.kwargs.items()}
    if any(mark.args for mark in marks) or options.keys() - _OPTIONS:
        return f"`@pytest.mark.check_torch` takes only these, by name: {', '.join(_OPTIONS)}"
    expect = options.get("expect")
    if expect is not None and expect not in _KINDS:
        return f"there is no finding {expect!r} to expect; use one of {', '.join(_KINDS)}"
    if item.get_closest_marker("explore"):
        return "a test cannot be marked both `check_torch` and `explore`; one check judges every timing"
    if inspect.iscoroutinefunction(inspect.unwrap(item.obj)):
        return "`@pytest.mark.check_torch` needs a plain `def`; call `asyncio.run` inside the test"

    fixtures = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    report = check_torch(lambda: item.obj(**fixtures), options.get("profile", "cuda"))
    if expect is not None:
        if all(finding.kind != expect for finding in report.findings):
            return f"expected a finding of kind {expect!r}, but got:\n\n{report}"
    elif report.findings:
        return str(report)
    elif report.unchecked and not options.get("allow_unchecked"):
        return f"{report}\n\nTo accept what was not checked, pass `allow_unchecked=True` to the marker."
    return None
