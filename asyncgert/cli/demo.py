"""`asyncgert demo`: a small service that looks a user up and scores them with a model."""

import asyncio
from typing import Any

import numpy as np
from numpy.typing import NDArray

import asyncgert as ag
from asyncgert.cli import load_test
from asyncgert.cli.run import Concurrency, Requests
from asyncgert.cli.terminal import run_loop, say, stop

Array = NDArray[Any]
WIDTH, BRANCHES, CONNECTIONS = 64, 4, 8


def demo(requests: Requests = 500, concurrency: Concurrency = 32) -> None:
    """Serve concurrent requests with a built-in graph, and verify every answer."""
    wrong = run_loop(_serve(requests, concurrency))
    if wrong:
        stop(1, f"{wrong} of {requests} answers differ from plain NumPy's.")
    say(f"All {requests} answers equal plain NumPy's.", style="green")


def _network(weights: Array) -> ag.ComputeGraph:
    model = ag.ComputeGraph("scorer")
    x = model.input("x", "float32", ("batch", WIDTH))
    branches = [model.op("MatMul", model.op("Relu", model.op("MatMul", x, a)), b) for a, b in weights]
    model.output("scores", model.op("Concat", *branches, attrs={"axis": 1}))
    return model


def _row(user: int, table: str) -> Array:
    return np.random.default_rng([user, len(table)]).standard_normal(WIDTH, np.float32)


async def query(user: int, table: str) -> Array:
    await asyncio.sleep(0.001)  # a database's round trip
    return _row(user, table)


async def score(scorer: ag.Executor, rows: list[Array]) -> Array:
    return (await scorer.run({"x": np.stack(rows)}))["scores"]  # type: ignore[no-any-return]


async def _serve(requests: int, concurrency: int) -> int:
    weights = np.random.default_rng(0).standard_normal((BRANCHES, 2, WIDTH, WIDTH), np.float32) / 8
    tables = "profiles", "history"
    g = ag.GraphBuilder("recommend")
    user = g.feed("user")
    rows = [g.call(query, user, table, keys=["db"], name=table) for table in tables]
    graph = g.build({"scores": g.call(score, g.const_data("scorer"), rows, name="score")})
    say(f"{graph}\n\nThe key 'db' admits {CONNECTIONS} queries at once, over all requests.\n")
    answers: dict[int, Array] = {}

    async def request(user: int) -> None:
        answers[user] = (await executor.run({"user": user}, label=f"user {user}"))["scores"]

    async with ag.Session(limits={"db": CONNECTIONS}) as session:
        executor = await session.load(graph, {"scorer": await session.load(ag.lower(_network(weights)))})
        await load_test.send(request, requests, concurrency)

    def expected(user: int) -> Array:
        x = np.stack([_row(user, table) for table in tables])
        return np.hstack([np.maximum(x @ a, 0) @ b for a, b in weights])

    return sum(not np.allclose(answers[user], expected(user), atol=1e-4) for user in range(requests))
