import asyncio
from contextlib import suppress

import pytest

import asyncgert as ag
from tests.helpers import settle
from tests.trace.support import names, race


def findings(trace):
    return trace._recording().findings


def marked(trace):
    return names(span for span in trace.spans if "finding" in span.details)


@pytest.mark.parametrize("is_ordered", [False, True])
@pytest.mark.parametrize("takers", ["device", "session", "run", "device session run"])
async def test_a_checked_device_puts_each_finding_in_the_trace_once(takers, is_ordered):
    g, trace = ag.GraphBuilder(), ag.Trace()
    g.call(race, g.device(), is_ordered)
    given = dict.fromkeys(takers.split(), trace)
    device = ag.Device(check=True, trace=given.get("device"))
    async with ag.Session(device=device, trace=given.get("session")) as session:
        await session.run(g.build(), trace=given.get("run"))
    assert findings(trace) == list(map(str, device.findings))
    assert marked(trace) == ([] if is_ordered else ["fill", "use"])


async def test_a_runs_own_trace_gets_only_the_findings_that_concern_it():
    async def launch(device, x, name):
        stream = device.stream(name)
        stream.launch(None, writes=[x] if x else [], name=name)
        await settle()

    g, traces = ag.GraphBuilder(), {name: ag.Trace() for name in ("first", "bystander", "second")}
    g.call(launch, g.device(), g.feed("x"), g.feed("name"))
    async with ag.Session(device=(device := ag.Device(check=True))) as session:
        executor, x = await session.load(g.build()), device.alloc(4)
        await asyncio.gather(
            *[
                executor.run({"x": None if name == "bystander" else x, "name": name}, trace=trace)
                for name, trace in traces.items()
            ]
        )
    assert [(len(findings(trace)), marked(trace)) for trace in traces.values()] == [
        (1, ["first"]),
        (0, []),
        (1, ["second"]),
    ]


async def test_a_finding_that_is_certain_only_at_the_end_needs_nobody_to_ask():
    with suppress(ag.DeadlockError):
        async with ag.Device(check=True, trace=(trace := ag.Trace()), wait_timeout=0.001) as device:
            a, b, c = map(device.stream, "abc")
            flag = device.event("flag", kind="flag")
            a.record(flag)
            b.wait(flag)
            c.wait_stream(a)
            c.launch(None, duration=5)
            c.reset(flag)
    listed = findings(trace)
    assert listed and listed == list(map(str, device.findings))


def test_a_replay_lists_its_finding_once_with_its_schedule():
    async def scenario(device):
        await race(device)

    [finding] = ag.explore(scenario, schedules=1).findings
    assert findings(ag.replay(scenario, finding.schedule).trace) == [str(finding)]
