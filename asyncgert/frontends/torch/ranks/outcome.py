"""One verdict from those of all the ranks."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from asyncgert.errors import DeadlockError, DeviceError, UnsupportedError
from asyncgert.frontends.torch.ranks.job import Job
from asyncgert.frontends.torch.ranks.judge import Judge
from asyncgert.frontends.torch.ranks.messages import Failure
from asyncgert.frontends.torch.ranks.rank import Rank
from asyncgert.ordering.findings import Finding, Report
from asyncgert.trace import Trace
from asyncgert.trace.ranks import RankRecords, merge_ranks

ENDED_BY_FINDING = "the rest of the program, which a finding ended"


@dataclass
class Outcome:
    report: Report
    error: BaseException | None = None  # that ended the program, unless that is a finding
    has_launched: bool = False


def is_finding(error: BaseException | None) -> bool:
    """Whether it is the error that goes with a finding, or was raised while one such was being handled."""
    while isinstance(error, Exception | SystemExit):
        if isinstance(error, DeviceError | DeadlockError) and error.finding is not None:
            return True
        error = error.__cause__ or error.__context__
    return False


def add_ranks(outcome: Outcome, job: Job) -> None:
    """Add to the outcome of the job's own process what its ranks have shown. They must all be gone."""
    report, ranks = outcome.report, sorted(job.ranks, key=lambda rank: rank.number)
    reports = {rank: rank.ended.report if rank.ended else Report(rank.findings) for rank in ranks}
    report.findings += _merged((rank, each.findings) for rank, each in reports.items())
    report.warnings += _merged((rank, each.warnings) for rank, each in reports.items())
    report.coverage += [replace(each, rank=rank.number) for rank in ranks for each in reports[rank].coverage]
    unchecked = [*report.unchecked]
    for rank in ranks:
        unchecked += rank.stopped.unchecked if rank.stopped and not rank.ended else reports[rank].unchecked
        outcome.has_launched |= (said := rank.ended or rank.stopped) is None or said.has_launched

    failures = _failures(ranks)
    error = _error(job, outcome.error, failures)
    report.findings += [finding for judge in job.judges.values() for finding in judge.findings]
    _merge_traces(report.trace, job)
    is_ended_by_finding = any(is_finding(judge.verdict) for judge in job.judges.values())
    is_ended_by_finding |= is_finding(error) or any(rank.ended and rank.ended.is_finding for rank in ranks)
    if is_ended_by_finding and not (job.error or isinstance(error, KeyboardInterrupt | UnsupportedError)):
        error = None
        unchecked.append(ENDED_BY_FINDING)
    elif (error is not None or not all(map(_has_finished, ranks))) and (not failures or job.has_timed_out):
        unchecked.append("the rest of the program, which did not reach its end")
    if failures:
        first = f"rank {failures[0][0].number} {failures[0][1].cause}"
        unchecked.append(f"the rest of the program, as {first}")
        if error is not None and not job.size:  # the program may have heard of another first
            error.add_note(f"First, {first}")
    if error is not None and (
        places := [_where(rank) for rank in ranks if rank.stopped and (job.size or rank.stopped.where)]
    ):
        error.add_note("\n".join(["The ranks were stopped here:", *places]))
    report.unchecked, outcome.error = list(dict.fromkeys(unchecked)), error


def _has_finished(rank: Rank) -> bool:
    """A Pool's worker never ends, but is idle when it is stopped."""
    if rank.ended is not None:
        return not rank.ended.is_cut_short
    return rank.stopped is not None and rank.stopped.where is None


def _failures(ranks: list[Rank]) -> list[tuple[Rank, Failure]]:
    """The cause first. A rank that loses its connection may well say so before its peer has said why."""
    left = sorted((rank for rank in ranks if rank.left_at), key=lambda rank: rank.left_at or 0)
    failures = [(rank, rank.failure) for rank in left if rank.failure]
    if causes := [each for each in failures if not each[1].is_echo]:
        return causes
    early = [rank for rank in left if rank.ended and not rank.failure]
    if failures and early:
        if any(rank.ended and rank.ended.is_cut_short for rank in early):  # by a finding, or by Ctrl-C
            return []
        rank, echo = failures[0]
        return [(early[0], Failure(f"exited while rank {rank.number} still needed it", echo.traceback))]
    return failures


def _merge_traces(trace: Trace, job: Job) -> None:
    """The ranks of one process group go together. So do those that joined none, if their numbers differ."""
    together: defaultdict[tuple[Judge | None, int], dict[int, RankRecords]] = defaultdict(dict)
    for rank in job.ranks:
        if (said := rank.ended or rank.stopped) and said.trace.records:
            judge = rank.judge if rank.judge and len(rank.judge.hosts) > 1 else None
            turn = next(turn for turn in count() if rank.number not in together[judge, turn])
            together[judge, turn][rank.number] = said.trace
    for (judge, _), records in together.items():
        findings = [(str(finding), judge.marks(finding)) for finding in judge.findings] if judge else []
        merge_ranks(trace, records, findings, judge.hung() if judge else None)


def _merged(findings: Iterable[tuple[Rank, list[Finding]]]) -> list[Finding]:
    """Equal findings are listed once, in the words of the lowest rank."""
    merged: dict[object, Finding] = {}
    for rank, own in findings:
        for finding in own:
            first = merged.setdefault(finding.key, finding)
            merged[finding.key] = replace(first, ranks=tuple(sorted({*first.ranks, rank.number})))
    return list(merged.values())


def _error(job: Job, own: BaseException | None, failures: list[tuple[Rank, Failure]]) -> BaseException | None:
    """What cut the job short. `own` is the error of its own process, which a rank's may have caused."""
    if job.error or (isinstance(own, KeyboardInterrupt) and not job.has_timed_out):
        return job.error or own
    for judge in job.judges.values():
        if isinstance(judge.verdict, UnsupportedError):
            return judge.verdict
        if judge.verdict is None and (stalled := judge.stalled()):
            return stalled
    if job.has_timed_out:
        return TimeoutError("The ranks had not ended by the timeout.")
    errors = [_raised(rank, failure) for rank, failure in failures]
    if refusal := next((error for error in errors if isinstance(error, UnsupportedError)), None):
        return refusal
    if job.size:
        return errors[0] if errors else own
    return own  # the program has started them, and has the say on what their failures mean


def _raised(rank: Rank, failure: Failure) -> BaseException:
    """The rank's own exception, if that can leave its process."""
    text = f"Rank {rank.number} {failure.cause}"
    with suppress(Exception):
        if failure.error is not None and isinstance(error := pickle.loads(failure.error), Exception):
            error.add_note(f"It was raised on rank {rank.number}:\n{failure.traceback}")
            return error
    return RuntimeError(f"{text}\n{failure.traceback}".rstrip())


def _where(rank: Rank) -> str:
    assert rank.stopped is not None
    return f"  rank {rank.number} {rank.stopped.where or 'was not in the program itself'}"
