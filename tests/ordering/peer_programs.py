"""Random programs with peers, collectives and graphs.

Calls that are drawn blindly nearly always race or hang. So the generator knows which streams have used each
buffer, and adds the waits and the matching calls that make a program right. Each program then draws how often
it leaves one out. Some scenes leave the order to a collective on purpose, which may or may not give it.
"""

import itertools
import random
from collections import defaultdict

from tests.ordering.programs import BASIC_VIEWS, ELEMENTS, VIEWS, Call, Program, Request, device_of, on_device

VIEWS_OF_SIZE = defaultdict(list)
for _view, _elements in enumerate(ELEMENTS):
    VIEWS_OF_SIZE[len(_elements)].append(_view)
SIZES = 12, 12, 8, 6, 4, 4, 3, 2, 1
COLLECTIVES = "all_reduce", "reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all"
REDUCTIONS = "sum", "prod", "min", "max", "avg"


class PeerGenerator:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.devices = range(rng.choice([1, 2, 2, 2, 3, 3, 4]))
        self.profile = rng.choice(["ascend", "cuda"])
        self.streams = [
            on_device(name, device)
            for device in self.devices
            for name in ["default", *(f"{rng.choice(['s', 's', 'blocking'])}{i}" for i in range(2))]
        ]
        self.usable = list(self.streams)  # in a capture, those that take part
        self.groups = {"world": tuple(rng.sample(self.devices, len(self.devices)))}
        for i in range(rng.randint(0, 2) if len(self.devices) > 1 else 0):
            self.groups[f"group{i}"] = tuple(rng.sample(self.devices, rng.randint(2, len(self.devices))))
        self.sloppiness = rng.choice([0, 0, 0.03, 0.1, 0.4])  # with waits
        self.confusion = rng.choice([0, 0, 0, 0.1, 0.3])  # among the ranks, and with the rules of a capture
        self.calls, self.names = [], itertools.count(1)
        self.live, self.freed, self.home = [], [], {}
        self.users = defaultdict(list)  # of each buffer and pool, the streams that the next must wait for
        self.pools, self.origins, self.touched, self.rounds = {}, {}, {}, []
        self.parts_in = {}  # for each graph, the communicator and the calls that it was captured for
        self.graph = None  # that is being captured

    def program(self):
        rng = self.random
        optional = {self.host_wait: 1, self.reuse: 1.5, self.close: 0.3, self.loose_wait: 0.7}
        if len(self.devices) > 1:
            optional |= {self.collective: 4, self.transfers: 3, self.two_collectives: 2}
            optional |= {self.handover: 2, self.relay: 0.5}
        mix = {self.work: 2} | {make: weight for make, weight in optional.items() if rng.random() < 0.5}
        has_graphs = len(self.devices) == 1 or rng.random() < 0.45
        for device in [*self.devices, *self.devices]:
            self.alloc(self.stream(device))
        for _ in range(rng.randint(1, 3) if has_graphs else 0):
            self.capture_round()
            mix[self.replay_round] = sum(mix.values()) / len(self.rounds)
            for make in rng.choices(list(mix), list(mix.values()), k=rng.randint(0, 2)):
                make()
        for make in rng.choices(list(mix), list(mix.values()), k=rng.randint(2, 5)):
            make()
        for buffer in rng.sample(self.live, min(len(self.live), 3)):
            accesses = [(buffer, 0, False), (buffer, 0, True)]
            self.launch(self.stream(device_of(buffer)), accesses[: rng.randint(1, 2)])
        seed = rng.choice([None, rng.randrange(1000)])
        shared = len(self.devices), self.groups, self.pools
        return Program(self.calls, tuple(self.streams), self.profile, seed, *shared, has_lines=True)

    def add(self, *fields, **more):
        self.calls.append(Call(*fields, **more))

    def chance(self, probability):
        return self.random.random() < probability

    def stream(self, device=None):
        """In a capture, it may be one that joins now."""
        rng = self.random
        if device is None:
            device = device_of(rng.choice(self.usable))
        streams = [name for name in self.usable if device_of(name) == device]
        if self.graph and (not streams or self.chance(0.3)):
            new = self.side_stream(device)
            self.order(new, rng.choice(self.usable))
            self.usable += [new] * (new not in self.usable)
            return new
        return rng.choice(streams)

    def side_stream(self, device):
        closed = [call.stream for call in self.calls if call.verb == "close"]
        names = [name for name in self.streams[3 * device + 1 : 3 * device + 3] if name not in closed]
        return self.random.choice(names)

    def place(self, device, size=None):
        """A buffer and a view of it."""
        rng = self.random
        pool = [*self.live, *self.freed] if self.chance(self.sloppiness / 4) else self.live
        buffers = [buffer for buffer in pool if device_of(buffer) == device]
        buffer = rng.choice(buffers[-2:] if self.chance(0.4) else buffers)
        return buffer, rng.randrange(len(VIEWS)) if size is None else rng.choice(VIEWS_OF_SIZE[size])

    def order(self, stream, other):
        """Put the further work of `stream` after what `other` has now, in one of the ways that there are."""
        if stream == other:
            return
        ways = ["stream", "stream", "event", *(() if self.graph else ("notify", "host"))]
        way = self.random.choice(ways)
        if way == "stream":
            self.add("wait_stream", stream, other)
        elif way == "host":
            self.add("synchronize", None, self.random.choice([other, on_device("device", device_of(other))]))
        else:
            name = on_device(f"{way}{next(self.names)}", device_of(other))
            pair = [Call("record", other, name), Call("wait", stream, name)]
            self.calls += pair[::-1] if way == "notify" and self.chance(0.5) else pair

    def use(self, stream, things, is_careful=True):
        for other in dict.fromkeys(other for thing in things for other in self.users[thing]):
            if is_careful and other in self.usable and not self.chance(self.sloppiness):
                self.order(stream, other)
        for thing in things:
            self.users[thing] = [stream]

    def launch(self, stream, accesses, is_careful=True):
        self.use(stream, [buffer for buffer, _, _ in accesses], is_careful)
        self.add("launch", stream, None, tuple(accesses), value=next(self.names))

    def copy(self, stream, src, dst, is_careful=True):
        self.use(stream, [src[0], dst[0]], is_careful)
        self.add("copy", stream, None, ((*src, False), (*dst, True)))

    def alloc(self, stream):
        name = on_device(f"x{next(self.names)}", device_of(stream))
        self.add("alloc", stream, name)
        self.live.append(name)
        self.home[name] = stream
        if self.chance(0.9):
            self.launch(stream, [(name, 0, True)])
        self.users[name] = [stream]
        return name

    def free(self, buffer):
        home = self.home[buffer]
        for other in self.users.get(buffer, ()):
            if other in self.usable and not self.chance(2 * self.sloppiness):
                by_wait = home in self.usable and self.chance(0.5)
                self.order(home, other) if by_wait else self.add("record_stream", other, buffer)
        self.add("free", None, buffer)
        self.live.remove(buffer)
        self.freed.append(buffer)

    def work(self):
        rng, stream = self.random, self.stream()
        device = device_of(stream)
        if self.chance(0.4):
            size, ends = rng.choice(SIZES), [device, rng.choice(self.devices)]
            self.copy(stream, *(self.place(end, size) for end in rng.sample(ends, 2)))
        else:
            written = self.place(device)
            read = written if self.chance(0.3) else self.place(device)
            self.launch(stream, rng.sample([(*read, False), (*written, True)], rng.randint(1, 2)))

    def host_wait(self):
        stream = self.stream()
        event, device = (on_device(name, device_of(stream)) for name in ("e", "device"))
        verb = self.random.choice(["synchronize", "query"])
        self.add(verb, None, self.random.choice([stream, event, *[device] * (verb == "synchronize")]))

    def loose_wait(self):
        """On an event that is used again and again, so that the record may be an old one."""
        recorder, waiter = self.stream(), self.stream()
        name = "external" if self.graph or self.chance(0.5) else "e"
        for verb, stream in ("record", recorder), ("wait", waiter):
            if self.chance(0.7):
                self.add(verb, stream, on_device(name, device_of(recorder)))

    def reuse(self):
        """Free a buffer that some stream, perhaps a peer's, has just used, and allocate another."""
        rng, stream = self.random, self.stream()
        needed = {thing for things in self.touched.values() for thing in things}
        spare = [buffer for buffer in self.live if buffer not in needed or self.chance(self.sloppiness + 0.1)]
        buffer = rng.choice(spare) if spare and not self.graph else self.alloc(self.stream())
        self.copy(stream, (buffer, 0), self.place(device_of(stream), 12))
        self.free(buffer)
        home = self.home[buffer]
        self.alloc(home if home in self.usable else self.stream(device_of(buffer)))

    def close(self):
        stream = self.stream()
        device = device_of(stream)
        if stream.startswith("default") or sum(device_of(name) == device for name in self.usable) < 3:
            return
        buffer, user = self.alloc(stream), self.stream()
        self.copy(user, (buffer, 0), self.place(device_of(user), 12))
        self.free(buffer)
        self.usable.remove(stream)
        self.add("close", stream)
        if not self.chance(2 * self.sloppiness):
            self.add("synchronize", None, on_device("device", device))
        self.alloc(self.stream(self.random.choice([device, *self.devices])))

    def plan_collective(self, group):
        """For each device, a list of its calls. Each is a list of kind, peer, op, and two sizes."""
        rng, count = self.random, len(self.groups[group])
        kind, root, op = rng.choice(COLLECTIVES), rng.randrange(count), rng.choice(REDUCTIONS)
        size, part = rng.choice(SIZES), rng.choice([size for size in SIZES if size * count in SIZES])

        def wanted(rank, kind=kind, root=root, op=op, size=size):
            return {
                "all_reduce": (kind, None, op, size, size),
                "reduce": (kind, root, op, size, size * (rank == root)),
                "broadcast": (kind, root, None, size * (rank == root), size * (rank != root)),
                "all_gather": (kind, None, None, part, part * count),
                "reduce_scatter": (kind, None, op, part * count, part),
                "all_to_all": (kind, None, None, part * count, part * count),
            }[kind]

        plan = {device: [[wanted(rank)]] for rank, device in enumerate(self.groups[group])}
        if self.chance(self.confusion):
            rank = rng.randrange(count)
            choices = {"kind": COLLECTIVES, "root": range(count), "op": REDUCTIONS, "size": SIZES}
            term = rng.choice([*choices, None])
            plan[self.groups[group][rank]] = (
                [[wanted(rank, **{term: rng.choice(choices[term])})]] if term else []
            )
        return plan

    def plan_transfers(self, group):
        """As `plan_collective`. They cannot hang if each rank has one batch, or if all keep to one order."""
        rng, members = self.random, self.groups[group]
        is_batched, ranks = self.chance(0.5), range(len(members))
        pairs = list(itertools.product(ranks, ranks) if is_batched else itertools.permutations(ranks, 2))
        choose = rng.sample if self.profile == "ascend" else rng.choices  # Ascend refuses a pair twice
        wanted = defaultdict(list)
        for sender, receiver in choose(pairs, k=min(len(pairs), rng.randint(1, 3))):
            size = rng.choice(SIZES[4:] if is_batched else SIZES)
            wanted[members[sender]].append(("send", receiver, None, size, 0))
            size = rng.choice(SIZES) if self.chance(self.confusion / 3) else size
            wanted[members[receiver]].append(("recv", sender, None, 0, size))
        plan = {}
        for device, requests in wanted.items():
            if self.chance(self.confusion):
                rng.shuffle(requests)
            is_one = is_batched and not self.chance(self.confusion)
            plan[device] = [requests] if is_one else [[request] for request in requests]
        return plan

    def part(self, group, stream, wanted):
        """One rank's call. The waits that it needs are added now, and the call is returned."""
        requests, accesses, device = [], [], device_of(stream)
        for kind, peer, op, src_size, dst_size in wanted:
            for _ in range(1 if self.chance(self.sloppiness) else 8):  # a batch's transfers must not overlap
                src, dst = ((size and self.place(device, size)) or None for size in (src_size, dst_size))
                buffer, view = src or dst
                if not any(buffer == other and ELEMENTS[view] & ELEMENTS[v] for other, v, _ in accesses):
                    break
            if kind in ("all_reduce", "reduce"):
                if src[1] < BASIC_VIEWS and self.chance(self.confusion / 6):
                    src = "integers", src[1]
                dst = dst and src
            requests.append(Request(kind, peer, op, src, dst))
            accesses += [(*place, writes) for place, writes in ((src, False), (dst, True)) if place]
        self.use(stream, [buffer for buffer, _, _ in accesses])
        return Call("collective", stream, group, tuple(accesses), tuple(requests))

    def parts(self, group, plan, streams=None):
        return {
            device: [
                self.part(group, streams[device] if streams else self.stream(device), each) for each in wanted
            ]
            for device, wanted in plan.items()
        }

    def interleave(self, parts):
        """Each device's calls stay in order. Now and then the host does something between two."""
        turns = [device for device, calls in parts.items() for _ in calls]
        for device in self.random.sample(turns, len(turns)):
            self.calls.append(parts[device].pop(0))
            if self.chance(self.confusion / 3):
                self.random.choice([self.work, self.loose_wait, *[self.host_wait] * (not self.graph)])()

    def collective(self):
        group = self.random.choice(list(self.groups))
        self.interleave(self.parts(group, self.plan_collective(group)))

    def transfers(self):
        group = self.random.choice(list(self.groups))
        streams = {device: self.stream(device) for device in self.groups[group]}
        self.interleave(self.parts(group, self.plan_transfers(group), streams))

    def two_collectives(self):
        """Or three, on communicators that overlap. A rank may call them in another order."""
        rng, parts = self.random, defaultdict(list)
        for group in rng.sample(list(self.groups), len(self.groups)) * (2 if len(self.groups) == 1 else 1):
            plan = rng.choice([self.plan_collective] * 3 + [self.plan_transfers])(group)
            for device, calls in self.parts(group, plan).items():
                parts[device] += calls
        for calls in parts.values():
            if self.chance(self.confusion + 0.1):
                rng.shuffle(calls)
        self.interleave(parts)

    def handover(self):
        """One rank writes a buffer and another reads it, with nothing but a collective between them."""
        rng, group = self.random, self.random.choice(list(self.groups))
        streams = {device: self.stream(device) for device in self.groups[group]}
        writer, reader = rng.sample(self.groups[group], 2)
        parts = self.parts(
            group, rng.choice([self.plan_collective] * 2 + [self.plan_transfers])(group), streams
        )
        given, kept = self.place(writer, 12), self.alloc(streams[reader])
        self.launch(streams[writer], [(*given, True)])
        self.interleave(parts)
        self.copy(streams[reader], given, (kept, 0), is_careful=False)

    def relay(self):
        """A rank answers a batch's send, and acts on the sender's buffers while the batch is under way."""
        rng, members = self.random, self.groups["world"]
        a, b = rng.sample(range(len(members)), 2)
        first, second = self.stream(members[a]), self.stream(members[b])
        batch = self.part("world", first, [("send", b, None, 4, 0), ("recv", b, None, 0, 4)])
        recv, send = (
            self.part("world", second, [each]) for each in [("recv", a, None, 0, 4), ("send", a, None, 4, 0)]
        )
        self.calls += batch, recv
        self.copy(
            second, *rng.sample([self.place(members[b], 4), self.place(members[a], 4)], 2), is_careful=False
        )
        self.calls.append(send)

    def capture_round(self):
        """Graphs that are replayed together: one, or one for each rank of a collective."""
        rng, group = self.random, self.random.choice(list(self.groups))
        if len(self.devices) > 1 and self.chance(0.5):
            plan = rng.choice([self.plan_collective, self.plan_transfers])(group)
            self.rounds.append([self.capture(device, group, wanted) for device, wanted in plan.items()])
        else:
            self.rounds.append([self.capture(self.devices[0] if self.chance(0.7) else self.devices[-1])])

    def capture(self, device, group=None, wanted=()):
        rng, graph = self.random, f"graph{next(self.names)}"
        siblings = [other for other, origin in self.origins.items() if device_of(origin) == device]
        sibling = rng.choice(siblings) if siblings and self.chance(0.8) else None
        self.pools[graph] = self.pools[sibling] if sibling else graph
        origin = self.origins[sibling] if sibling and self.chance(0.7) else None
        self.origins[graph] = origin = origin if origin in self.usable else self.side_stream(device)
        outside, first = (self.usable, self.users), len(self.calls)
        self.graph, self.usable, self.users = graph, [origin], defaultdict(list)
        self.add("capture", origin, graph)
        mix = {self.work: 3, self.reuse: 2, self.output: 2, self.temporary: 2, self.loose_wait: 0.4}
        mix |= {self.consume: 1.5 * bool(sibling), self.stray: 1.5 * self.confusion}
        if not group and len(self.devices) > 1:
            mix |= {self.collective: 1, self.transfers: 0.5}
        for make in rng.choices(list(mix), list(mix.values()), k=rng.randint(1, 2 if group else 4)):
            make()
        self.parts_in[graph] = group, wanted
        for each in wanted:
            self.calls.append(self.part(group, self.stream(device), each))
        joined = [stream for stream in self.usable[::-1] if not self.chance(self.confusion / 3)]
        for stream, following in zip(joined, [*joined[1:], origin], strict=False):
            self.order(rng.choice([origin, following]), stream)
        self.add("end_capture", origin)
        touched = [buffer for call in self.calls[first:] for buffer, _, _ in call.accesses]
        self.touched[graph] = [*dict.fromkeys(touched), self.pools[graph]]
        self.graph, (self.usable, self.users) = None, outside
        return graph

    def output(self):
        stream = self.stream()
        self.launch(stream, [(*self.place(device_of(stream)), False), (self.alloc(stream), 0, True)])

    def temporary(self):
        buffer = self.alloc(self.stream())
        stream = self.stream(device_of(buffer))
        self.launch(stream, [(buffer, 0, False), (*self.place(device_of(buffer)), True)])
        self.free(buffer)

    def consume(self):
        """Read the output of an earlier graph, and free it for the rest of this capture."""
        buffer = self.live[-1]
        if sum(device_of(other) == device_of(buffer) for other in self.live) > 2:
            self.launch(self.stream(device_of(buffer)), [(buffer, 0, False)])
            self.free(buffer)
            self.output()

    def stray(self):
        """A call during a capture, with any streams at all. It may be legal."""
        rng, closed = self.random, [call.stream for call in self.calls if call.verb == "close"]
        one, other = rng.sample([stream for stream in self.streams if stream not in closed], 2)
        event, device = (on_device(name, device_of(other)) for name in ("e", "device"))
        if self.chance(0.4):
            self.launch(one, [(*self.place(device_of(one)), False)], is_careful=False)
        elif self.chance(0.5):
            self.add("synchronize", None, rng.choice([other, device, event]))
        else:
            self.add(*rng.choice([("wait_stream", one, other), ("wait", one, event)]))

    def replay_round(self):
        rng, replays = self.random, []
        graphs = rng.choice(self.rounds)
        for graph in rng.sample(graphs, len(graphs)):
            stream, (group, wanted) = self.stream(device_of(self.origins[graph])), self.parts_in[graph]
            if not self.chance(self.confusion / 3):
                self.use(stream, self.touched[graph])
                replays.append(Call("replay", stream, graph))
            elif self.chance(0.5):  # the rank takes part, but not by a replay
                replays += [self.part(group, stream, each) for each in wanted]
        self.calls += replays
        if self.chance(0.3):
            self.replay_round()
