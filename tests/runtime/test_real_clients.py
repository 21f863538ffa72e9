import asyncio

import aiosqlite
import fastapi
import httpx

import asyncgert as ag
from tests.helpers import run_once


async def test_aiosqlite_methods_are_kernels_as_they_are(tmp_path):
    g = ag.GraphBuilder()
    with g.init():
        db = g.call(aiosqlite.connect, tmp_path / "test.db")
        g.guard(db, aiosqlite.Connection.close)
        g.call(aiosqlite.Connection.execute, db, "create table seen (n)")
    insert = g.call(
        aiosqlite.Connection.execute, db, "insert into seen values (?)", [g.feed("n")], keys=["db"]
    )
    g.call(aiosqlite.Connection.commit, db, after=insert, keys=["db"])
    graph = g.build()
    async with ag.Session() as session:
        await asyncio.gather(*[session.run(graph, {"n": n}) for n in range(20)])

    async with aiosqlite.connect(tmp_path / "test.db") as db:
        g = ag.GraphBuilder()
        cursor = g.call(db.execute, "select sum(n) from seen where n >= ?", (g.feed("least"),))
        g.guard(cursor, aiosqlite.Cursor.close)
        graph = g.build({"row": g.call(aiosqlite.Cursor.fetchone, cursor)})
        assert await run_once(graph, {"least": 10}) == {"row": (145,)}


async def test_an_http_exception_reaches_fastapis_handler_even_beside_another_error():
    async def raises(error):
        try:
            await asyncio.sleep(0)
        finally:
            raise error

    app = fastapi.FastAPI()

    @app.get("/")
    async def lookup(both: bool):
        g = ag.GraphBuilder()
        for error in [fastapi.HTTPException(404), KeyError()][: 1 + both]:
            g.call(raises, error)
        return await run_once(g.build())

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as client:
        g = ag.GraphBuilder()
        responses = {str(both): g.call(client.get, "/", kwargs={"params": {"both": both}}) for both in (0, 1)}
        result = await run_once(g.build(responses))
    assert [response.status_code for response in result.values()] == [404, 404]
