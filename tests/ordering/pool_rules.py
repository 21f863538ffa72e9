"""Brute force for the memory of graphs, whose blocks keep their addresses in every replay."""

import itertools

from tests.ordering.brute_force import Truth
from tests.ordering.programs import device_of

POOL_KINDS = "unordered replays", "race for a block", "reuse in a replay", "overwritten"


class TruthWithGraphs(Truth):
    """It takes the addresses as given. All buffers have one size, so two share a whole block or nothing."""

    def __init__(self, source, unrolled, outcome):
        self.unrolled, self.pools = unrolled, source.pools
        self.source_position = {call: i for i, call in enumerate(source.calls)}
        super().__init__(unrolled.program, outcome.released_by, outcome.true_queries)
        self.block = {name: (device_of(name), address) for name, address in outcome.addresses.items()}
        self.sharers = [
            (a, b) for a, b in itertools.permutations(unrolled.graph_of, 2) if self.block[a] == self.block[b]
        ]
        overwrites = list(self._overwrites())
        self.bugs |= {*self._unordered_replays(), *self._races_for_blocks(), *self._reuses_in_replays()}
        self.bugs |= {bug for bug, is_first in overwrites if is_first}
        self.pairs = {(kind, calls) for kind, _, calls in [*self.bugs, *(bug for bug, _ in overwrites)]}

    def is_late(self, call, buffer):
        """A pool keeps a freed buffer for the work that had been captured by then."""
        if buffer in self.unrolled.graph_of and buffer in self.frees:
            captured = self.unrolled.captured_as.get(call, call)
            return self.source_position[self.frees[buffer]] < self.source_position[captured]
        return super().is_late(call, buffer)

    def _unordered_replays(self):
        ends = self.unrolled.ends
        for a, b in itertools.combinations(ends, 2):
            pool = self.pools[a.target]
            if pool == self.pools[b.target] and not self.before(ends[a], b) and not self.before(ends[b], a):
                yield "unordered replays", pool, (a, b)

    def _races_for_blocks(self):
        """Between two replays of the block's own pool, or within one, the other rules say more."""
        pool_of = {call: self.pools[replay.target] for call, replay in self.unrolled.replay_of.items()}
        for one, other in self.sharers:
            pool = self.pools[self.unrolled.graph_of[one]]
            for a, b in itertools.product(self.uses.get(one, ()), self.uses.get(other, ())):
                is_outside = pool_of.get(a[0]) != pool or pool_of.get(b[0]) != pool
                if is_outside and self.position[a[0]] < self.position[b[0]] and self.conflict(a, b):
                    yield "race for a block", one, (a[0], b[0])

    def _reuses_in_replays(self):
        """As outside a graph: what is allocated may get any block that its stream has freed."""
        replay_of, captured_as = self.unrolled.replay_of, self.unrolled.captured_as
        for gives, takes in itertools.combinations(
            [c for c in self.calls if c.verb in ("gives", "takes")], 2
        ):
            replay, old, new = replay_of[gives], gives.target, takes.target
            if (gives.verb, takes.verb) != ("gives", "takes") or replay_of[takes] is not replay:
                continue
            if captured_as[gives].stream != captured_as[takes].stream:
                continue
            for (use, _, _), (access, _, writes) in itertools.product(
                self.uses.get(old, ()), self.uses.get(new, ())
            ):
                is_in_replay = replay_of.get(use) is replay and replay_of.get(access) is replay
                if is_in_replay and not self.before(use, self.begin(access, writes)):
                    yield "reuse in a replay", new, (use, self.frees[old], access)

    def _overwrites(self):
        """Each with whether that write is sure to be the one that destroyed a value of the buffer."""
        graph_of = self.unrolled.graph_of
        for name, other in self.sharers:
            if graph_of[name] == graph_of[other]:
                continue
            for (read, wanted, writes), (write, written, other_writes) in itertools.product(
                self.uses.get(name, ()), self.uses.get(other, ())
            ):
                if writes or not other_writes or not self.before(write, read):
                    continue
                for element in wanted & written:
                    own = self._writers([name], element)
                    start = self.begin(read, False)
                    if not any(
                        w is not read and self.before(write, w) and self.before(w, start) for w in own
                    ):
                        is_first = self.before(write, start) and self._replaces(write, name, element)
                        yield ("overwritten", name, (write, read)), is_first

    def _replaces(self, write, name, element):
        """Whether the last write of that address before `write` was one of the buffer `name`."""
        names = [name, *(other for each, other in self.sharers if each == name)]
        earlier = [w for w in self._writers(names, element) if w is not write and self.before(w, write)]
        return any(
            w in earlier and all(self.before(each, w) for each in earlier)
            for w in self._writers([name], element)
        )

    def _writers(self, names, element):
        uses = [use for name in names for use in self.uses.get(name, ())]
        return [call for call, elements, writes in uses if writes and element in elements]
