import asyncio
import socket
import sqlite3
from contextlib import asynccontextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from tokenizers import Tokenizer

from examples.embedding_service import app as service
from tests.helpers import assert_nothing_left, cancel
from tests.models import minilm_path, oracle

TEXTS = [
    "A stream is a queue of work.",
    "事件把两条流排好顺序",
    "",
    "Robert'); drop table embeddings; -- 🙂",
    "long " * 200,
    *[f"Request number {number} waits for " + "the key " * number for number in range(15)],
]


def embed_with_onnxruntime(texts):
    """onnxruntime, one text at a time, so without any padding."""
    run, tokenizer = oracle(minilm_path()), Tokenizer.from_file(str(minilm_path("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    embeddings = {}
    for text in texts:
        ids = np.array([tokenizer.encode(text).ids])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = run(feeds)["last_hidden_state"][0].mean(axis=0)
        embeddings[text] = mean / np.linalg.norm(mean)
    return embeddings


class Observed(service.Statistics):
    """Lets the test wait for the server's runs to reach a point."""

    def __init__(self):
        super().__init__()
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()
        self.matmuls = 0

    def execute_start(self, execution):
        self.matmuls += execution.node.type == "MatMul"
        self.loop.call_soon_threadsafe(self.changed.set)

    def model_end(self, run, error):
        super().model_end(run, error)
        self.changed.set()

    async def until(self, condition):
        while not condition():
            self.changed.clear()
            await self.changed.wait()


@asynccontextmanager
async def serving():
    started = asyncio.Event()

    class Server(uvicorn.Server):
        async def startup(self, sockets=None):
            try:
                await super().startup(sockets)
            finally:
                started.set()

    server = Server(uvicorn.Config(service.app, log_level="error", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        await started.wait()
        try:
            async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            await task


async def test_concurrent_and_dropped_requests_agree_with_onnxruntime(tmp_path, monkeypatch):
    expected = embed_with_onnxruntime(TEXTS)
    monkeypatch.setenv("EMBEDDING_CACHE", str(tmp_path / "cache.db"))
    monkeypatch.setattr(service, "Statistics", Observed)

    async def check(texts):
        answer = (await client.post("/embed", json={"texts": texts})).raise_for_status().json()
        np.testing.assert_allclose(answer["embeddings"], [expected[text] for text in texts], atol=1e-4)
        return answer["cached"]

    async with asyncio.timeout(300), serving() as client:
        observed = service.app.state.statistics
        observed.matmuls = 0
        # These are dropped inside the model, or while they wait for its key.
        heavy = {"texts": [f"{number} {'word ' * 250}" for number in range(32)]}
        doomed = [asyncio.create_task(client.post("/embed", json=heavy)) for _ in range(4)]
        await observed.until(lambda: observed.matmuls and observed.runs["running"] == 4)
        others = [asyncio.create_task(check(TEXTS[start : start + 3])) for start in range(len(TEXTS))]
        for task in doomed:
            await cancel(task)
        await asyncio.gather(*others)
        await observed.until(lambda: observed.runs["running"] == 0)

        matmuls = observed.matmuls
        assert await check(TEXTS + TEXTS[:2]) == len(TEXTS)
        assert observed.matmuls == matmuls
        assert (await client.post("/embed", json={"texts": []})).status_code == 422
        statistics = (await client.get("/statistics")).json()
        assert statistics == {"running": 0, "answered": len(TEXTS) + 1, "dropped": 4, "failed": 0}
        assert_nothing_left(service.app.state.session)


@pytest.mark.parametrize(
    ("body", "content_type", "cause"),
    [
        (rb'{"texts": ["cut \ud83d"]}', "application/json", "unicode"),
        (b'{"texts": [NaN]}', "application/json", "valid string"),
        (b'{"texts": ["a"]}', "application/x-www-form-urlencoded", "Content-Type: application/json"),
    ],
)
async def test_a_bad_request_is_refused_with_its_cause(body, content_type, cause):
    transport = httpx.ASGITransport(service.app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        response = await client.post("/embed", content=body, headers={"Content-Type": content_type})
    assert response.status_code == 422
    assert cause in response.text


async def test_a_cache_that_is_no_database_is_named_and_left_alone(tmp_path, monkeypatch):
    minilm_path()
    notes = tmp_path / "notes.txt"
    notes.write_text("not a database")
    monkeypatch.setenv("EMBEDDING_CACHE", str(notes))
    with pytest.raises(sqlite3.DatabaseError, match=r"notes\.txt.*EMBEDDING_CACHE"):
        async with service.lifespan(service.app):
            pass
    assert notes.read_text() == "not a database"
