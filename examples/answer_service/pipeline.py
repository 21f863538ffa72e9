"""One request as a graph: embed the question, find the nearest passage, and stream the LLM's answer."""

import json
from collections.abc import AsyncIterator

import httpx
import numpy as np

import asyncgert as ag
from examples.answer_service.minilm import MiniLM

PASSAGES = [
    "A stream is a queue of work on a device.",
    "An event orders one stream after another.",
    "A key limits how many kernels use a resource at once.",
    "A batch merges the calls of many requests into one.",
    "A trace shows who waited for whom.",
]

LIMITS = {
    "model": ag.Limit(1, max_waiting=256),
    "length:*": ag.Limit(None),
    "tenant:*": ag.Limit(2, max_waiting=4),
    # The calls under way may all reach the LLM at once, so holders plus burst must fit in its own burst.
    "llm": ag.Limit(8, rate=20, burst=4, max_waiting=24),
}


async def length_key(tokens: list[int]) -> str:
    """Only calls with equal keys share a batch, so none is padded. On a CPU that would undo the gain."""
    return f"length:{len(tokens)}"


def embedding(g: ag.GraphBuilder, minilm: MiniLM, text: ag.ValueHolder[str]) -> ag.ValueHolder:
    tokens = g.call(minilm.tokenize, text)
    return g.call(minilm.embed, tokens, batch=ag.Batch(32), keys=["model", g.call(length_key, tokens)])


async def write_prompt(question: str, vector: np.ndarray, index: list[np.ndarray]) -> str:
    relevance, passage = max(zip(np.dot(index, vector), PASSAGES, strict=True))
    return f"{question}\n{passage} (relevance {relevance:.4f})"


async def ask_llm(llm: httpx.AsyncClient, prompt: str) -> AsyncIterator[str]:
    async with llm.stream("POST", "/generate", json={"prompt": prompt}) as response:
        async for line in response.raise_for_status().aiter_lines():
            yield json.loads(line)


def build(minilm: MiniLM, llm: httpx.AsyncClient) -> ag.ExecuteGraph:
    g = ag.GraphBuilder("answer")
    with g.init():
        index = g.map(lambda passage: embedding(g, minilm, passage), g.const(PASSAGES))

    question, tenant = g.feed("question"), g.feed("tenant")
    prompt = g.call(write_prompt, question, embedding(g, minilm, question), index)
    keys = [g.format("tenant:{}", tenant), "llm"]
    return g.build({"token": g.produce(ask_llm, llm, prompt, keys=keys, max_pause=30)})
