"""The example service under overload, then SIGTERM: `python -m tests.soak.service REQUESTS`."""

import asyncio
import random
import signal
import sys
from collections import Counter

import httpx

from examples.answer_service.stand_in import StandIn
from tests.examples.live_service import check_answer, live_service

CLIENTS = 100


async def overload(service, count):
    """Send `count` requests, drop a fifth of them, and stop the server while the last are under way."""
    rng, outcomes, answers = random.Random(0), Counter(), []
    numbers = iter(range(count))

    async def client():
        for number in numbers:
            question = f"question {number} " + "about a key " * (number % 7)
            if number == count - 1:
                service.process.send_signal(signal.SIGTERM)
            try:
                async with asyncio.timeout(rng.random() * 2 if rng.random() < 0.2 else 300):
                    response = await service.ask(question, f"tenant {int(rng.expovariate(0.1))}")
            except TimeoutError:
                outcomes["dropped"] += 1
            except httpx.ConnectError:
                assert number >= count - CLIENTS
                outcomes["too late"] += 1
            else:
                outcomes[response.status_code] += 1
                if response.status_code == 503:
                    await asyncio.sleep(rng.random() * int(response.headers["Retry-After"]))
                else:
                    answers.append((question, response.raise_for_status()))

    await asyncio.gather(*[client() for _ in range(CLIENTS)])
    return outcomes, answers


async def main(count):
    llm = StandIn()
    async with live_service(llm) as service:
        outcomes, answers = await overload(service, count)
        assert outcomes[200] and outcomes[503] and outcomes["dropped"], outcomes
        assert llm.refused == 0
        for question, response in answers:
            check_answer(question, response)
        await service.check_clean_exit()
    print(f"{dict(outcomes)}; all answers are right, the LLM refused none, and SIGTERM ended it cleanly")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1])))
