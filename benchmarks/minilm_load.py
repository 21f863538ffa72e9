"""Clients for `minilm_servers.py`, and the figures of batching."""

import asyncio
import json
import random
import re
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import psutil

from benchmarks.harness import Figure, interleave, ratio
from tests.examples.live_service import embed_alone

CLIENTS = 64
WORDS = ["how", "does", "a", "stream", "wait", "for", "the", "other", "event", "key", "queue", "work"]
ROUTES = {
    "ours": ("asyncgert", "batched"),
    "ours, unbatched": ("asyncgert", "unbatched"),
    "asyncio": ("asyncio", "batched"),
    "asyncio, unbatched": ("asyncio", "unbatched"),
    "LitServe": ("LitServe", "batched"),
}


class Server:
    def __init__(self, port: int, processes: list[psutil.Process]) -> None:
        self.port, self.processes = port, processes

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)

    def suspend(self) -> None:
        for process in self.processes:
            process.suspend()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """A server runs only in its turn, since one that polls while idle would slow the others."""
        for process in self.processes:
            process.resume()
        try:
            yield
        finally:
            self.suspend()


@contextmanager
def started(name: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.minilm_servers", name, str(port)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as main:
        try:
            while not any(
                each.laddr.port == port and each.status == "LISTEN" for each in main.net_connections()
            ):
                assert main.poll() is None, f"the {name} server did not start"
                time.sleep(0.1)
            server = Server(port, [main, *main.children(recursive=True)])
            server.suspend()
            yield server
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*main.children(recursive=True), main]:
                    process.kill()


async def send(port: int, requests: list[tuple[str, str]], clients: int) -> tuple[float, list[float]]:
    """The seconds for all, and for each. The client is bare, as httpx would cost as much as the model."""
    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(clients)]
    unsent, latencies, answers = iter(requests), [], []

    async def client(reader, writer):
        for route, text in unsent:
            body, sent = json.dumps({"text": text}), time.perf_counter()
            head = f"POST /{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
            writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            headers = await reader.readuntil(b"\r\n\r\n")
            assert headers.startswith(b"HTTP/1.1 200"), headers
            length = int(re.search(rb"(?i)content-length: (\d+)", headers)[1])
            answers.append((text, await reader.readexactly(length)))
            latencies.append(time.perf_counter() - sent)
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*[client(*each) for each in connections])
    seconds = time.perf_counter() - start
    for text, answer in answers:
        assert np.abs(json.loads(answer) - embed_alone(text)).max() < 1e-4
    return seconds, latencies


def queries(lengths: list[int]) -> list[str]:
    """A word is one token, and the tokenizer adds two."""
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=length - 2)) for length in lengths]


def under_load(servers: dict[str, Server], what: str, texts: list[str], rounds: int, target: float | None):
    cpu = {name: [] for name in ROUTES}

    def engine(name):
        server, route = servers[ROUTES[name][0]], ROUTES[name][1]

        def sample():
            before = server.cpu_seconds()
            with server.resumed():
                seconds, _ = asyncio.run(send(server.port, [(route, text) for text in texts], CLIENTS))
            cpu[name].append(server.cpu_seconds() - before)
            return seconds

        return sample

    samples = interleave({name: engine(name) for name in ROUTES}, rounds)
    yield Figure(f"{what}: requests a second", len(texts) / statistics.median(samples["ours"]), "")
    for label, over, under, at_least in [
        ("over unbatched", "ours", "ours, unbatched", target),
        ("asyncio's over its unbatched", "asyncio", "asyncio, unbatched", None),
        ("over asyncio's batches", "ours", "asyncio", None),
        ("over LitServe's", "ours", "LitServe", None),
    ]:
        yield Figure(f"{what}: requests, {label}", ratio(samples, under, over), at_least=at_least)
        yield Figure("    the same for a second of the server's CPU", ratio(cpu, under, over))


def when_idle(servers: dict[str, Server], texts: list[str]) -> Iterator[Figure]:
    """One request at a time. A server's two routes take turns request by request."""
    samples = {name: [] for name in ROUTES}
    for start in range(0, len(texts), 20):
        for server_name, server in servers.items():
            names = [name for name in ROUTES if ROUTES[name][0] == server_name]
            turns = [
                (name, text)
                for index, text in enumerate(texts[start : start + 20])
                for name in (names if index % 2 else reversed(names))
            ]
            with server.resumed():
                _, latencies = asyncio.run(
                    send(server.port, [(ROUTES[name][1], text) for name, text in turns], 1)
                )
            for (name, _), latency in zip(turns, latencies, strict=True):
                samples[name].append(latency)
    yield Figure("an idle request", 1000 * statistics.median(samples["ours"]), "ms")
    yield Figure(
        "an idle request: time over unbatched", ratio(samples, "ours", "ours, unbatched"), at_most=1.05
    )
    yield Figure(
        "an idle request: asyncio's over its unbatched", ratio(samples, "asyncio", "asyncio, unbatched")
    )
    yield Figure("an idle request: time over asyncio's batches", ratio(samples, "ours", "asyncio"))
    yield Figure("an idle request: time over LitServe's", ratio(samples, "ours", "LitServe"))


def figures() -> Iterator[Figure]:
    rng = random.Random(0)
    short = queries([rng.randint(6, 10) for _ in range(4 * CLIENTS)])
    mixed = queries([round(4 * 16 ** rng.random()) for _ in range(2 * CLIENTS)])
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(name)) for name in ("asyncgert", "asyncio", "LitServe")}
        yield from under_load(servers, "MiniLM, 6 to 10 tokens", short, rounds=4, target=2)
        yield from when_idle(servers, short[:200])
        yield from under_load(servers, "MiniLM, 4 to 64 tokens", mixed, rounds=2, target=None)
