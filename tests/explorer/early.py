"""Scenarios that the first release accepted, and that use what is virtual now. Never edit one."""

import asyncio
import queue
import random
import threading
import time


async def threads_sleep_and_wait(device, log):
    items = queue.Queue()

    def produce():
        time.sleep(0.0001)
        log.append("put")
        items.put(1)

    def consume():
        log.append(f"waited {threading.Event().wait(0.0001)}")
        log.append(f"got {items.get(timeout=30)}")

    async def note():
        await asyncio.to_thread(time.sleep, 0.0001)
        log.append("noted")

    await asyncio.gather(asyncio.to_thread(produce), asyncio.to_thread(consume), note())


async def tasks_draw_and_read_the_time(device, log):
    async def task(name):
        start, _ = time.monotonic(), random.random()
        await asyncio.sleep(3600)
        thread = threading.Thread(target=log.append, args=[f"{name} {time.monotonic() - start < 3600}"])
        thread.start()
        thread.join()

    await asyncio.gather(*map(task, "abc"))
