import asyncio
import weakref
from contextlib import AsyncExitStack

import httpx

from examples.crawl_and_index import steps


async def crawl(client, db, pages):
    connections, in_flight = asyncio.Semaphore(steps.CONNECTIONS), asyncio.Semaphore(steps.PAGES_IN_FLIGHT)
    locks = weakref.WeakValueDictionary()

    async def fetch(page):
        for attempt in range(steps.ATTEMPTS):
            if attempt:
                await asyncio.sleep(steps.BACKOFF * 2 ** (attempt - 1))
            try:
                async with connections, asyncio.timeout(steps.TIMEOUT):
                    return await steps.fetch(client, page)
            except (httpx.HTTPError, TimeoutError):
                continue
        return ""

    async def index(page):
        async with in_flight, AsyncExitStack() as held:
            words = (await fetch(page)).split()
            for word in sorted(set(words)):  # in one order, or two pages could deadlock
                await held.enter_async_context(locks.setdefault(word, asyncio.Lock()))
            return await steps.count_words(db, words)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(index(page)) for page in pages]
    return [task.result() for task in tasks]
