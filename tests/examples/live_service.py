"""The example service in a process of its own, its stand-in LLM in this one, and a client of both."""

import asyncio
import functools
import json
import os
import re
import socket
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from examples.answer_service.pipeline import PASSAGES
from tests.models import minilm_path, oracle


@functools.cache
def _onnxruntime():
    tokenizer = Tokenizer.from_file(str(minilm_path("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return oracle(minilm_path()), tokenizer


@functools.cache
def embed_alone(text):
    run, tokenizer = _onnxruntime()
    ids = np.array([tokenizer.encode(text).ids])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    mean = run(feeds)["last_hidden_state"][0].mean(axis=0)
    return mean / np.linalg.norm(mean)


def check_answer(question, response):
    """It is whole, is for this question, and agrees with onnxruntime on one text at a time."""
    assert response.headers["Content-Type"].startswith("text/event-stream")
    *tokens, last = events_of(response.text)
    assert last == ("done", None) and {name for name, _ in tokens} == {"token"}
    text = "".join(token for _, token in tokens)
    asked, passage, relevance = re.fullmatch(r"(?s)(.*)\n(.*) \(relevance (.*)\)", text).groups()
    scores = {each: embed_alone(each) @ embed_alone(question) for each in PASSAGES}
    assert asked == question
    assert float(relevance) == pytest.approx(scores[passage], abs=2e-4)
    assert float(relevance) == pytest.approx(max(scores.values()), abs=2e-4)


def events_of(text):
    events = [re.fullmatch("event: (.*)\ndata: (.*)", each) for each in text.split("\n\n")[:-1]]
    return [(each[1], json.loads(each[2])) for each in events]


class Service:
    def __init__(self, process, http, log):
        self.process, self.http, self._log = process, http, log

    async def ask(self, question, tenant, stream=False):
        request = self.http.build_request(
            "POST", "/answer", json={"question": question}, headers={"X-Tenant": tenant}
        )
        return await self.http.send(request, stream=stream)

    async def metrics(self):
        """By names such as "runs" and "held llm"."""
        text = (await self.http.get("/metrics")).raise_for_status().text
        return {
            " ".join([re.sub("asyncgert_(key_)?", "", family.name), *sample.labels.values()]): sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
        }

    async def until(self, wanted):
        """Return the metrics, once they include these."""
        metrics = None
        try:
            async with asyncio.timeout(60):
                while not wanted.items() <= (metrics := await self.metrics()).items():
                    pass
        except TimeoutError:
            pytest.fail(f"the metrics never had {wanted}: {metrics}")
        return metrics

    async def check_clean_exit(self):
        log = (await asyncio.wait_for(self._log, 60)).decode()
        await self.process.wait()
        assert "Application shutdown complete" in log, log
        assert all(line.startswith("INFO:") for line in log.splitlines()), log


@asynccontextmanager
async def serving(app):
    """Yield its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


@asynccontextmanager
async def live_service(stand_in):
    minilm_path(), minilm_path("tokenizer.json")
    async with serving(stand_in.app) as llm_url:
        process = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "examples.answer_service", "--port=0"],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"LLM_URL": llm_url, "HF_HUB_OFFLINE": "1"},
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            log = ""
            while not (url := re.search(r"running on (http://127\.0\.0\.1:\d+)", log)):
                line = await process.stderr.readline()
                assert line, log
                log += line.decode()
            rest = asyncio.create_task(process.stderr.read())
            limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
            async with httpx.AsyncClient(base_url=url[1], timeout=60, limits=limits, trust_env=False) as http:
                yield Service(process, http, rest)
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()
