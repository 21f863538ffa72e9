"""One request as a graph: look the texts up in the cache, and embed only those that are missing."""

import aiosqlite
import numpy as np
from tokenizers import Tokenizer

import asyncgert as ag

MAX_TOKENS = 256  # what the model was trained to take

Vectors = dict[str, np.ndarray]


def load_tokenizer(path: str) -> Tokenizer:
    tokenizer = Tokenizer.from_file(path)
    # The file asks for 128 tokens exactly, which cuts long texts and wastes work on short ones.
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.enable_padding()
    return tokenizer


@ag.kernel(keys=["cache"])
async def look_up(db: aiosqlite.Connection, texts: list[str]) -> tuple[Vectors, list[str]]:
    query = f"select text, vector from embeddings where text in ({','.join('?' * len(texts))})"
    found = {text: np.frombuffer(blob, np.float32) for text, blob in await db.execute_fetchall(query, texts)}
    return found, [text for text in dict.fromkeys(texts) if text not in found]


@ag.kernel(keys=["cache"])
async def remember(db: aiosqlite.Connection, vectors: Vectors) -> None:
    rows = [(text, vector.tobytes()) for text, vector in vectors.items()]
    await db.executemany("insert or replace into embeddings values (?, ?)", rows)


def tokenize(tokenizer: Tokenizer, texts: list[str]) -> dict[str, np.ndarray]:
    encodings = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([encoding.ids for encoding in encodings]),
        "attention_mask": np.array([encoding.attention_mask for encoding in encodings]),
        "token_type_ids": np.array([encoding.type_ids for encoding in encodings]),
    }


def mean_pool(texts: list[str], tokens: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> Vectors:
    sums = np.einsum("bt,btd->bd", tokens["attention_mask"].astype(np.float32), outputs["last_hidden_state"])
    return dict(zip(texts, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True))


async def answer(texts: list[str], cached: Vectors, fresh: Vectors) -> dict:
    vectors = cached | fresh
    return {"embeddings": [vectors[text].tolist() for text in texts], "cached": len(cached)}


def build() -> ag.ExecuteGraph:
    g = ag.GraphBuilder("embed")
    with g.init():
        tokenizer = g.call(load_tokenizer, g.const_data("tokenizer_path"))
        # Each statement commits by itself, so a dropped request leaves no transaction open.
        db = g.call(aiosqlite.connect, g.const_data("cache_path"), kwargs={"isolation_level": None})
        g.guard(db, aiosqlite.Connection.close)
        schema = "create table if not exists embeddings (text text primary key, vector blob)"
        g.call(aiosqlite.Connection.execute, db, schema)

    texts = g.feed("texts")
    cached, missing = g.call(look_up, db, texts, outputs=2)

    def embed() -> ag.ValueHolder[Vectors]:
        tokens = g.call(tokenize, tokenizer, missing)
        outputs = g.call(ag.Executor.run, g.const_data("model"), tokens, keys=["model"], name="minilm")
        vectors = g.call(mean_pool, missing, tokens, outputs, runs_on="compute")
        g.call(remember, db, vectors)
        return vectors

    fresh = g.cond(missing, embed, lambda: g.const({}))
    return g.build({"answer": g.call(answer, texts, cached, fresh)})
