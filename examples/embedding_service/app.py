"""The HTTP side. EMBEDDING_CACHE names the SQLite file."""

import asyncio
import os
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from huggingface_hub import hf_hub_download
from pydantic import StringConstraints

import asyncgert as ag
from examples.embedding_service import pipeline

MODEL = "Xenova/all-MiniLM-L6-v2"
Text = Annotated[str, StringConstraints(max_length=20_000)]


class Statistics(ag.Subscriber):
    def __init__(self) -> None:
        self.runs = Counter(running=0, answered=0, dropped=0, failed=0)

    def model_start(self, run: ag.RunInfo) -> None:
        if run.label == "request":
            self.runs["running"] += 1

    def model_end(self, run: ag.RunInfo, error: BaseException | None) -> None:
        if run.label == "request":
            is_dropped = isinstance(error, asyncio.CancelledError)
            self.runs["running"] -= 1
            self.runs["answered" if error is None else "dropped" if is_dropped else "failed"] += 1


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    model = ag.lower(ag.load_onnx(hf_hub_download(MODEL, "onnx/model.onnx")))
    app.state.statistics = Statistics()
    # More overlapping model runs than cores would only make each of them slower.
    async with ag.Session(
        limits={"model": os.cpu_count() or 1}, subscribers=[app.state.statistics]
    ) as session:
        const_data = {
            "model": await session.load(model),
            "tokenizer_path": hf_hub_download(MODEL, "tokenizer.json"),
            "cache_path": os.environ.get("EMBEDDING_CACHE", "embeddings.db"),
        }
        app.state.session = session
        try:
            app.state.executor = await session.load(pipeline.build(), const_data)
        except sqlite3.Error as error:
            error.add_note(f"The cache is {const_data['cache_path']}. Name another in EMBEDDING_CACHE.")
            raise
        yield


app = FastAPI(title="Embeddings", lifespan=lifespan)


@app.exception_handler(RequestValidationError)
async def refuse(request: Request, error: RequestValidationError) -> JSONResponse:
    # FastAPI's own answer repeats the input, and so fails on NaN or on half of a surrogate pair.
    detail = [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]
    remedy = 'Send {"texts": ["..."]} with the header Content-Type: application/json.'
    return JSONResponse({"detail": detail, "remedy": remedy}, 422)


@app.post("/embed", response_model=None)
async def embed(
    request: Request, texts: Annotated[list[Text], Body(embed=True, min_length=1, max_length=64)]
) -> dict | Response:
    async def cancel_when_client_leaves() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.cancel()

    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(cancel_when_client_leaves())
        try:
            return (await app.state.executor.run({"texts": texts}, label="request"))["answer"]
        finally:
            watcher.cancel()
    return Response(status_code=499)


@app.get("/statistics")
async def statistics() -> dict[str, int]:
    return app.state.statistics.runs
