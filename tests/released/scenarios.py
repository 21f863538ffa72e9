"""Programs whose schedules a release has saved. Add to them, but never edit one: its strings must fit.

Each notes what happened in `log`, in order, so that a replay can be compared with the original run.
"""

import asyncio
from contextlib import suppress

import numpy as np

import asyncgert as ag


async def device_race(device, log):
    a, b = device.stream("a"), device.stream("b")
    x, result = device.alloc(8, stream=a, name="x"), np.zeros(8, "float32")
    a.launch(lambda out: (out.fill(1), log.append("fill")), writes=[x], name="fill")
    b.launch(lambda: log.append("delay"), duration=100)
    b.copy(x, result, name="use")
    await device.synchronize()
    assert result[0] == 1


async def device_signals(device, log):
    a, b, c = device.stream("a"), device.stream("b"), device.stream("c")
    done, flag, notify = device.event("done"), device.event("flag", kind="flag"), device.notify("notify")
    x = device.alloc(8, stream=a, name="x")
    a.launch(lambda out: log.append("write"), writes=[x])
    a.record(done)
    b.wait(done)
    b.launch(lambda data: log.append("read"), reads=[x])
    b.record(flag)
    c.wait(flag)
    c.reset(flag)
    c.callback(lambda: log.append("callback"))
    c.record(notify)
    a.wait(notify)
    log.append(f"query {done.query()}")
    a.launch(lambda: log.append("last"), duration=device.rng.randint(1, 3))
    await asyncio.gather(a.synchronize(), b.synchronize())
    device.free(x)


async def device_leases(device, log):
    async def use(name):
        with await device.lease(streams=1, events=1) as lease:
            lease.streams[0].launch(lambda: log.append(name))
            await lease.streams[0].synchronize()

    await asyncio.gather(*map(use, "abc"))


async def tasks_lose_an_update(device, log):
    balance = [0]

    async def deposit(name, pauses):
        for _ in range(pauses):
            await asyncio.sleep(0)
        before = balance[0]
        await asyncio.sleep(0)
        balance[0] = before + 1
        log.append(name)

    await asyncio.gather(deposit("early", 0), deposit("late", 4))
    assert balance[0] == 2


async def tasks_locks_timers_and_threads(device, log):
    first, second = asyncio.Lock(), asyncio.Lock()

    async def take(name, outer, inner, pause):
        await asyncio.sleep(pause)
        async with outer:
            await asyncio.to_thread(log.append, name)
            async with inner:
                log.append(f"{name} has both")

    async with asyncio.TaskGroup() as group:
        group.create_task(take("forward", first, second, 0))
        group.create_task(take("backward", second, first, 0.1))


async def _step(log, name, *_):
    log.append(f"{name} starts")
    await asyncio.sleep(0)
    log.append(f"{name} ends")
    return name


async def session_keys(device, log):
    g = ag.GraphBuilder()
    user = g.feed("user")
    connection = g.call(_step, log, user, keys=["db"])
    g.guard(connection, lambda name: log.append(f"release {name}"))
    reads = [g.call(_step, log, "read", connection, keys=["db"]), g.call(_step, log, "scan", keys=["pool"])]
    graph = g.build({"out": g.call(_step, log, "write", reads, keys=["db", "pool"])})
    async with ag.Session(limits={"pool": 3}) as session:
        await asyncio.gather(*[session.run(graph, {"user": user}) for user in ("ann", "bob")])


async def session_policies(device, log):
    async def flaky(item):
        log.append(f"try {item}")
        if log.count(f"try {item}") <= item:
            raise OSError

    def body(item):
        tried = g.call(flaky, item, retry=ag.Retry(2, backoff=0), fallback=lambda *_: log.append("fallback"))
        return g.call(log.append, item, after=[tried], timeout=5)

    g = ag.GraphBuilder()
    with g.init():
        g.guard(g.call(_step, log, "init"), log.append)
    with g.deinit():
        g.call(_step, log, "deinit")
    g.call(asyncio.sleep, 10, timeout=1, retry=ag.Retry(2, backoff=0.5), fallback=lambda *_: None)
    graph = g.build({"items": g.map(body, range(3), limit=2), "other": g.call(_step, log, "other")})
    async with ag.Session() as session:
        executor = await session.load(graph)
        async with executor.stream() as outputs:
            log.extend([name async for name, _ in outputs])


async def session_on_a_device(device, log):
    async def launch(device, name):
        async with ag.current_session().critical_section("launch"):
            stream = device.stream(name)
            stream.launch(lambda: log.append(name))
        await _step(log, name)

    async def nest():
        await ag.current_session().run(inner)

    g = ag.GraphBuilder("inner")
    g.guard(g.call(launch, g.device(), "inner"), lambda _: log.append("release"))
    inner = g.build()
    g = ag.GraphBuilder("outer")
    g.call(nest, keys=["outer"])
    g.call(launch, g.device(), "outer")
    graph = g.build()
    async with ag.Session(device=device) as session:
        kept, dropped, unfinished = (asyncio.create_task(session.run(graph)) for _ in range(3))
        await asyncio.sleep(0.001)
        dropped.cancel()
        await kept
    for task in dropped, unfinished:
        with suppress(asyncio.CancelledError, ag.StateError):
            await task
            log.append("finished")


SCENARIOS = [
    device_race,
    device_signals,
    device_leases,
    tasks_lose_an_update,
    tasks_locks_timers_and_threads,
    session_keys,
    session_policies,
    session_on_a_device,
]


def logged(program):
    """`program` as a scenario, and the log of its latest run."""
    log = []

    async def scenario(device):
        log.clear()
        await program(device, log)

    return scenario, log


def outcome(program, schedule):
    scenario, log = logged(program)
    findings = ag.replay(scenario, schedule).findings
    return {"log": ", ".join(map(str, log)), "findings": sorted(finding.kind for finding in findings)}


def contents(trace):
    """All that a trace says through its public attributes."""
    runs = [[run.id, run.graph, run.label, run.outcome, run.parent and run.parent.id] for run in trace.runs]
    spans = [
        [
            *(span.id, span.kind, span.name, span.start, span.end, span.outcome, dict(span.details)),
            *(each and each.id for each in (span.run, span.after, span.blocked_by)),
        ]
        for span in trace.spans
    ]
    return {"runs": runs, "spans": spans}
