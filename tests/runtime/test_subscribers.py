import asyncio

import pytest

import asyncgert as ag
from tests.helpers import Gate, cancel, identity, run_once, single


class Recorder(ag.Subscriber):
    def __init__(self):
        self.events = []

    def model_start(self, run):
        self.events.append(f"{run.number} {run.graph} {run.part} {run.label}")

    def execute_start(self, execution):
        self.events.append(f"start {execution.node.name}")

    def execute_end(self, execution, error):
        self.events.append(f"end {execution.node.name} {type(error).__name__}")

    def model_end(self, run, error):
        self.events.append(f"{run.number} ended {type(error).__name__}")


@pytest.mark.parametrize("runs_on", ["loop", "thread", "compute"])
async def test_every_start_has_its_end_also_on_failure(runs_on):
    g, recorder = ag.GraphBuilder("g"), Recorder()
    with g.init():
        text = g.call(identity, "x", name="setup")
    number = g.call(int, g.call(str, text, name="a", runs_on=runs_on), name="b", runs_on=runs_on)
    g.call(str, number, name="skipped", runs_on=runs_on)
    async with ag.Session(subscribers=[recorder]) as session:
        with pytest.raises(ValueError, match="'b'"):
            await session.run(g.build(), label="req-42")
    assert recorder.events == [
        *["1 g init None", "start setup", "end setup NoneType", "1 ended NoneType"],
        *[
            "2 g main req-42",
            "start a",
            "end a NoneType",
            "start b",
            "end b ValueError",
            "2 ended ValueError",
        ],
    ]


async def test_a_cancelled_run_is_reported():
    recorder, gate = Recorder(), Gate()
    task = asyncio.create_task(run_once(single(gate.wait, name="a"), subscribers=[recorder]))
    await gate.entered.wait()
    await cancel(task)
    assert recorder.events[-2:] == ["end a CancelledError", "1 ended CancelledError"]


@pytest.mark.parametrize("event", ["model_start", "execute_start", "execute_end"])
@pytest.mark.parametrize("keys", [[], ["k"]])
async def test_a_failing_subscriber_is_logged_once_and_disabled(caplog, event, keys):
    Broken = type("Broken", (ag.Subscriber,), {event: lambda *_: {}["oops"]})
    recorder = Recorder()
    async with ag.Session(subscribers=[Broken(), recorder]) as session:
        for _ in range(2):
            assert await session.run(single(identity, 1, keys=keys)) == {"out": 1}
    assert len(caplog.records) == 1 and "oops" in caplog.text
    assert len(recorder.events) == 8
