import httpx
import pytest

from examples.crawl_and_index import steps, with_asyncio, with_graph
from examples.crawl_and_index.__main__ import index_site
from examples.crawl_and_index.site import Site, is_broken

PAGES = range(30)


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(steps, "BACKOFF", 0)


async def serially(client, db, pages):
    async def fetch(page):
        for _ in range(steps.ATTEMPTS):
            try:
                return await steps.fetch(client, page)
            except httpx.HTTPError:
                continue
        return ""

    return [await steps.count_words(db, (await fetch(page)).split()) for page in pages]


@pytest.mark.parametrize("way", [with_graph, with_asyncio])
async def test_the_result_equals_a_serial_runs(way):
    site, serial_site = Site(), Site()
    per_page, counts = await index_site(way.crawl, site, PAGES)
    assert (per_page, counts) == await index_site(serially, serial_site, PAGES)
    assert per_page == [0 if is_broken(page) else 6 for page in PAGES]
    assert site.requests == serial_site.requests
    assert site.most_open_requests <= steps.CONNECTIONS


async def test_without_the_word_keys_counts_are_lost(monkeypatch):
    monkeypatch.setattr(with_graph, "word_keys", lambda words: [])
    per_page, counts = await index_site(with_graph.crawl, Site(), PAGES)
    assert sum(counts.values()) < sum(per_page)
