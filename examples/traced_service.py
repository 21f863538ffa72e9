"""Five requests that share a database and a device, traced.

python examples/traced_service.py run.html   # or run.json, for Perfetto
"""

import asyncio
import random
import sys
import time

import numpy as np

import asyncgert as ag

WIDTH = 200_000


async def query(user, table):
    await asyncio.sleep(random.Random(f"{table}{user}").uniform(0.03, 0.07))
    return np.full(WIDTH, user, "float32")


def featurize(profile, history):
    time.sleep(0.03)  # a library that blocks
    return profile + history


async def infer(device, streams, features):
    upload, compute, download = streams
    x, y = device.alloc(WIDTH, stream=upload), device.alloc(WIDTH, stream=compute)
    uploaded, computed = device.event("uploaded"), device.event("computed")
    scores = np.empty(WIDTH, "float32")
    upload.copy(features, x, name="upload")
    upload.record(uploaded)
    compute.wait(uploaded)
    compute.launch(np.negative, [x], [y], duration=38, name="MatMul")
    compute.launch(np.abs, [y], [y], duration=22, name="Softmax")
    compute.record(computed)
    download.wait(computed)
    download.copy(y, scores, name="download")
    x.record_stream(compute)
    y.record_stream(download)
    await asyncio.sleep(0.1)  # let other requests queue their work too
    await download.synchronize()
    device.free(x)
    device.free(y)
    return scores


async def open_streams(device):
    return [device.stream(name) for name in ("upload", "compute", "download")]


def build():
    g = ag.GraphBuilder("recommend")
    with g.init():
        streams = g.call(open_streams, g.device())
    user = g.feed("user")
    rows = [g.call(query, user, table, keys=["db"], name=table) for table in ("profile", "history")]
    features = g.call(featurize, *rows, name="featurize")
    return g.build({"scores": g.call(infer, g.device(), streams, features, name="infer")})


async def main():
    trace = ag.Trace()
    async with ag.Session(device=ag.Device(), limits={"db": 3}) as session:
        executor = await session.load(build())

        async def request(user):
            await asyncio.sleep(0.012 * user)
            await executor.run({"user": user}, trace=trace, label=f"request {user}")

        await asyncio.gather(*map(request, range(1, 6)))
    return trace


if __name__ == "__main__":
    trace = asyncio.run(main())
    print(trace.summary())
    for path in sys.argv[1:]:
        trace.save(path)
