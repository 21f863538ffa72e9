"""MiniLM over HTTP, three times: `python -m benchmarks.minilm_servers asyncgert|asyncio|LitServe PORT`.

Each takes {"text": ...} and answers with the vector. Each runs one batch at a time, on one thread of
onnxruntime, and uses the example service's tokenizer and pooling. None pads: texts of one length go together.
"""

import asyncio
import sys
from collections import defaultdict
from contextlib import asynccontextmanager

import litserve
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import asyncgert as ag
from examples.answer_service import minilm, pipeline
from tests import models

BATCH = 64  # of any lengths; the example takes 32 of one length


@asynccontextmanager
async def with_asyncgert():
    async with ag.Session(limits=pipeline.LIMITS) as session:
        model = await minilm.MiniLM.load(session, threads=1)

        async def embed_alone(tokens):
            return (await model.embed([tokens]))[0]

        def unbatched(g, model, text):
            return g.call(embed_alone, g.call(model.tokenize, text), keys=["model"])

        async def route(nodes):
            g = ag.GraphBuilder()
            executor = await session.load(g.build({"vector": nodes(g, model, g.feed("text"))}))

            async def embed(text):
                return (await executor.run({"text": text}))["vector"]

            return embed

        yield {"batched": await route(pipeline.embedding), "unbatched": await route(unbatched)}


def plain_model():
    """A function from texts to their vectors."""
    run, tokenizer = models.oracle(models.minilm_path()), minilm.load_tokenizer()

    def embed(texts):
        by_length, vectors = defaultdict(dict), {}
        for index, text in enumerate(texts):
            tokens = tokenizer.encode(text).ids
            by_length[len(tokens)][index] = tokens
        for group in by_length.values():
            vectors.update(
                zip(group, minilm.mean_pool(run(minilm.feeds_for([*group.values()]))), strict=True)
            )
        return [vectors[index] for index in range(len(texts))]

    return embed


@asynccontextmanager
async def with_asyncio():
    embed, queue, lock = plain_model(), asyncio.Queue(), asyncio.Lock()

    async def serve_batches():
        while True:
            batch = [await queue.get()]
            batch += [queue.get_nowait() for _ in range(min(queue.qsize(), BATCH - 1))]
            texts, futures = zip(*batch, strict=True)
            for future, vector in zip(futures, await asyncio.to_thread(embed, texts), strict=True):
                future.set_result(vector)

    async def batched(text):
        queue.put_nowait((text, future := asyncio.get_running_loop().create_future()))
        return await future

    async def unbatched(text):
        async with lock:
            return (await asyncio.to_thread(embed, [text]))[0]

    task = asyncio.create_task(serve_batches())
    try:
        yield {"batched": batched, "unbatched": unbatched}
    finally:
        task.cancel()


def serve(routes, port: int) -> None:
    @asynccontextmanager
    async def lifespan(app):
        async with routes() as app.state.routes:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/{route}")
    async def answer(route: str, request: Request):
        return JSONResponse((await app.state.routes[route]((await request.json())["text"])).tolist())

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="error")


class WithLitServe(litserve.LitAPI):
    def setup(self, device):
        self.embed = plain_model()

    def decode_request(self, request):
        return request["text"]

    def predict(self, texts):
        return self.embed(texts)

    def encode_response(self, vector):
        return vector.tolist()


def serve_with_litserve(port: int) -> None:
    """With no batch_timeout it takes what is queued, as the others do. It has no telemetry to turn off."""
    api = WithLitServe(max_batch_size=BATCH, batch_timeout=0, api_path="/batched")
    server = litserve.LitServer(api, accelerator="cpu")
    server.run(host="127.0.0.1", port=port, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    name, port = sys.argv[1], int(sys.argv[2])
    if name == "LitServe":
        serve_with_litserve(port)
    else:
        serve({"asyncgert": with_asyncgert, "asyncio": with_asyncio}[name], port)
