"""One check around a whole test suite, with a verdict for each test."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from asyncgert.frontends.torch.options import Options
from asyncgert.frontends.torch.ranks.outcome import Outcome, add_ranks
from asyncgert.frontends.torch.running import Check
from asyncgert.ordering.findings import Report
from asyncgert.trace import Trace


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
        assert self._check.job is not None
        self._check.job.end(wait=False)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """For a test that runs a check of its own."""
        SuiteCheck.current = None
        self._check.put_torch_back()
        try:
            yield
        finally:
            self.begin()

    def verdict(self, is_last: bool) -> Report:
        """On all that has happened since the one before. After a test's last, its work is waited for."""
        check = self._check
        outcome = Outcome(check.take_report(synchronize=is_last))
        if (job := check.take_finished_job()) is not None:
            outcome.report.trace = Trace(1)
            add_ranks(outcome, job)
        self._options.set_ignored_aside(outcome.report)
        return outcome.report
