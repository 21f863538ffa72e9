"""Over real HTTP. The tests share one service, which takes seconds to start, and the last one stops it."""

import asyncio
import functools
import json
import re
import signal
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import pytest

from examples.answer_service import pipeline
from examples.answer_service.stand_in import StandIn
from tests.examples.live_service import check_answer, events_of, live_service, serving
from tests.helpers import cancel

LLM, TENANT = pipeline.LIMITS["llm"], pipeline.LIMITS["tenant:*"]
IDLE = {"runs": 0, "held llm": 0, "waiting llm": 0, "held tenant:*": 0, "waiting tenant:*": 0}


class Steered(StandIn):
    """It stops after each token unless `may_go_on` is set, and breaks down on the word "crash"."""

    def __init__(self):
        super().__init__()
        self.may_go_on = asyncio.Event()
        self.think = self.may_go_on.wait
        self.cut_off = asyncio.Semaphore(0)

    async def tokens(self, prompt):
        try:
            async for line in super().tokens(prompt):
                if json.loads(line).strip() == "crash":
                    raise RuntimeError("the stand-in breaks down")
                yield line
        except asyncio.CancelledError:
            self.cut_off.release()
            raise


@pytest.fixture(scope="module")
def live():
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        stack, llm = AsyncExitStack(), Steered()
        try:
            yield runner, runner.run(stack.enter_async_context(live_service(llm))), llm
        finally:
            runner.run(stack.aclose())


def with_service(test):
    @functools.wraps(test)
    def run(live):
        runner, service, llm = live
        llm.may_go_on.clear()
        runner.run(asyncio.wait_for(test(service, llm), 120))
        assert llm.refused == 0

    del run.__wrapped__  # or pytest-asyncio would take it
    return run


def start(service, questions, tenant=None):
    """Each has a tenant of its own, unless one is given."""
    return [asyncio.create_task(service.ask(each, tenant or f"t{n}")) for n, each in enumerate(questions)]


@with_service
async def test_concurrent_questions_are_batched_and_each_gets_its_own_answer(service, llm):
    questions = [
        "事件把两条流排好顺序",
        "Two\n\nevent: done\ndata: lines [PAD] 🙂",
        *["long " * (200 + n) for n in range(4)],  # the others queue behind these
        *[f"Who waits for key {n}?" for n in range(10)],
    ]
    llm.may_go_on.set()
    before = await service.metrics()
    for question, response in zip(questions, await asyncio.gather(*start(service, questions)), strict=True):
        check_answer(question, response)
    assert (await service.until(IDLE))["granted model"] - before["granted model"] < len(questions)


@with_service
async def test_tokens_come_one_by_one_and_a_client_that_leaves_frees_the_llm(service, llm):
    response = await service.ask("What is a stream?", "acme", stream=True)
    chunks = response.aiter_text()
    assert events_of(await anext(chunks)) == [("token", "What ")]
    await service.until({"held llm": 1})
    await response.aclose()
    await llm.cut_off.acquire()
    await service.until(IDLE)


@with_service
async def test_a_greedy_tenant_gets_503_and_others_do_not(service, llm):
    admitted = start(service, ["Why?"] * (TENANT.holders + TENANT.max_waiting), "greedy")
    await service.until({"held llm": TENANT.holders, "waiting tenant:*": TENANT.max_waiting})
    refused = await service.ask("Why?", "greedy")
    assert refused.status_code == 503 and "tenant:greedy" in refused.json()["detail"]
    other = await service.ask("Why?", "modest", stream=True)
    assert other.status_code == 200

    llm.may_go_on.set()
    await other.aread()
    for response in other, *await asyncio.gather(*admitted):
        check_answer("Why?", response)


@with_service
async def test_a_client_that_leaves_the_queue_never_reaches_the_llm(service, llm):
    accepted = llm.accepted
    holders = [await service.ask("Why?", "acme", stream=True) for _ in range(TENANT.holders)]
    [queued] = start(service, ["Why?"], "acme")
    await service.until({"waiting tenant:*": 1})
    await cancel(queued)
    await service.until({"waiting tenant:*": 0})
    llm.may_go_on.set()
    for response in holders:
        await response.aread()
    await service.until(IDLE)
    assert llm.accepted - accepted == TENANT.holders


@with_service
async def test_overload_gets_503_and_the_rest_keep_to_the_llms_rate(service, llm):
    questions = [f"Question {n}" for n in range(LLM.holders + LLM.max_waiting)]
    admitted = start(service, questions[: LLM.holders])
    await service.until({"held llm": LLM.holders})
    admitted += start(service, questions[LLM.holders :])
    before = await service.until({"waiting llm": LLM.max_waiting})
    for response in await asyncio.gather(*[service.ask("Me too", f"late{n}") for n in range(10)]):
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
    assert (await service.metrics())["refused llm"] - before["refused llm"] == 10

    # Now the LLM answers at once, and only the rate keeps the queue from overrunning its burst.
    assert LLM.max_waiting > llm.burst
    llm.may_go_on.set()
    for question, response in zip(questions, await asyncio.gather(*admitted), strict=True):
        check_answer(question, response)


@with_service
async def test_a_failing_llm_is_an_error_event_and_never_looks_done(service, llm):
    response = await service.ask("Now crash", "acme", stream=True)
    llm.may_go_on.set()
    await response.aread()
    assert events_of(response.text) == [("token", "Now "), ("error", "RemoteProtocolError")]
    assert (await service.ask("crash", "acme")).status_code == 502
    await service.until(IDLE)


@with_service
async def test_a_bad_request_is_refused_with_its_cause(service, llm):
    good = {"Content-Type": "application/json", "X-Tenant": "acme"}
    for body, headers, cause in [
        (rb'{"question": "cut \ud83d"}', good, "unicode"),
        (b'{"question": NaN}', good, "valid string"),
        (b'{"question": ""}', good, "at least 1 character"),
        (b'{"question": "a"}', good | {"Content-Type": "text/plain"}, "Content-Type: application/json"),
        (b'{"question": "a"}', {"Content-Type": "application/json"}, "x-tenant"),
    ]:
        response = await service.http.post("/answer", content=body, headers=headers)
        assert response.status_code == 422 and cause in response.text


@with_service
async def test_sigterm_refuses_newcomers_and_finishes_those_under_way_or_queued(service, llm):
    admitted = start(service, ["Why?"] * (TENANT.holders + TENANT.max_waiting), "acme")
    await service.until({"held llm": TENANT.holders, "waiting tenant:*": TENANT.max_waiting})
    service.process.send_signal(signal.SIGTERM)
    while "Shutting down" not in (refused := await service.ask("Why?", "acme")).text:
        assert "tenant:acme" in refused.text  # the signal has yet to be seen
    assert refused.status_code == 503
    assert (await service.metrics())["runs"] == len(admitted)

    llm.may_go_on.set()
    for response in await asyncio.gather(*admitted):
        check_answer("Why?", response)
    await service.check_clean_exit()


async def test_the_stand_in_refuses_whoever_exceeds_its_rate():
    llm = StandIn(rate=1e-6, burst=2)
    async with serving(llm.app) as url, httpx.AsyncClient(base_url=url, trust_env=False) as http:
        statuses = [(await http.post("/generate", json={"prompt": ""})).status_code for _ in range(3)]
    assert statuses == [200, 200, 429] and llm.refused == 1


def test_the_service_has_no_queue_lock_or_timer_of_its_own():
    sources = [path for path in Path(pipeline.__file__).parent.glob("*.py") if path.stem != "stand_in"]
    modules = {
        name for path in sources for name in re.findall(r"(?m)^(?:import|from) (\w+)", path.read_text())
    }
    assert "asyncgert" in modules
    assert not modules & {"anyio", "asyncio", "concurrent", "queue", "threading", "time"}
