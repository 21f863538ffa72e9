"""The example service under overload, then Ctrl-C: `python -m tests.soak.service REQUESTS`."""

import asyncio
import os
import random
import signal
import socket
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import httpx
import numpy as np

from tests.examples.test_embedding_service import embed_with_onnxruntime

CLIENTS = 200


async def overload(url, count, interrupt):
    """Send `count` requests, drop a fifth of them, and interrupt the server while the last are under way."""
    rng, outcomes, answers = random.Random(0), Counter(), {}
    numbers = iter(range(count))

    async def client():
        for number in numbers:
            text = f"text {rng.randrange(count // 2)} " + "word " * (number % 7)
            if number == count - 1:
                interrupt()
            try:
                async with asyncio.timeout(rng.random() / 5 if rng.random() < 0.2 else 300):
                    response = await http.post("/embed", json={"texts": [text]})
            except TimeoutError:
                outcomes["dropped"] += 1
            except httpx.TransportError:
                outcomes["refused"] += 1
            else:
                answers[text] = response.raise_for_status().json()["embeddings"][0]
                outcomes["answered"] += 1

    limits = httpx.Limits(max_connections=CLIENTS, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=300, limits=limits, trust_env=False) as http:
        await http.get("/statistics")  # answered once the model is loaded
        await asyncio.gather(*[client() for _ in range(CLIENTS)])
    return outcomes, answers


async def main(count, cache):
    with socket.create_server(("127.0.0.1", 0), backlog=2 * CLIENTS) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "uvicorn", "examples.embedding_service.app:app"],
            *["--fd", str(listener.fileno()), "--no-access-log"],
            pass_fds=[listener.fileno()],
            env=os.environ | {"EMBEDDING_CACHE": str(cache)},
            stderr=asyncio.subprocess.PIPE,
        )
    try:
        log = asyncio.create_task(server.stderr.read())
        outcomes, answers = await overload(url, count, lambda: server.send_signal(signal.SIGINT))
        text = (await asyncio.wait_for(log, 300)).decode()
        assert await server.wait() == 0, text
    finally:
        if server.returncode is None:
            server.kill()
    assert "Application shutdown complete" in text and "Traceback" not in text, text
    assert outcomes["refused"] <= CLIENTS

    with closing(sqlite3.connect(cache)) as db:
        cached = {
            text: np.frombuffer(blob, np.float32) for text, blob in db.execute("select * from embeddings")
        }
    assert answers.keys() <= cached.keys()
    expected = embed_with_onnxruntime(cached)
    for text, vector in [*answers.items(), *cached.items()]:
        np.testing.assert_allclose(vector, expected[text], atol=1e-4)
    print(f"{dict(outcomes)}; all answers and {len(cached)} cached rows are right; Ctrl-C ended it cleanly")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(int(sys.argv[1]), Path(folder, "cache.db")))
