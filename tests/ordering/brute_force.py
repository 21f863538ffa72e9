"""The rules of docs/stream-bugs.md, applied to every pair of calls. It shares no code with the checker."""

import itertools

from tests.ordering.meetings import Meetings
from tests.ordering.programs import ELEMENTS, Call, device_of, is_bit, ordered_with


class Truth:
    """Every bug of a program, given which record released each wait on a bit and which queries were true."""

    def __init__(self, program, released_by, true_queries):
        self.calls = program.calls
        self.position = {call: i for i, call in enumerate(self.calls)}
        self.edges = {}  # from each call to those directly before it
        self.last_at = {}  # for each free and close: the last call on each stream at that moment
        self.empty_waits = set()
        self.meetings = Meetings(program)
        self.starts = {}  # for each collective. The call itself stands for its end.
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
                if self.is_late(call, buffer):
                    late_uses.append(("late use", buffer, (self.frees[buffer], call)))
                else:
                    self.uses.setdefault(buffer, []).append((call, ELEMENTS[view], writes))
        # Each bug is its kind, its buffer or bit, and its calls.
        self.bugs = {*self._races(), *late_uses, *self._early_reuses(), *self._lost_signals()}
        self.bugs.update(self._stranded_waits())
        self.pairs = {(kind, calls) for kind, _, calls in self.bugs}

    def before(self, first, second):
        return first is second or bool(self.ancestors[second] & self.bit[first])

    def is_late(self, call, buffer):
        return buffer in self.frees and self.position[self.frees[buffer]] < self.position[call]

    def begin(self, call, writes):
        """A collective reads from its start to its end, and writes at its end."""
        return call if writes else self.starts.get(call, call)

    def conflict(self, first, second):
        """Whether two uses of the same memory race."""
        (a, a_elements, a_writes), (b, b_elements, b_writes) = first, second
        if a is b or not (a_writes or b_writes) or not a_elements & b_elements:
            return False
        return not (self.before(a, self.begin(b, b_writes)) or self.before(b, self.begin(a, a_writes)))

    def _build(self, program, released_by, true_queries):
        host, last, recorded, last_part = None, {}, {}, {}

        def enqueue(call, stream, *after):
            self.edges[call] = [host, *map(last.get, [stream, *ordered_with(program, stream)]), *after]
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
            elif verb in ("launch", "copy", "callback", "reset", "replay", "end_replay"):
                enqueue(call, call.stream)
            elif verb == "collective":
                rank = target, device_of(call.stream)
                self.starts[call] = enqueue(Call("start"), call.stream, last_part.get(rank))
                last_part[rank] = enqueue(call, call.stream)
            elif verb in ("free", "close"):
                self.last_at[call] = dict(last)
            elif verb in ("host", "synchronize") or call in true_queries:
                waited = [last.get(target), recorded.get(target)]
                if target and target.startswith("device"):
                    waited = [last[stream] for stream in last if device_of(stream) == device_of(target)]
                self.edges[call] = [host, *waited]
                host = call
        for call in self.starts:
            for request in range(len(call.requests)):
                self.edges[call] += [self.starts[other] for other, _ in self.meetings.sources(call, request)]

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
            for a, b in itertools.combinations(uses, 2):
                in_one_batch = a[0] is b[0] and len(a[0].requests) > 1  # whose transfers have no order
                if self.conflict(a, b) or (in_one_batch and (a[2] or b[2]) and a[1] & b[1]):
                    yield "race", buffer, (a[0], b[0])

    def _early_reuses(self):
        if not self.frees:
            return
        allocs = {call.target: call for call in self.calls if call.verb == "alloc"}  # not a graph's own
        closes = {call.stream: call for call in self.calls if call.verb == "close"}
        for (old, free), (new, alloc) in itertools.product(self.frees.items(), allocs.items()):
            if old not in allocs or self.position[alloc] < self.position[free]:
                continue
            if device_of(old) != device_of(new):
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
            for (use, _, _), (access, _, writes) in itertools.product(
                self.uses.get(old, ()), self.uses.get(new, ())
            ):
                covers = self.begin(access, writes), *filter(None, held_for)
                if not any(self.before(use, later) for later in covers):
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
