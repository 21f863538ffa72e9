"""The work itself, shared by both ways of running it."""

import aiosqlite
import httpx

CONNECTIONS, PAGES_IN_FLIGHT, ATTEMPTS, BACKOFF, TIMEOUT = 4, 16, 3, 0.01, 30


async def fetch(client: httpx.AsyncClient, page: int) -> str:
    return (await client.get(f"/{page}")).raise_for_status().text


async def count_words(db: aiosqlite.Connection, words: list[str]) -> int:
    """Reads and then writes, so two pages that share a word must not be here at once."""
    for word in words:
        rows = await db.execute_fetchall("select count from words where word = ?", [word])
        await db.execute("insert or replace into words values (?, ?)", [word, rows[0][0] + 1 if rows else 1])
    return len(words)
