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
        feeds = padded(texts)
        return mean_pool(feeds, (await self.executor.run(feeds))["last_hidden_state"])


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    # The file asks for 128 tokens exactly, which cuts long texts and wastes work on short ones.
    tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.no_padding()
    return tokenizer


def padded(texts: list[list[int]]) -> dict[str, np.ndarray]:
    longest = max(map(len, texts))
    ids = np.array([text + [0] * (longest - len(text)) for text in texts])
    mask = np.array([[1] * len(text) + [0] * (longest - len(text)) for text in texts])
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def mean_pool(feeds: dict[str, np.ndarray], hidden: np.ndarray) -> np.ndarray:
    sums = np.einsum("bt,btd->bd", feeds["attention_mask"].astype(np.float32), hidden)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)
