"""One check around a whole test suite, with a verdict for each test."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from asyncgert.errors import UnsupportedError
from asyncgert.frontends.torch import check_torch
from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.ranks.outcome import Outcome, add_ranks
from asyncgert.frontends.torch.running import Check
from asyncgert.ordering.findings import Finding, Report
from asyncgert.trace import Trace

_OURS = os.path.dirname(__file__) + os.sep
_PRINTING = os.path.join("_pytest", "_io", "")


class SuiteCheck:
    current: SuiteCheck | None = None

    def __init__(self, options: Options) -> None:
        self._options = options
        self._check = Check(options, Trace(1))  # nobody reads its trace

    def begin(self) -> None:
        self._check.begin()
        SuiteCheck.current = self

    def end(self) -> None:
        SuiteCheck.current = None
        self._check.put_torch_back()
        self._check.take_jobs(begin_anew=True, stop=True)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a test that runs a check of its own."""
        SuiteCheck.current = None
        try:
            with self._check.paused():
                yield
        finally:
            SuiteCheck.current = self

    def verdict(self, is_last: bool, ends_session: bool = False) -> Report:
        """On all that has happened since the one before. After a test's last, its work is waited for."""
        check = self._check
        outcome = Outcome(check.take_report(synchronize=is_last))
        for job in check.take_jobs(begin_anew=is_last, stop=ends_session):
            outcome.report.trace, outcome.error = Trace(1), None
            add_ranks(outcome, job)
        if is_last:
            check.simulation.naming.begin_test()
        report = outcome.report
        report.findings = [finding for finding in report.findings if not _is_from_printing(finding)]
        self._options.set_ignored_aside(report)
        return report


def is_refusal(error: BaseException | None) -> bool:
    """Whether the suite's check could not go on. A test's own check, or its own model, may raise the same."""
    if not isinstance(error, UnsupportedError):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    return check_torch.__code__ not in codes and any(code.co_filename.startswith(_OURS) for code in codes)


def _is_from_printing(finding: Finding) -> bool:
    """To explain a failure pytest prints the test's tensors, whatever their streams."""
    return any(_PRINTING in file for file, _ in finding.sites)
