"""Finds the hangs and mismatches among ranks, and carries their values.

A rank tells only of its collectives, and of which earlier ones each is ordered after. The judge has a device
for each rank, and enqueues just those: one stream for each communicator, with waits between the streams.

    a rank:      a: all_reduce on A, mul, record e        b: wait e, send on B        b.synchronize()
    its device:  A: all_reduce                            B: wait for that, send      the host waits for B

So the device's own rules pair the calls, find the mismatches, and check the order of the calls. Each rank's
host joins the wait-for graph: a collective that lacks a call waits for that rank's host, and a host that
synchronises waits for its streams. A cycle in that graph is a hang, and no timeout is needed to tell.

Values go apart from all that, in the order of the calls, since a rank computes each operator at once. So a
rank may need a value where the real one would only enqueue more work. If that closes a cycle, it goes on
without the value. Either it then hangs as the real one would, or the value comes after all, and the program
cannot be checked.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextvars import Context
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from asyncgert.device import Communicator, Device, DeviceProfile, Stream
from asyncgert.device.lowlevel import DeviceControls, Operation
from asyncgert.errors import DeadlockError, DeviceError, UnsupportedError
from asyncgert.frontends.torch.ranks.messages import (
    Called,
    CommunicatorId,
    MeetingId,
    OtherRankFailed,
    PartId,
    Posted,
    Reply,
    Waiting,
)
from asyncgert.frontends.torch.ranks.steps import Steps
from asyncgert.ordering.findings import Finding, quote
from asyncgert.source import Location
from asyncgert.waiting.waitfor import Party, find_stuck

_NO_LIMITS = DeviceProfile(max_streams=None, max_events=None)
_MOST_VAIN_QUERIES = 1000  # in a row, after which a rank counts as polling for ever


class _Queued(NamedTuple):
    op: Operation
    called: Called


@dataclass(eq=False)
class Host(Party):
    """A rank's own thread."""

    rank: int
    device: Device
    reply: Callable[[Reply], object]
    waiting: Waiting | None = None
    ending: str | None = None  # how it has ended, as in "has exited"
    has_failed: bool = False
    latest: Called | None = None
    vain_queries: int = 0
    awaited: list[Party] = field(default_factory=list)  # the hosts whose values it needs
    streams: dict[CommunicatorId, Stream] = field(default_factory=dict)
    queued: dict[PartId, _Queued] = field(default_factory=dict)
    inbox: dict[MeetingId, dict[int, Any]] = field(default_factory=dict)

    def unfinished(self) -> list[Operation]:
        parts = self.waiting.parts if self.waiting else ()
        return [self.queued[part].op for part in parts if part in self.queued]

    def blockers(self) -> Sequence[Collection[Party]]:
        if self.ending is not None:
            return [(self,)]  # so whoever waits for it is stuck
        return [(party,) for party in (*self.awaited, *(op.stream for op in self.unfinished()))]

    def __str__(self) -> str:
        if self.waiting is not None:
            return f"rank {self.rank} waits for {self.waiting.what} at {quote(self.waiting.site)}"
        state = f"rank {self.rank} {self.ending or 'is still running'}"
        if self.latest is None:
            return f"{state}, and has called no collective"
        return f"{state}; its last call was {self.latest.calls[0].kind} at {quote(self.latest.site)}"


class Judge:
    """For the ranks of one default process group. Tell it what they say, and then call `answer`."""

    def __init__(self, size: int) -> None:
        first = Device(_NO_LIMITS, check=True)
        devices = first, *(first.add_peer() for _ in range(1, size))
        self.hosts = [Host(rank, device, lambda reply: None) for rank, device in enumerate(devices)]
        self.verdict: BaseException | None = None  # which every further synchronise raises
        self._controls = DeviceControls(first)
        self._communicators: dict[CommunicatorId, Communicator] = {}
        self._posted: dict[MeetingId, dict[int, dict[int, Any]]] = {}  # by sender, then by receiver
        self._gone_without: dict[MeetingId, Host] = {}  # each with a copy of the rank as it stood then
        # By the id of each operation here: its rank, and its id on the rank's own device.
        self._callers, self._own_ids = array("H", [0]), array("Q", [0])
        self._steps = Steps()
        self._hang: Finding | None = None
        for host in self.hosts:
            self._controls.set_caller(host.device, host)

    @property
    def findings(self) -> list[Finding]:
        listed = self.hosts[0].device.findings
        return [self._explained(finding) for finding in listed]

    @property
    def is_at_rest(self) -> bool:
        return all(host.waiting or host.ending for host in self.hosts)

    @property
    def has_failed(self) -> bool:
        return self.verdict is not None or any(host.has_failed for host in self.hosts)

    def hear(self, rank: int, message: Called | Posted | Waiting) -> None:
        self._controls.move_to_this_thread()
        host = self.hosts[rank]
        if isinstance(message, Called):
            if self.verdict is None:  # later findings would follow from it, and depend on timing
                self._enqueue(host, message)
        elif isinstance(message, Posted):
            self._carry(rank, message)
        else:
            host.waiting = message

    def answer(self) -> None:
        """Let each rank go on whose wait is over."""
        self._controls.end_all()
        for host in self.hosts:
            if (waiting := host.waiting) is None:
                continue
            if self.verdict is not None:
                self._release(host, False, self.verdict if waiting.need != "values" else None)
            elif waiting.meeting is not None and waiting.meeting not in host.inbox:
                posted = self._posted[waiting.meeting]
                host.awaited = [self.hosts[rank] for rank in waiting.meeting.ranks if rank not in posted]
            elif not host.unfinished():
                self._release(host, True)

    def search(self) -> None:
        """End the waits that cannot end by themselves. Its words are fullest when it is `is_at_rest`."""
        self._controls.move_to_this_thread()
        for host in self.hosts:
            if host.waiting is None or not (waits_for := find_stuck(host)):
                continue
            chain: list[Party] = [host]
            while waits_for[chain[-1]] not in chain:
                chain.append(waits_for[chain[-1]])
            hosts = [party for party in chain if isinstance(party, Host)]
            if any(each.has_failed for each in hosts):
                self._release(host, False, OtherRankFailed())
            elif free := next((each for each in hosts if each.waiting and _may_go_on(each)), None):
                self._go_on_without(free)
            else:
                self._hangs(chain, hosts)
                self.answer()

    def _enqueue(self, host: Host, called: Called) -> None:
        id, controls = called.part.communicator, self._controls
        if id not in self._communicators:
            self._communicators[id] = controls.numbered_by_device(
                Communicator([self.hosts[rank].device for rank in id.members], id.name)
            )
        if id not in host.streams:
            host.streams[id] = host.device.stream(called.stream)
        stream = host.streams[id]
        for earlier in filter(None, map(host.queued.get, called.follows)):
            controls.declare_wait(stream, earlier.op, called.site)
        op = controls.declare_part(
            self._communicators[id], stream, called.calls, called.site, called.replayed
        )
        self._callers.extend([host.rank] * (op.id + 1 - len(self._callers)))
        self._own_ids.extend([called.op_id] * (op.id + 1 - len(self._own_ids)))
        host.queued[called.part], host.latest, host.vain_queries = _Queued(op, called), called, 0
        op.watch(lambda _: host.queued.pop(called.part))
        self._steps.add(host.rank, called)
        if isinstance(op.error, DeviceError):
            finding = self._explained(op.error.finding)
            self.verdict = DeviceError(str(finding))
            self.verdict.finding = finding

    def _carry(self, sender: int, posted: Posted) -> None:
        meeting = posted.meeting
        by_sender = self._posted.setdefault(meeting, {})
        by_sender[sender] = by_sender.get(sender, {}) | posted.values
        if len(by_sender) < len(set(meeting.ranks)) or self.verdict is not None:
            return
        del self._posted[meeting]
        if early := self._gone_without.get(meeting):
            self.verdict = _needed_early(early)
        for rank in meeting.ranks:
            if values := {sender: each[rank] for sender, each in by_sender.items() if rank in each}:
                self.hosts[rank].inbox[meeting] = values

    def _release(self, host: Host, is_met: bool, error: BaseException | None = None) -> None:
        values, host.inbox, host.waiting, host.awaited = host.inbox, {}, None, []
        host.reply(Reply(values, is_met, error))

    def _go_on_without(self, host: Host) -> None:
        assert host.waiting is not None
        if host.waiting.meeting is not None:
            self._gone_without[host.waiting.meeting] = replace(host)
        else:
            host.vain_queries += 1
        self._release(host, False)

    def _hangs(self, chain: list[Party], hosts: list[Host]) -> None:
        if threaded := [host for host in hosts if host.waiting and host.waiting.has_other_threads]:
            self.verdict = UnsupportedError(
                f"Cannot tell whether the ranks hang: {threaded[0]}, and during a check that holds up its "
                "other threads. Make each rank's collectives from one thread."
            )
            return
        is_ring = hosts[-1].ending is None
        why = "each of these waits for the next, and " + (
            "the ring closes" if is_ring else "the last has ended"
        )
        error = self._controls.report_deadlock(chain, why)
        lines = [error.finding.message, *self._steps.describe(), "what each rank was doing:"]
        lines += (f"  {host}" for host in self.hosts)
        ranks = sorted({host.rank for host in hosts} | self.marks(error.finding).keys())
        self._hang = replace(error.finding, message="\n".join(lines), ranks=tuple(ranks))
        self.verdict = DeadlockError(str(self._hang), error.cycle)
        self.verdict.finding = self._hang

    def _explained(self, finding: Finding) -> Finding:
        if self._hang is not None and finding.key == self._hang.key:
            return self._hang
        lines = [finding.message, *(self._steps.describe() if finding.kind == "collective-mismatch" else ())]
        ranks = sorted(self.marks(finding))
        return replace(finding, message="\n".join(lines), ranks=tuple(ranks))

    def marks(self, finding: Finding) -> dict[int, list[int]]:
        """By rank, the ids that the operations of one of its findings have on the ranks' own devices."""
        marks: dict[int, list[int]] = {}
        for id in finding.op_ids:
            marks.setdefault(self._callers[id], []).append(self._own_ids[id])
        return marks

    def hung(self) -> dict[str, Sequence[int]]:
        """The meetings at which some rank stands, each with the ranks that have not arrived."""
        queued = [each for host in self.hosts for each in host.queued.values()]
        return {
            str(meeting): op.subject.progress.absent
            for op, called in queued
            if op.subject.progress.arrived is not None
            for meeting in called.meetings
        }

    def stalled(self) -> UnsupportedError | None:
        """If some rank went on without a value, nothing that it did afterwards can be believed."""
        return next(map(_needed_early, self._gone_without.values()), None)


def _may_go_on(host: Host) -> bool:
    """Whether the real rank would not be blocked here."""
    assert host.waiting is not None
    need = host.waiting.need
    return need == "values" or (need == "query" and host.vain_queries < _MOST_VAIN_QUERIES)


def _needed_early(host: Host) -> UnsupportedError:
    assert host.waiting is not None
    return UnsupportedError(
        f"Cannot check rank {host.rank} at {Location(*host.waiting.site)}: a check computes each operator at "
        f"once, so it needs {host.waiting.what} there, and those depend on a later call. Move that call "
        "ahead of this line for the check."
    )


class LoneLink:
    """For a process group of one rank in a process that belongs to no job."""

    def __init__(self) -> None:
        self._replies: deque[Reply] = deque()
        self._judge: Judge | None = None

    def take_findings(self) -> list[Finding]:
        """A judge that has found something gives way to a new one, for the next test of a suite."""
        findings = [] if self._judge is None else self._judge.findings
        self._judge = None if findings else self._judge
        return findings

    def send(self, message: Any) -> None:
        if isinstance(message, Called | Posted | Waiting):
            # In a context of its own, or the check would take the judge's device calls for the program's.
            self._judge = self._judge or Context().run(Judge, 1)
            self._judge.hosts[0].reply = self._replies.append
            Context().run(self._judge.hear, 0, message)

    def recv(self) -> Reply:
        assert self._judge is not None
        self._judge.answer()
        self._judge.search()
        return self._replies.popleft()
