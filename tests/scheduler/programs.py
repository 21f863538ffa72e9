"""Random programs, a serial interpreter for them, and graphs for them whose kernels watch the promises.

A block is a list of statements. Each statement appends its results to the variables in scope.
"""

import asyncio
import threading
from collections import Counter
from dataclasses import dataclass
from functools import partial

import asyncgert as ag

LIMITS = {"a": 1, "b": 1, "c": 2}


class Planted(Exception):
    pass


class Setback(Exception):
    pass


@dataclass
class Call:
    number: int
    inputs: list
    keys: list
    runs_on: str
    pauses: int
    fails: bool
    aliases_input: bool
    guarder: dict | None
    late_keys: bool  # given by a holder
    setbacks: int  # attempts that fail before one can succeed
    attempts: int
    has_fallback: bool
    times_out: bool  # is how it is set back

    @property
    def is_exhausted(self):
        return self.setbacks >= self.attempts


@dataclass
class Block:
    statements: list
    results: list


@dataclass
class Switch:
    selector: int
    branches: list


@dataclass
class Map:
    items: list
    limit: int | None
    body: Block


@dataclass
class Loop:
    trips: int
    state: list
    body: Block


def generate(rng, failure_rate=0.0, places=("loop", "loop", "thread", "compute")):
    numbers = iter(range(10**6))

    def some_keys():
        return rng.sample(list(LIMITS), rng.choice([0, 0, 0, 1, 1, 2]))

    def call(scope):
        inputs = [rng.randrange(scope) for _ in range(rng.randrange(4))]
        guarder = {"keys": some_keys(), "runs_on": rng.choice(places)} if rng.random() < 0.4 else None
        fails, aliases = rng.random() < failure_rate, bool(inputs) and rng.random() < 0.2
        runs_on, pauses, late_keys = rng.choice(places), rng.randrange(3), rng.random() < 0.3
        setbacks = 0 if fails else rng.choice([0, 0, 0, 0, 1, 2])
        attempts = rng.randint(1, 3) if setbacks else 1
        has_fallback = setbacks >= attempts or (setbacks > 0 and rng.random() < 0.5)
        # Only a kernel that never suspends is sure to beat a timeout.
        times_out = setbacks > 0 and runs_on == "loop" and pauses == 0
        policy = setbacks, attempts, has_fallback, times_out
        return Call(
            next(numbers), inputs, some_keys(), runs_on, pauses, fails, aliases, guarder, late_keys, *policy
        )

    def block(scope, results, depth):
        statements = []
        for _ in range(rng.randrange(4, 12) if depth == 0 else rng.randrange(4)):
            choice, width = rng.random() if depth < 3 else 1, rng.randint(1, 2)
            if choice < 0.15:
                branches = [block(scope, width, depth + 1) for _ in range(rng.randint(2, 3))]
                statements.append(Switch(rng.randrange(scope), branches))
            elif choice < 0.27:
                state = [rng.randrange(scope) for _ in range(width)]
                statements.append(Loop(rng.randrange(4), state, block(scope + width, width, depth + 1)))
            elif choice < 0.36:
                items, width = [rng.randrange(scope) for _ in range(rng.randrange(4))], 1
                statements.append(Map(items, rng.choice([None, 1, 2]), block(scope + 1, 1, depth + 1)))
            else:
                width = 1
                statements.append(call(scope))
            scope += width
        # Leaning to late variables makes guarded values leave their subgraphs often.
        return Block(statements, [max(rng.randrange(scope), rng.randrange(scope)) for _ in range(results)])

    return block(1, 3, 0)


def mix(start, numbers):
    return (start + sum((index + 2) * number for index, number in enumerate(numbers))) % 1009


def compute(call, numbers, is_fallback):
    return mix(call.number + 500 * is_fallback, numbers)


def interpret(program, feed):
    """The results, how often each call ran, and the planted failures that a run can reach."""
    ran, failures = Counter(), set()

    def block(code, scope):
        scope = list(scope)
        for statement in code.statements:
            if isinstance(statement, Call):
                inputs = [scope[index] for index in statement.inputs]
                if None not in inputs:
                    ran[statement.number] += 1
                    if statement.fails:
                        failures.add(statement.number)
                is_lost = None in inputs or statement.fails
                scope.append(None if is_lost else compute(statement, inputs, statement.is_exhausted))
            elif isinstance(statement, Map):
                results = [block(statement.body, [*scope, scope[index]])[0] for index in statement.items]
                scope.append(None if None in results else mix(0, results))
            elif isinstance(statement, Switch):
                selector, branches = scope[statement.selector], statement.branches
                if selector is None:
                    scope += [None] * len(branches[0].results)
                else:
                    scope += block(branches[selector % len(branches)], scope)
            else:
                state = [scope[index] for index in statement.state]
                for _ in range(statement.trips):
                    state = block(statement.body, scope + state)
                scope += state
        return [scope[index] for index in code.results]

    return block(program, [feed]), ran, failures


class Box:
    def __init__(self, number, base=None):
        self.number, self.base, self.releases = number, base, 0

    def is_usable(self):
        return not self.releases and (self.base is None or self.base.is_usable())


class Watcher:
    """Builds a program's graph, and records every broken promise that its kernels see."""

    def __init__(self):
        self.lock = threading.Lock()
        self.ran, self.holders = Counter(), Counter()
        self.guarded, self.violations = [], []
        self.running = self.most_running = 0

    def assert_clean(self):
        assert not self.violations
        assert self.running == 0
        assert all(box.releases == 1 for box in self.guarded)

    def kernel(self, options, pauses, finish, times_out=False):
        def change(boxes, delta):
            with self.lock:
                self.running += delta
                self.most_running = max(self.most_running, self.running)
                self.holders.update(dict.fromkeys(options["keys"], delta))
                self.violations += [
                    f"too many hold {key}" for key in LIMITS if self.holders[key] > LIMITS[key]
                ]
                self.violations += ["used after release" for box in boxes if not box.is_usable()]

        async def on_loop(*boxes, setbacks=()):
            change(boxes, 1)
            try:
                for _ in range(pauses):
                    await asyncio.sleep(0)
                if setbacks and times_out:
                    setbacks.pop()
                    await asyncio.Event().wait()
            finally:
                change(boxes, -1)
            if setbacks:
                raise setbacks.pop()
            return finish(*boxes)

        def in_thread(*boxes, setbacks=()):
            change(boxes, 1)
            change(boxes, -1)
            if setbacks:
                raise setbacks.pop()
            return finish(*boxes)

        return on_loop if options["runs_on"] == "loop" else in_thread

    def add_call(self, g, call, inputs):
        def produce(*boxes, is_fallback=False):
            with self.lock:
                self.ran[call.number] += 1
            if call.fails:
                raise Planted(call.number)
            number = compute(call, [box.number for box in boxes], is_fallback)
            box = Box(number, boxes[0] if call.aliases_input else None)
            if call.guarder:
                self.guarded.append(box)
            return box

        async def fallback(error, *boxes, setbacks):
            return produce(*boxes, is_fallback=True)

        def release(box):
            box.releases += 1

        options = {"keys": call.keys, "runs_on": call.runs_on}
        kernel = self.kernel(options, call.pauses, produce, call.times_out)
        options = dict(options, keys=[g.const(call.keys)] if call.late_keys else call.keys)
        if call.setbacks:
            options |= {
                "kwargs": {"setbacks": g.call(list, [Setback] * call.setbacks, runs_on="loop")},
                "retry": ag.Retry(call.attempts, (Setback, TimeoutError), backoff=0),
                "timeout": 1e-9 if call.times_out else None,
                "fallback": fallback if call.has_fallback else None,
            }
        holder = g.call(kernel, *inputs, **options)
        if call.aliases_input:
            holder.ref_from(inputs[0])
        if call.guarder:
            g.guard(holder, self.kernel(call.guarder, call.pauses, release), **call.guarder)
        return holder

    def add_block(self, g, code, scope):
        scope = list(scope)

        def subgraph(code, *state):
            return self.add_block(g, code, [*scope, *state])

        for statement in code.statements:
            if isinstance(statement, Call):
                scope.append(self.add_call(g, statement, [scope[index] for index in statement.inputs]))
            elif isinstance(statement, Map):
                items = [scope[index] for index in statement.items]
                results = g.map(partial(subgraph, statement.body), items, limit=statement.limit)
                scope.append(g.call(self.merge, results))
            elif isinstance(statement, Switch):
                count = len(statement.branches)
                index = self.read(g, scope[statement.selector], count)
                branches = [partial(subgraph, code) for code in statement.branches]
                scope += g.cond(index, *reversed(branches)) if count == 2 else g.case(index, branches)
            else:
                scope += g.while_loop(
                    lambda left, *_: left,
                    lambda left, *state, body=statement.body: (
                        g.call(int.__sub__, left, 1, runs_on="loop"),
                        *subgraph(body, *state),
                    ),
                    (statement.trips, *[scope[index] for index in statement.state]),
                )[1:]
        return tuple(scope[index] for index in code.results)

    async def merge(self, results):
        self.violations += ["used after release" for (box,) in results if not box.is_usable()]
        return Box(mix(0, [box.number for (box,) in results]))

    def read(self, g, holder, modulus=10**6):
        return g.call(
            self.kernel({"keys": [], "runs_on": "loop"}, 1, lambda box: box.number % modulus), holder
        )

    def build(self, program):
        g = ag.GraphBuilder("random")
        results = self.add_block(g, program, [g.feed("x", convert=Box)])
        return g.build({str(index): self.read(g, holder) for index, holder in enumerate(results)})
