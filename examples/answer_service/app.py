"""The HTTP side. LLM_URL says where the LLM is."""

import json
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Annotated

import httpx
import prometheus_client
from fastapi import Body, FastAPI, Header, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.types import Send

import asyncgert as ag
from examples.answer_service import pipeline
from examples.answer_service.minilm import MiniLM

LLM_URL = os.environ.get("LLM_URL", "http://127.0.0.1:8001")


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with (
        httpx.AsyncClient(base_url=LLM_URL, timeout=30, trust_env=False) as llm,
        ag.Session(limits=pipeline.LIMITS) as session,
    ):
        app.state.session = session
        app.state.executor = await session.load(pipeline.build(await MiniLM.load(session), llm))
        yield


app = FastAPI(title="Answers", lifespan=lifespan)


@app.post("/answer")
async def answer(
    question: Annotated[str, Body(embed=True, min_length=1, max_length=2000)],
    x_tenant: Annotated[str, Header(min_length=1, max_length=64)],
) -> Response:
    return Answer({"question": question, "tenant": x_tenant})


class Answer(StreamingResponse):
    """A run's tokens as server-sent events. If the client leaves, Starlette cancels `stream_response`."""

    def __init__(self, feeds: dict[str, str]) -> None:
        super().__init__((), media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self.feeds = feeds

    async def stream_response(self, send: Send) -> None:
        async with app.state.executor.stream(self.feeds) as outputs:
            # The headers wait for the first token, so that a refusal can still be a 503.
            self.body_iterator = events(await anext(outputs, None), outputs)
            await super().stream_response(send)


async def events(output: tuple[str, str] | None, rest: AsyncIterator[tuple[str, str]]) -> AsyncIterator[str]:
    try:
        while output is not None:
            yield event(*output)
            output = await anext(rest, None)
        yield event("done", None)
    except (ag.StateError, ag.StalledError, httpx.HTTPError) as error:  # too late for a status
        yield event("error", type(error).__name__)


def event(name: str, data: str | None) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


@app.exception_handler(ag.OverloadedError)
@app.exception_handler(ag.StateError)  # the session is draining
async def unavailable(request: Request, error: Exception) -> Response:
    cause = f"Too many wait for {error.key}" if isinstance(error, ag.OverloadedError) else "Shutting down"
    return JSONResponse({"detail": f"{cause}. Try again later."}, 503, {"Retry-After": "1"})


@app.exception_handler(httpx.HTTPError)
async def llm_failed(request: Request, error: httpx.HTTPError) -> Response:
    return JSONResponse({"detail": f"The LLM failed with {type(error).__name__}. Is it at LLM_URL?"}, 502)


@app.exception_handler(RequestValidationError)
async def bad_request(request: Request, error: RequestValidationError) -> Response:
    # FastAPI's own answer repeats the input, and so fails on NaN or on half of a surrogate pair.
    detail = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
    remedy = 'Send {"question": "..."} with the headers X-Tenant and Content-Type: application/json.'
    return JSONResponse({"detail": detail, "remedy": remedy}, 422)


class SessionCollector:
    def collect(self) -> Iterator[Metric]:
        stats = app.state.session.stats()
        yield GaugeMetricFamily("asyncgert_runs", "Runs under way", stats.runs)
        for family, field, meaning in [
            (GaugeMetricFamily, "held", "Holders of the key"),
            (GaugeMetricFamily, "waiting", "Calls that the key holds up"),
            (CounterMetricFamily, "granted", "Grants of the key"),
            (CounterMetricFamily, "refused", "Calls that found its queue full"),
            (CounterMetricFamily, "waited", "Seconds for which it has held calls up"),
        ]:
            metric = family(f"asyncgert_key_{field}", meaning, labels=["key"])
            for name, key in stats.keys.items():
                metric.add_metric([name], getattr(key, field))
            yield metric


@app.get("/metrics")
async def metrics() -> Response:
    text = prometheus_client.generate_latest(SessionCollector())
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
