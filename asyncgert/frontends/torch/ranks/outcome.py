"""One verdict from those of all the ranks."""

from __future__ import annotations

import pickle
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from asyncgert.errors import DeadlockError, DeviceError, UnsupportedError
from asyncgert.frontends.torch.ranks.job import Job, Rank
from asyncgert.frontends.torch.ranks.judge import Judge
from asyncgert.frontends.torch.ranks.messages import Failure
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
    outcome.has_launched |= any(not rank.ended or rank.ended.has_launched for rank in ranks)

    error = _error(job, outcome.error)
    report.findings += [finding for judge in job.judges.values() for finding in judge.findings]
    _merge_traces(report.trace, job)
    is_ended_by_finding = any(is_finding(judge.verdict) for judge in job.judges.values())
    is_ended_by_finding |= is_finding(error) or any(rank.ended and rank.ended.is_finding for rank in ranks)
    if is_ended_by_finding and not isinstance(error, KeyboardInterrupt | UnsupportedError):
        error = None
        unchecked.append(ENDED_BY_FINDING)
    elif job.failures and not job.has_timed_out:
        rank, failure = job.failures[0]
        unchecked.append(f"the rest of the program, as rank {rank.number} {failure.cause}")
    elif error is not None or not all(rank.ended for rank in ranks):
        unchecked.append("the rest of the program, which did not reach its end")
    if error is not None and (stopped := [rank for rank in ranks if not rank.ended and rank.stopped]):
        error.add_note("\n".join(["The ranks were stopped here:", *map(_where, stopped)]))
    report.unchecked, outcome.error = list(dict.fromkeys(unchecked)), error


def _merge_traces(trace: Trace, job: Job) -> None:
    """The ranks of one process group go together. So do those that joined none, if their numbers differ."""
    together: defaultdict[tuple[Judge | None, int], dict[int, RankRecords]] = defaultdict(dict)
    for rank in job.ranks:
        if rank.ended is not None and rank.ended.trace.records:
            judge = rank.judge if rank.judge and len(rank.judge.hosts) > 1 else None
            turn = next(turn for turn in count() if rank.number not in together[judge, turn])
            together[judge, turn][rank.number] = rank.ended.trace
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


def _error(job: Job, own: BaseException | None) -> BaseException | None:
    """What cut the job short. `own` is the error of its own process, which a rank's may have caused."""
    if job.interrupt or isinstance(own, KeyboardInterrupt):
        return job.interrupt or own
    for judge in job.judges.values():
        if isinstance(judge.verdict, UnsupportedError):
            return judge.verdict
        if judge.verdict is None and (stalled := judge.stalled()):
            return stalled
    if job.has_timed_out:
        return TimeoutError("The ranks had not ended by the timeout.")
    errors = [_raised(rank, failure) for rank, failure in job.failures]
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
    return f"  rank {rank.number} {rank.stopped.where}"
