import asyncio

import aiosqlite
import httpx

from examples.crawl_and_index import with_graph
from examples.crawl_and_index.site import Site


async def index_site(crawl, site: Site, pages: range) -> tuple[list[int], dict[str, int]]:
    """The number of words on each page, and how often each word occurs."""
    async with (
        site.serving() as url,
        httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as client,
        aiosqlite.connect(":memory:") as db,
    ):
        await db.execute("create table words (word text primary key, count integer)")
        per_page = await crawl(client, db, pages)
        return per_page, dict(await db.execute_fetchall("select * from words order by count desc, word"))


if __name__ == "__main__":
    site = Site()
    per_page, counts = asyncio.run(index_site(with_graph.crawl, site, range(100)))
    print(f"{len(per_page)} pages, {per_page.count(0)} of them broken, in {site.requests.total()} requests")
    print(f"At most {site.most_open_requests} requests were open at once.")
    print(counts)
