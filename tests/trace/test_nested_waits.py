import re

import asyncgert as ag
from tests.helpers import settle


async def test_the_summary_names_a_key_that_is_taken_under_another():
    async def fetch(page):
        async with ag.current_session().critical_section("rate"):
            await settle(200)

    g, trace = ag.GraphBuilder("crawl"), ag.Trace()
    g.map(lambda page: g.call(fetch, page, keys=["http"]), range(24))
    async with ag.Session(limits={"http": 4}, trace=trace) as session:
        await session.run(g.build())
    assert re.search(r"Holders of 'http' waited .* for 'rate'", trace.summary())
    assert re.search(r"The \d+ of 'fetch' take", trace.summary())
