"""`pytest --check-torch`: every test of a suite is checked, and so are its collection and its fixtures.

What a phase of a test finds makes that phase fail. The rest of its verdict travels on pytest's report, which
is also how it gets from an xdist worker to the summary. Verdicts that have no such report, those of the
session's end and of a collection that passed, go with the worker's last message.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from asyncgert.frontends.torch.suite import SuiteCheck, is_refusal
from asyncgert.ordering.findings import Report
from asyncgert.text import counted, printable

_MOST_LISTED = 20
_VERDICT = pytest.StashKey[Report]()
_SENT = "check_torch"  # the key in an xdist worker's output
Wrapper = Generator[None, Any, Any]


class SuitePlugin:
    def __init__(self, check: SuiteCheck) -> None:
        self._check = check
        self._unchecked: dict[str, dict[str, None]] = {}  # each entry's tests
        self._ignored = 0
        self._streams: Counter[int] = Counter()  # how many tests used none, one, and more
        self._collected: dict[str, dict[str, Any]] = {}  # by node, as every xdist worker collects them all
        self._late_findings: list[str] = []  # from after the last test

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Wrapper:
        collected = yield
        verdict = self._check.verdict(is_last=True)
        if verdict.findings and not collected.failed:
            collected.outcome, collected.longrepr = "failed", _findings(verdict)
        collected.check_torch = _plain(verdict)
        return collected

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Wrapper:
        return (yield from self._judged(item, is_last=False))

    pytest_runtest_call = pytest_runtest_setup

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Wrapper:
        return (yield from self._judged(item, is_last=True))

    def _judged(self, item: pytest.Item, is_last: bool) -> Wrapper:
        try:
            return (yield)
        finally:
            item.stash[_VERDICT] = self._check.verdict(is_last)

    @pytest.hookimpl(wrapper=True, trylast=True)  # innermost, so that `xfail` sees a finding as a failure
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper:
        report, verdict = (yield), item.stash.get(_VERDICT, None)
        if is_refusal(error := call.excinfo and call.excinfo.value):
            call.excinfo, report.outcome = None, "skipped"
            report.longrepr = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}"
        if verdict is None:  # a subtest, whose findings are those of its test
            return report
        del item.stash[_VERDICT]
        if verdict.findings and report.failed:
            if hasattr(report.longrepr, "addsection"):  # which `--show-capture` does not hide
                report.longrepr.addsection("check_torch", _findings(verdict))
            else:
                report.sections.append(("check_torch", _findings(verdict)))
        elif verdict.findings:
            try:
                pytest.fail(_findings(verdict), pytrace=False)
            except pytest.fail.Exception:
                call.excinfo = pytest.ExceptionInfo.from_current()
            report.outcome, report.longrepr = "failed", _findings(verdict)
        report.check_torch = _plain(verdict)
        return report

    def pytest_runtest_logreport(self, report: Any) -> None:
        if (verdict := getattr(report, "check_torch", None)) is None:
            return
        self._count(report.nodeid, verdict)
        if report.when == "call":
            self._streams[min(verdict["streams"], 2)] += 1

    def pytest_collectreport(self, report: Any) -> None:
        if (verdict := getattr(report, "check_torch", None)) is not None:
            self._collected[report.nodeid] = verdict

    @pytest.hookimpl(wrapper=True, trylast=True)  # innermost, so that it is done before the summary
    def pytest_sessionfinish(self, session: pytest.Session) -> Wrapper:
        result = yield
        verdict = self._check.verdict(is_last=True, ends_session=True)
        last = _plain(verdict) | {"findings": _findings(verdict)}
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            output[_SENT] = self._collected, last
            return result
        self._count_last(last)
        for node, collected in self._collected.items():
            self._count(node, collected)
        if self._late_findings and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if sent := getattr(node, "workeroutput", {}).pop(_SENT, None):
            self._collected |= sent[0]
            self._count_last(sent[1])

    def _count(self, node: str, verdict: dict[str, Any]) -> None:
        for entry in verdict["unchecked"]:
            self._unchecked.setdefault(entry, {})[node] = None
        self._ignored += verdict["ignored"]

    def _count_last(self, verdict: dict[str, Any]) -> None:
        self._count("", verdict)
        if verdict["findings"] and verdict["findings"] not in self._late_findings:
            self._late_findings.append(verdict["findings"])

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        write, streams = terminalreporter.write_line, self._streams
        terminalreporter.write_sep("=", "check_torch")
        for findings in self._late_findings:
            write(f"FAILED at the end of the session, in a hook or in a process that lived on:\n{findings}\n")
        write(
            f"{counted(streams[2], 'test')} used several streams, {streams[1]:,} only one, "
            f"and {streams[0]:,} none in this check"
        )
        if self._ignored:
            write(f"{counted(self._ignored, 'finding')} ignored")
        entries = sorted(self._unchecked.items(), key=lambda entry: -len(entry[1]))
        shown = entries if terminalreporter.verbosity > 0 else entries[:_MOST_LISTED]
        for entry, (first, *others) in shown:
            where = f"{first or 'the session'} and {counted(len(others), 'other')}" if others else first
            write(printable(f"not checked: {entry}, in {where or 'the session'}"))
        if len(shown) < len(entries):
            write(f"not checked: {len(entries) - len(shown):,} more; -v lists them")


def _findings(verdict: Report) -> str:
    return "\n\n".join(map(str, verdict.findings))


def _plain(verdict: Report) -> dict[str, Any]:
    streams = max(Counter(each.rank for each in verdict.coverage).values(), default=0)
    return {"unchecked": verdict.unchecked, "ignored": len(verdict.ignored), "streams": streams}
