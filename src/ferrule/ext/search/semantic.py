"""Rank tools by meaning, with a small embedding model. This needs the `semantic` extra."""

from collections.abc import Sequence
from contextlib import closing
from functools import cache
from hashlib import sha256
from typing import Any

import numpy
import onnxruntime
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer, Truncation

from ferrule.core.tool import Tool
from ferrule.system.disk import user_folder
from ferrule.system.sql import SqliteConnection

MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHTS = "onnx/model.onnx"
MAX_TOKENS = 256
LEXICAL_SHARE = 0.2
"""The best lexical match has this much added to its cosine similarity, which is at most 1."""


class SemanticIndex:
    """A SemanticIndex holds an embedding of each tool's name and description."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        texts = [f"{tool.name.replace('_', ' ')}: {tool.description}" for tool in tools]
        self._vectors = numpy.stack(_cached_vectors(texts))

    def blend(self, query: str, lexical: list[float]) -> list[float]:
        """Return each tool's similarity to the query, raised by a share of its lexical score."""
        similarities = self._vectors @ _embed(query)
        lexical_shares = numpy.array(lexical) / (max(lexical) or 1)
        scores: list[float] = (similarities + LEXICAL_SHARE * lexical_shares).tolist()
        return scores


def _cached_vectors(texts: list[str]) -> list[Any]:
    """Return the embedding of each text, computing only those that are not in the cache file."""
    _model()  # If the model cannot be loaded, fail now and not at the first query.
    keys = [sha256(f"{MODEL}/{WEIGHTS}\n{text}".encode()).digest() for text in texts]
    with closing(SqliteConnection(user_folder("cache") / "vectors-1.sqlite")) as store:
        store.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
        query = "SELECT key, vector FROM vectors WHERE key = ?"
        known: dict[bytes, bytes] = {}
        for key in keys:
            known.update(store.execute(query, [key]))
        new = {key: _embed(text).tobytes() for key, text in zip(keys, texts, strict=True) if key not in known}
        with store.transaction():
            for row in new.items():
                store.execute("INSERT OR REPLACE INTO vectors VALUES (?, ?)", row)
    known |= new
    return [numpy.frombuffer(known[key], numpy.float32) for key in keys]


def _embed(text: str) -> Any:
    tokenizer, session = _model()
    encoding = tokenizer.encode(text, padding=None, truncation=Truncation(MAX_TOKENS))
    ids = numpy.array([encoding.ids], numpy.int64)
    inputs = {
        "input_ids": ids,
        "attention_mask": numpy.ones_like(ids),
        "token_type_ids": numpy.zeros_like(ids),
    }
    token_vectors = session.run(None, inputs)[0][0]
    vector = token_vectors.mean(axis=0)
    return vector / numpy.linalg.norm(vector)


@cache
def _model() -> tuple[Any, Any]:
    tokenizer = Tokenizer.from_file(_file("tokenizer.json")).compile()
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Tools need the cores too.
    return tokenizer, onnxruntime.InferenceSession(_file(WEIGHTS), options, ["CPUExecutionProvider"])


def _file(name: str) -> str:
    cached = try_to_load_from_cache(MODEL, name)
    return cached if isinstance(cached, str) else hf_hub_download(MODEL, name)
