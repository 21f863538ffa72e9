"""A stand-in for an LLM's API. It echoes the prompt word by word, and refuses whoever exceeds its rate."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, FastAPI, Response
from fastapi.responses import StreamingResponse


class StandIn:
    def __init__(self, rate: float = 20, burst: float = 16) -> None:
        self.rate, self.burst = rate, burst
        self.level, self.level_at = burst, time.monotonic()
        self.accepted = self.refused = 0
        self.app = FastAPI(title="Not an LLM")
        self.app.post("/generate")(self.generate)

    async def generate(self, prompt: Annotated[str, Body(embed=True)]) -> Response:
        now = time.monotonic()
        self.level, self.level_at = min(self.burst, self.level + (now - self.level_at) * self.rate), now
        if self.level < 1:
            self.refused += 1
            return Response(f"Over {self.rate:g} requests a second.", 429)
        self.level -= 1
        self.accepted += 1
        return StreamingResponse(self.tokens(prompt), media_type="application/jsonl")

    async def tokens(self, prompt: str) -> AsyncIterator[str]:
        for word in re.findall(r"\S+\s*", prompt):
            yield json.dumps(word) + "\n"
            await self.think()

    async def think(self) -> None:
        await asyncio.sleep(0.01)


app = StandIn().app
