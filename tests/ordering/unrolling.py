"""Turns a program with graphs into one that enqueues the same work directly, with no code of the device.

Each replay becomes copies of the captured calls. Those of the capturing stream go on the replaying one, and
those of each other stream go on a new one. An event orders the replay after the graph's previous one.

    a: capture, launch, end_capture        b: wait done, replay, launch, end_replay, record done
    b: replay
"""

from dataclasses import dataclass, field, replace

from tests.ordering.programs import Call, device_of, on_device


@dataclass
class Graph:
    name: str
    origin: str
    seen: dict  # for each stream that takes part, the captured work that it follows
    steps: list = field(default_factory=list)
    records: dict = field(default_factory=dict)  # for each event, the captured work that it follows
    is_replayed: bool = False


class Unrolled:
    """`program` is the direct one. It ends before `illegal`, the first call that a capture must refuse.

    The memory of a graph's pool comes from a "pool_alloc". In a replay, "takes" and "gives" show where the
    capture allocated and freed it.
    """

    def __init__(self, source):
        self.program = replace(source, calls=[])
        self.illegal = None
        self.graph_of = {}  # for each buffer of a pool, the graph in whose capture it was allocated
        self.replay_of, self.captured_as = {}, {}  # for each copy
        self.marked = set()  # the pools' buffers for which `record_stream` has named another stream
        self.ends = {}  # for each replay
        self._graphs, self._active, self._recorded, self._home = {}, None, set(), {}
        for call in source.calls:
            if self._is_illegal(call):
                self.illegal = call
                break
            self._add(call)

    def runnable(self):
        """For a device. A pool's buffers are plain ones there, which live from the start to the end."""
        calls = self.program.calls
        first = [Call("alloc", on_device("default", device_of(name)), name) for name in self.graph_of]
        marks = [call for call in calls if call.verb in ("replay", "end_replay")]
        launches = {call: Call("launch", call.stream) for call in marks}
        return replace(
            self.program,
            calls=first
            + [
                launches.get(call, call)
                for call in calls
                if call.verb not in ("pool_alloc", "takes", "gives")
                and not (call.verb == "free" and call.target in self.graph_of)
            ],
        )

    def _is_illegal(self, call):
        verb, stream, target, graph = call.verb, call.stream, call.target, self._active
        if graph is None:
            return verb == "capture" and stream.startswith("default")
        if verb == "end_capture":
            return not all(work <= graph.seen[graph.origin] for work in graph.seen.values())
        if verb in ("alloc", "free", "record_stream"):
            return False
        if self._spoils(stream) or (verb in ("wait_stream", "synchronize", "query") and self._spoils(target)):
            return True
        if verb in ("synchronize", "query"):
            devices = [on_device("device", device_of(name)) for name in graph.seen]
            return target in (*graph.seen, *graph.records, *devices)
        if self._awaited(call) is not None:
            return stream.startswith("default")
        waits_for_outside = verb == "wait_stream" or (verb == "wait" and target in self._recorded)
        return stream in graph.seen and (waits_for_outside or verb in ("replay", "close"))

    def _spoils(self, name):
        """Whether it names a default stream that must not be used during this capture."""
        if not (name and name.startswith("default")):
            return False
        streams = [stream for stream in self._active.seen if device_of(stream) == device_of(name)]
        return any(self.program.profile == "ascend" or stream.startswith("blocking") for stream in streams)

    def _awaited(self, call):
        """The captured work that a wait is for, or None if it is not for a point in the capture."""
        points = {"wait": self._active.records, "wait_stream": self._active.seen}.get(call.verb, {})
        return points.get(call.target)

    def _add(self, call):
        verb, stream, target, graph = call.verb, call.stream, call.target, self._active
        if verb == "capture":
            self._graphs[target] = self._active = Graph(target, stream, {stream: set()})
        elif verb == "end_capture":
            self._active = None
        elif verb == "replay":
            self._replay(call, self._graphs[target])
        elif verb in ("alloc", "free", "record_stream"):
            self._memory_call(call)
        elif graph and (awaited := self._awaited(call)) is not None:
            graph.seen[stream] = graph.seen.get(stream, set()) | awaited
            graph.steps.append(call)
        elif graph and stream in graph.seen:
            if verb == "record" and not target.startswith("external"):
                graph.records[target] = graph.seen[stream]
            else:
                graph.seen[stream] = graph.seen[stream] | {call}
            graph.steps.append(call)
        else:
            if verb == "record" and not target.startswith("external"):
                self._recorded.add(target)
            self.program.calls.append(call)

    def _memory_call(self, call):
        verb, buffer, graph, pools = call.verb, call.target, self._active, self.program.pools
        if verb == "alloc" and graph and call.stream in graph.seen:
            self.graph_of[buffer], self._home[buffer] = graph.name, call.stream
            graph.steps.append(Call("takes", call.stream, buffer))
            call = Call("pool_alloc", call.stream, buffer)
        elif buffer in self.graph_of and verb == "record_stream" and call.stream != self._home[buffer]:
            self.marked.add(buffer)
        elif verb == "free" and graph and pools[graph.name] == pools.get(self.graph_of.get(buffer)):
            graph.steps += [] if buffer in self.marked else [Call("gives", self._home[buffer], buffer)]
        self.program.calls.append(call)

    def _replay(self, replay, graph):
        program, stream = self.program, replay.stream
        number, done = len(self.ends), on_device(f"done {graph.name}", device_of(stream))
        streams = {name: f"replay {number} of {name}" for name in graph.seen} | {graph.origin: stream}
        program.streams += tuple(name for name in streams.values() if name != stream)
        if graph.is_replayed:
            program.calls.append(Call("wait", stream, done))
        program.calls.append(replay)
        for call in graph.steps:
            # A copy is the same object whenever the program is unrolled, so that verdicts can be compared.
            copy = program.copies.setdefault((replay, call), replace(call))
            copy.stream, copy.target = streams.get(call.stream), streams.get(call.target, call.target)
            self.replay_of[copy], self.captured_as[copy] = replay, call
            program.calls.append(copy)
        self.ends[replay], graph.is_replayed = Call("end_replay", stream), True
        program.calls += self.ends[replay], Call("record", stream, done)
