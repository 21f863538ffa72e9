"""The rules of docs/stream-bugs.md, applied to every pair of calls. It shares no code with the checker."""

import itertools
import math

import numpy as np

from tests.ordering.programs import SHAPE, VIEWS, Call, is_bit

ELEMENTS = [frozenset(np.arange(math.prod(SHAPE)).reshape(SHAPE)[view].flat) for view in VIEWS]


class Truth:
    """Every bug of a program, given which record released each wait on a bit and which queries were true."""

    def __init__(self, program, released_by, true_queries):
        self.calls = program.calls
        self.position = {call: i for i, call in enumerate(self.calls)}
        self.edges = {}  # from each call to those directly before it
        self.last_at = {}  # for each free and close: the last call on each stream at that moment
        self.empty_waits = set()
        self._build(program, released_by, true_queries)
        self._close_transitively()
        self.released_by, self.has_early_waits = released_by, False
        for wait, record in released_by.items():  # in the order in which they ran
            if wait.target == "flag" and wait in self.edges and record in self.edges:
                self._pair_with_oldest_record(wait, record)
        self.frees = {call.target: call for call in self.calls if call.verb == "free"}
        self.uses, late_uses = {}, []
        for call in self.calls:
            for buffer, view, writes in call.accesses:
                if not ELEMENTS[view]:
                    continue
                if buffer in self.frees and self.position[self.frees[buffer]] < self.position[call]:
                    late_uses.append(("late use", buffer, (self.frees[buffer], call)))
                else:
                    self.uses.setdefault(buffer, []).append((call, ELEMENTS[view], writes))
        # Each bug is its kind, its buffer or bit, and its calls.
        self.bugs = {*self._races(), *late_uses, *self._early_reuses(), *self._lost_signals()}
        self.bugs.update(self._stranded_waits())
        self.pairs = {(kind, calls) for kind, _, calls in self.bugs}

    def before(self, first, second):
        return first is second or bool(self.ancestors[second] & self.bit[first])

    def _build(self, program, released_by, true_queries):
        host, last, recorded = None, {}, {}
        blocking = [
            name for name in program.streams if name.startswith("blocking") and program.profile == "cuda"
        ]

        def enqueue(call, stream, *after):
            also = blocking if stream == "default" else ["default"] if stream in blocking else []
            self.edges[call] = [host, *map(last.get, [stream, *also]), *after]
            last[stream] = call
            return call

        for call in self.calls:
            verb, target = call.verb, call.target
            if verb == "wait_stream":
                enqueue(call, call.stream, enqueue(Call("record"), target))
            elif verb == "wait" and is_bit(target):
                enqueue(call, call.stream, released_by.get(call))  # which comes last in its edges
            elif verb == "wait":
                enqueue(call, call.stream, recorded.get(target))
                if target not in recorded:
                    self.empty_waits.add(call)
            elif verb == "record":
                recorded[target] = enqueue(call, call.stream)
            elif verb in ("launch", "callback", "reset"):
                enqueue(call, call.stream)
            elif verb in ("free", "close"):
                self.last_at[call] = dict(last)
            elif verb in ("host", "synchronize") or call in true_queries:
                waited = last.values() if target == "device" else [last.get(target), recorded.get(target)]
                self.edges[call] = [host, *waited]
                host = call

    def _close_transitively(self):
        self.bit = {call: 1 << i for i, call in enumerate(self.edges)}
        self.ancestors = dict.fromkeys(self.edges, 0)
        changed = True
        while changed:
            changed = False
            for call, earlier_calls in self.edges.items():
                found = 0
                for earlier in earlier_calls:
                    if earlier in self.bit:
                        found |= self.bit[earlier] | self.ancestors[earlier]
                changed |= found != self.ancestors[call]
                self.ancestors[call] = found

    def _pair_with_oldest_record(self, wait, actual):
        """A wait may pass by any record that is not sure to have been reset when its stream gets there."""
        ahead = [call for call in self.edges[wait][:-1] if call]
        done = [reset for reset in self._on_flag("reset") if any(self.before(reset, call) for call in ahead)]
        for record in self._on_flag("record"):
            is_spent = any(self.before(record, reset) for reset in done)
            if record is not actual and self.before(record, actual) and not is_spent:
                self.edges[wait][-1] = actual = record
                self.has_early_waits = True
                self._close_transitively()

    def _on_flag(self, verb):
        return [call for call in self.calls if (call.verb, call.target) == (verb, "flag")]

    def _races(self):
        for buffer, uses in self.uses.items():
            for (a, a_elements, a_writes), (b, b_elements, b_writes) in itertools.combinations(uses, 2):
                conflict = (a_writes or b_writes) and a_elements & b_elements
                if conflict and not self.before(a, b) and not self.before(b, a):
                    yield "race", buffer, (a, b)

    def _early_reuses(self):
        if not self.frees:
            return
        allocs = {call.target: call for call in self.calls if call.verb == "alloc"}
        closes = {call.stream: call for call in self.calls if call.verb == "close"}
        for (old, free), (new, alloc) in itertools.product(self.frees.items(), allocs.items()):
            if self.position[alloc] < self.position[free]:
                continue
            pool = allocs[old].stream
            marks = [
                call.stream for call in self.calls if call.verb == "record_stream" and call.target == old
            ]
            held_for = [self.last_at[free].get(stream) for stream in marks if stream != pool]
            if pool in closes and self.position[closes[pool]] < self.position[alloc]:
                held_for.append(self.last_at[closes[pool]].get(pool))
            elif pool != alloc.stream:
                continue
            for (use, _, _), (access, _, _) in itertools.product(
                self.uses.get(old, ()), self.uses.get(new, ())
            ):
                if not any(self.before(use, later) for later in (access, *filter(None, held_for))):
                    yield "early reuse", new, (use, free, access)

    def _lost_signals(self):
        records = [call for call in self.calls if call.verb == "record" and is_bit(call.target)]
        for a, b in itertools.combinations(records, 2):
            if a.target == b.target:
                verb = "reset" if a.target == "flag" else "wait"
                clears = [call for call in self.calls if (call.verb, call.target) == (verb, a.target)]
                if not any(
                    self.before(x, c) and self.before(c, y) for c in clears for x, y in ((a, b), (b, a))
                ):
                    yield "lost-signal", a.target, (a, b)

    def _stranded_waits(self):
        for reset, wait in itertools.product(self._on_flag("reset"), self._on_flag("wait")):
            records = [record for record in self._on_flag("record") if not self.before(wait, record)]
            hung = not self.released_by.get(wait)  # so no record saved it, though one may be stuck as well
            is_saved = not hung and any(self.before(reset, record) for record in records)
            if not is_saved and not self.before(wait, reset):
                yield from (("stranded wait", "flag", (record, reset, wait)) for record in records)
