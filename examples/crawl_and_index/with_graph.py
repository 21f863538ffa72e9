import httpx

import asyncgert as ag
from examples.crawl_and_index import steps


async def crawl(client, db, pages):
    g = ag.GraphBuilder("crawl")
    retry = ag.Retry(steps.ATTEMPTS, (httpx.HTTPError, TimeoutError), steps.BACKOFF)

    def index(page):
        text = g.call(
            steps.fetch,
            client,
            page,
            keys=["http"],
            timeout=steps.TIMEOUT,
            retry=retry,
            fallback=lambda *_: "",
        )
        words = g.call(str.split, text, runs_on="loop")
        return g.call(steps.count_words, db, words, keys=[g.call(word_keys, words)])

    graph = g.build({"words": g.map(index, g.feed("pages"), limit=steps.PAGES_IN_FLIGHT)})
    async with ag.Session(limits={"http": steps.CONNECTIONS}) as session:
        return (await session.run(graph, {"pages": pages}))["words"]


async def word_keys(words):
    return [f"word:{word}" for word in words]
