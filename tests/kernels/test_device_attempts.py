"""Retries, timeouts and fallbacks of kernels that queue device work."""

import asyncio

import numpy as np
import pytest

import asyncgert as ag
from tests.device.support import assign, boom, fill, idle, small
from tests.kernels.test_device_graphs import NOTHING_HELD, holdings
from tests.kernels.test_device_runs import graph_of, open_session

AGAIN = ag.Retry(attempts=2, backoff=0)


@pytest.mark.parametrize("how", ["raise", "timeout"])
@pytest.mark.parametrize("replaced_by", ["retry", "fallback"])
async def test_an_attempt_keeps_its_keys_and_its_replacement_waits_until_its_work_is_done(how, replaced_by):
    log, launched = [], asyncio.Event()

    async def replacement(*_):
        log.append("replacement")

    async def flaky(device):
        if launched.is_set():
            await replacement()
            return
        device.default_stream.launch(lambda: log.append("work"))
        launched.set()
        if how == "raise":
            raise OSError
        await device.synchronize()

    async def next_holder():
        await launched.wait()
        async with session.critical_section("K"):
            log.append("next holder")

    policy = {"retry": AGAIN} if replaced_by == "retry" else {"fallback": replacement}
    graph = graph_of(flaky, keys=["K"], timeout=1e-9 if how == "timeout" else None, **policy)
    async with open_session() as session:
        stall = session.device.inject.stall(session.device.default_stream)
        both = asyncio.gather(session.run(graph), next_holder())
        await launched.wait()
        await idle()
        assert log == []
        stall.release()
        await both
    assert (log[0], sorted(log[1:])) == ("work", ["next holder", "replacement"])


async def test_the_late_fault_of_a_replaced_attempt_is_a_note_and_does_not_fail_the_run():
    async def flaky(device):
        device.default_stream.launch(boom)
        raise OSError

    async with open_session() as session:
        result = await session.run(graph_of(flaky, fallback=lambda error, device: error.__notes__))
    assert "its device work also failed" in result["result"][0]


@pytest.mark.parametrize("seed", [None, *range(4)])
async def test_a_retry_mends_a_device_fault_with_the_lease_that_the_first_attempt_had(seed):
    out = np.zeros(2)

    async def compute(device):
        [stream] = (await device.lease(1)).streams
        stream.launch(fill(7), writes=[out]), device.alloc(2, stream=stream)
        await stream.synchronize()

    async with open_session(profile=small(max_streams=2), seed=seed) as session:
        session.device.inject.launch_failure()
        await session.run(graph_of(compute, retry=AGAIN))
        assert (out.tolist(), holdings(session.device)) == ([7, 7], NOTHING_HELD)


@pytest.mark.parametrize("policy", [{"retry": AGAIN}, {"fallback": lambda error, stream: None}])
@pytest.mark.parametrize("launch_policy", [{}, {"retry": AGAIN}])
async def test_a_node_cannot_retry_away_the_fault_of_another_nodes_work(policy, launch_policy):
    went_on, g = [], ag.GraphBuilder("g")
    stream = g.call("LeaseStreams", g.device(), 1)
    launched = g.call("LaunchKernel", stream, boom, **launch_policy)
    g.call(went_on.append, g.call("SyncStream", stream, after=[launched], **policy))
    async with open_session() as session:
        with pytest.raises(ag.DeviceError, match="boom"):
            await session.run(g.build({}))
        assert (went_on, holdings(session.device)) == ([], NOTHING_HELD)


async def test_a_retry_that_reads_what_the_first_attempt_failed_to_write_fails():
    async def in_place(device):
        device.default_stream.launch(assign, reads=[state], writes=[state])
        await device.synchronize()

    async with open_session() as session:
        state = session.device.alloc(2)
        session.device.inject.launch_failure()
        with pytest.raises(ag.DeviceError, match="read what failed work left"):
            await session.run(graph_of(in_place, retry=AGAIN))


async def test_the_fallback_stands_in_for_work_that_can_never_end():
    out = np.zeros(2)

    async def stuck(device):
        device.default_stream.launch(fill(1), writes=[out])
        await device.synchronize()

    async with open_session(wait_timeout=0) as session:
        stall = session.device.inject.stall(session.device.default_stream)
        assert await session.run(graph_of(stuck, fallback=lambda *_: "spare")) == {"result": "spare"}
        stall.release()
    assert out.tolist() == [0, 0]


async def test_cancelling_a_retrying_run_at_any_turn_leaves_no_work_and_nothing_held():
    async def flaky(device):
        [stream] = (await device.lease(1)).streams
        stream.launch(lambda _: log.append("ran"), writes=[device.alloc(2, stream=stream)])
        log.append("queued")
        await asyncio.sleep(0)
        raise OSError

    graph = graph_of(flaky, keys=["K"], retry=ag.Retry(attempts=3, backoff=0))
    async with open_session() as session:
        for turns in range(50):
            log = []
            running = asyncio.create_task(session.run(graph))
            for _ in range(turns):
                await asyncio.sleep(0)
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
            assert (log, holdings(session.device)) == (["queued", "ran"] * (len(log) // 2), NOTHING_HELD)
        assert len(log) == 6
