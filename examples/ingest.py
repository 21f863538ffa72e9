"""Ingest 100,000 documents: `python -m examples.ingest FOLDER`. Kill it, and the same command resumes.

FOLDER gets `results.jsonl`, the cache, and `calls.log`, which has a line for each call that the API took.
"""

import argparse
import asyncio
import json
import random
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TextIO

import diskcache
from tqdm import tqdm

import asyncgert as ag

IN_FLIGHT = 64
LIMITS = {"api": ag.Limit(32, rate=5000, burst=50)}


async def documents(count: int) -> AsyncIterator[dict]:
    """Stands in for a database's cursor. One document in 500 is empty."""
    for start in range(0, count, 100):
        await asyncio.sleep(0.001)
        for number in range(start, min(start + 100, count)):
            yield {"number": number, "text": "word " * (number % 500)}


async def call_api(calls: TextIO, number: int, text: str) -> dict:
    """Stands in for an API that charges for each call. One connection in 100 fails."""
    if random.random() < 0.01:
        raise ConnectionError("the API is busy")
    print(number, file=calls, flush=True)
    await asyncio.sleep(0.002)
    return {"number": number, "words": len(text.split())} if text else {"number": number, "error": "no text"}


async def check(reply: dict) -> dict:
    """Errors are not cached. So a refusal is cached as a reply and raised here, and is paid for only once."""
    if "error" in reply:
        raise ValueError(f"the API refused it: {reply['error']}")
    return reply


def build(calls: TextIO, store: diskcache.Cache) -> ag.ExecuteGraph:
    g = ag.GraphBuilder("ingest")
    reply = g.call(
        call_api,
        calls,
        g.feed("number"),
        g.feed("text"),
        keys=["api"],
        timeout=30,
        retry=ag.Retry(6, on=(ConnectionError, TimeoutError), backoff=0.01, jitter=0.5),
        cache=ag.Cache(store, key=lambda calls, number, text: (number, text)),
    )
    return g.build({"row": g.call(check, reply)})


async def ingest(folder: Path, count: int) -> None:
    failed = 0
    with (
        diskcache.Cache(folder / "cache", eviction_policy="none") as store,
        open(folder / "calls.log", "a") as calls,
        open(folder / "results.jsonl", "w") as rows,
        tqdm(total=count, unit=" documents") as bar,
    ):
        async with ag.Session(limits=LIMITS) as session:
            executor = await session.load(build(calls, store))
            async with executor.each(documents(count), IN_FLIGHT, return_exceptions=True) as results:
                async for feeds, outputs in results:
                    if isinstance(outputs, Exception):
                        outputs = {"row": {"number": feeds["number"], "error": str(outputs)}}
                        bar.set_postfix(failed=(failed := failed + 1), refresh=False)
                    print(json.dumps(outputs["row"]), file=rows)
                    bar.update()
    print(f"{count - failed:,} ingested and {failed:,} failed; see {rows.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=100_000)
    arguments = parser.parse_args()
    asyncio.run(ingest(arguments.folder, arguments.count))
