"""MiniLM, which turns a text into a vector."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import asyncgert as ag

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256  # what the model was trained to take


class MiniLM:
    def __init__(self, executor: ag.Executor) -> None:
        self.executor, self.tokenizer = executor, load_tokenizer()

    @classmethod
    async def load(cls, session: ag.Session, threads: int | None = None) -> "MiniLM":
        model = ag.load_onnx(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
        return cls(await session.load(ag.lower(model, backend="onnxruntime", threads=threads)))

    async def tokenize(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    async def embed(self, texts: list[list[int]]) -> np.ndarray:
        """The texts must be of one length."""
        return mean_pool(await self.executor.run(feeds_for(texts)))


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # The file asks for 128 tokens exactly, which cuts long texts and wastes work on short ones.
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.no_padding()
    return tokenizer


def feeds_for(texts: list[list[int]]) -> dict[str, np.ndarray]:
    ids = np.array(texts)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def mean_pool(outputs: dict[str, np.ndarray]) -> np.ndarray:
    sums = outputs["last_hidden_state"].sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
