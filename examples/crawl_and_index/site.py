"""A flaky web site on the loopback address."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

WORDS = ["stream", "event", "kernel", "graph", "key", "queue", "wait", "signal", "buffer", "thread", "loop"]


def text_of(page: int) -> str:
    return " ".join(random.Random(page).choices(WORDS, k=6))


def is_broken(page: int) -> bool:
    return page % 10 == 9


class Site:
    """Broken pages always fail. Of the others, one in three fails once, and one in three fails twice."""

    def __init__(self) -> None:
        self.requests: Counter[int] = Counter()
        self.open_requests = self.most_open_requests = 0

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        async with await asyncio.start_server(self._answer, "127.0.0.1", 0) as server:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.open_requests += 1
        self.most_open_requests = max(self.most_open_requests, self.open_requests)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            page = int((await reader.readuntil(b"\r\n\r\n")).split()[1].lstrip(b"/"))
            self.requests[page] += 1
            failures_left = page % 3 - self.requests[page] + 1
            if failures_left != 2:  # or it just hangs up
                status, text = (503, "") if is_broken(page) or failures_left == 1 else (200, text_of(page))
                head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(text)}\r\nConnection: close\r\n\r\n"
                writer.write((head + text).encode())
        self.open_requests -= 1
        writer.close()
