"""`asyncgert demo`: a small service that scores users on four streams, and then the same with a race."""

import asyncio
from pathlib import Path

import numpy as np

import asyncgert as ag
from asyncgert.cli import load_test
from asyncgert.cli.options import Concurrency, Requests
from asyncgert.cli.run import report_findings
from asyncgert.cli.terminal import run_loop, say, stop
from asyncgert.cli.trace import TraceFile, tracing_to
from asyncgert.lowering import mutation
from asyncgert.ops.spec import Array

WIDTH, STREAMS, CONNECTIONS = 256, 4, 8
TABLES = "profiles", "history"


def demo(requests: Requests = 32, concurrency: Concurrency = 8, trace: TraceFile = None) -> None:
    """Serve concurrent requests with a built-in network on four streams, then find a race planted in it."""
    weights = np.random.default_rng(0).standard_normal((STREAMS, 2, WIDTH, WIDTH), np.float32) / 16
    scorer = ag.lower(_network(weights), placement="device", streams=STREAMS)
    waits = mutation.waits(scorer)
    say(
        f"Each request makes {len(TABLES)} queries under the key 'db', which admits {CONNECTIONS} at once.\n"
        f"A network of {STREAMS} branches scores the rows, lowered to {len(scorer.nodes)} kernels on "
        f"{STREAMS} streams with {len(waits)} event waits.\n"
    )
    device = ag.Device(check=True)
    with tracing_to(trace) as recording:
        answers = run_loop(_serve(scorer, device, recording, requests, concurrency))
    wrong = sum(not np.allclose(answers[user], _expected(user, weights), atol=1e-4) for user in answers)
    if wrong:
        stop(1, f"{wrong} of {requests} answers differ from plain NumPy's.")
    say(f"All {requests} answers equal plain NumPy's.", style="green")
    report_findings(device)

    say(f"\nNow the same network without one of its waits, {waits[-1].name}:\n")
    findings = run_loop(_check(mutation.without(scorer, waits[-1])))
    if not findings:
        stop(1, "The checker missed the race.")
    say(str(findings[0]), style="yellow")
    say(f"\nThat race was planted on purpose. Next:\n{_next_steps(trace)}")


def _next_steps(trace: Path | None) -> str:
    if trace is None:
        look = "run `asyncgert demo --trace demo.html`, and open the page"
    elif trace.suffix.lower() == ".html":
        look = f"open {trace} in a browser"
    else:
        look = f"run `asyncgert trace {trace}`"
    return (
        f"  To see what waited for what, {look}.\n"
        "  Try `asyncgert run MODEL.onnx` on a model, or `asyncgert check SCRIPT.py` on PyTorch code.\n"
        "  To build a graph of your own coroutines, start from the example in the README."
    )


def _network(weights: Array) -> ag.ComputeGraph:
    model = ag.ComputeGraph("scorer")
    x = model.input("x", "float32", ("batch", WIDTH))
    branches = []
    for number, (first, second) in enumerate(weights):
        hidden = model.op("Relu", model.op("MatMul", x, first, name=f"in{number}"), name=f"relu{number}")
        branches.append(model.op("MatMul", hidden, second, name=f"out{number}"))
    model.output("scores", model.op("Concat", *branches, name="join", attrs={"axis": 1}))
    return model


def _row(user: int, table: str) -> Array:
    return np.random.default_rng([user, len(table)]).standard_normal(WIDTH, np.float32)


def _expected(user: int, weights: Array) -> Array:
    x = np.stack([_row(user, table) for table in TABLES])
    return np.hstack([np.maximum(x @ first, 0) @ second for first, second in weights])


async def query(user: int, table: str) -> Array:
    await asyncio.sleep(0.001)  # a database's round trip
    return _row(user, table)


async def score(scorer: ag.Executor, rows: list[Array]) -> Array:
    return (await scorer.run({"x": np.stack(rows)}))["scores"]  # type: ignore[no-any-return]


async def _serve(
    scorer: ag.ExecuteGraph, device: ag.Device, trace: ag.Trace | None, requests: int, concurrency: int
) -> dict[int, Array]:
    g = ag.GraphBuilder("recommend")
    user = g.feed("user")
    rows = [g.call(query, user, table, keys=["db"], name=table) for table in TABLES]
    graph = g.build({"scores": g.call(score, g.const_data("scorer"), rows, name="score")})
    answers: dict[int, Array] = {}

    async def request(user: int) -> None:
        answers[user] = (await executor.run({"user": user}, label=f"user {user}", trace=trace))["scores"]

    async with ag.Session(device=device, limits={"db": CONNECTIONS}) as session:
        executor = await session.load(graph, {"scorer": await session.load(scorer)})
        await load_test.send(request, requests, concurrency)
    return answers


async def _check(scorer: ag.ExecuteGraph) -> list[ag.Finding]:
    device = ag.Device(check=True)
    async with ag.Session(device=device) as session:
        await session.run(scorer, {"x": np.ones((1, WIDTH), np.float32)})
    return list(device.findings)
