"""Embedding texts with a Hugging Face model. Each text is embedded whole, and only once."""

import hashlib
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pooch
import torch
from filelock import FileLock
from rich.console import Console
from rich.progress import track

from opecast.utilities.errors import InputError, import_extra
from opecast.utilities.fingerprint import compute_digest
from opecast.utilities.hardware import has_fast_bf16

CACHE_FORMAT = 1
# Attention's cost grows with the square of the window, so long-context models are limited to this.
_MAX_WINDOW = 2048
_TEXTS_PER_COMMIT = 512
_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 32768}


class Embedded(NamedTuple):
    vectors: np.ndarray
    windows: np.ndarray
    """How many of the model's windows each text took."""


def embed_texts(
    texts: Sequence[str], model: str, cache: str | Path | None = None, device: str = "cpu"
) -> Embedded:
    """Embed the texts that the cache lacks. The cache holds hashes and vectors, never the texts."""
    directory = Path(cache) if cache else pooch.os_cache("opecast") / "embeddings"
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{compute_digest(CACHE_FORMAT, _identify_model(model))}.sqlite"
    keys = {text: hashlib.sha256(text.encode()).digest() for text in texts}
    try:
        # A run's other processes wait here, and then find everything cached.
        with FileLock(path.with_suffix(".lock")), closing(sqlite3.connect(path)) as store:
            store.execute("CREATE TABLE IF NOT EXISTS texts (hash PRIMARY KEY, weights, windows, vector)")
            # At user_version 0 the cache may hold vectors made without the model's default prompt.
            if _list_missing(store, keys) or store.execute("PRAGMA user_version").fetchone() == (0,):
                _fill_cache(store, keys, _load_encoder(model, device))
                store.execute("PRAGMA user_version = 1")
                store.commit()
            query = "SELECT vector, windows FROM texts WHERE hash = ?"
            rows = [store.execute(query, [keys[text]]).fetchone() for text in texts]
    except sqlite3.Error as error:
        raise InputError(
            f"The embedding cache {path} cannot be used ({error}). Free some space, or delete it."
        ) from error
    return Embedded(
        np.stack([np.frombuffer(vector, np.float32) for vector, _ in rows]),
        np.array([count for _, count in rows]),
    )


def _identify_model(model: str) -> object:
    """A directory's files may be overwritten by further training."""
    if not Path(model).is_dir():
        return model
    files = sorted(path for path in Path(model).resolve().iterdir() if path.is_file())
    return [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def _list_missing(store: sqlite3.Connection, keys: dict[str, bytes]) -> list[str]:
    cached = {key for (key,) in store.execute("SELECT hash FROM texts")}
    return [text for text, key in keys.items() if key not in cached]


def _fill_cache(store: sqlite3.Connection, keys: dict[str, bytes], encoder: Any) -> None:
    # Vectors from other weights or settings of the same model are deleted.
    weights = compute_digest(
        *(weight.detach().flatten()[:64].bfloat16().float().cpu() for weight in encoder.parameters()),
        *filter(None, (_get_default_prompt(encoder), encoder.truncate_dim)),
    )
    store.execute("DELETE FROM texts WHERE weights != ?", [weights])
    missing, console = sorted(_list_missing(store, keys), key=len), Console(stderr=True)
    starts = range(0, len(missing), _TEXTS_PER_COMMIT)
    for start in track(
        starts, "embedding", console=console, transient=True, disable=not console.is_interactive
    ):
        texts = missing[start : start + _TEXTS_PER_COMMIT]
        embedded = _encode_texts(encoder, texts)
        rows = zip(texts, embedded.windows.tolist(), embedded.vectors, strict=True)
        store.executemany(
            "INSERT INTO texts VALUES (?, ?, ?, ?)",
            [(keys[text], weights, count, vector.tobytes()) for text, count, vector in rows],
        )
        store.commit()


def _load_encoder(model: str, device: str) -> Any:
    library = import_extra("sentence_transformers", "llm")
    import_extra("transformers", "llm").logging.disable_progress_bar()
    try:
        encoder = library.SentenceTransformer(model, device=device, trust_remote_code=False)
    except Exception as error:  # The hub, the file system and each model family have their own errors.
        raise InputError(f"The embedding model {model!r} cannot be loaded: {str(error)[:300]}") from error
    if not getattr(getattr(encoder, "tokenizer", None), "is_fast", False):
        raise InputError(
            f"{model!r} has no fast tokeniser to split long texts. Give embeddings in the file instead."
        )
    return encoder.to(torch.bfloat16 if has_fast_bf16(torch.device(device)) else torch.float32).eval()


def _get_default_prompt(encoder: Any) -> str:
    return encoder.prompts.get(encoder.default_prompt_name) or ""


def _encode_texts(encoder: Any, texts: list[str]) -> Embedded:
    """`encode` applies the model's default prompt. A long text is the token-weighted mean of its windows."""
    prompt_length = len(
        encoder.tokenizer(_get_default_prompt(encoder), add_special_tokens=False)["input_ids"]
    )
    tokens = encoder.tokenizer(
        [text or " " for text in texts],
        truncation=True,
        max_length=min(encoder.max_seq_length or _MAX_WINDOW, _MAX_WINDOW) - prompt_length,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    text_indices = np.array(tokens["overflow_to_sample_mapping"])
    # A window starts at its first token that is not special, which has a nonzero end offset.
    starts = [
        next((start for start, end in offsets if end), 0) if is_continuation else 0
        for offsets, is_continuation in zip(
            tokens["offset_mapping"], np.diff(text_indices, prepend=-1) == 0, strict=True
        )
    ]
    windows = [
        texts[index][start : end or None]
        for index, start, end in zip(text_indices, starts, [*starts[1:], 0], strict=True)
    ]
    lengths = np.array([len(ids) for ids in tokens["input_ids"]]).clip(1)
    batch_size = max(1, _TOKENS_PER_BATCH[encoder.device.type] // int(lengths.max()))
    encoded = encoder.encode(windows, batch_size=batch_size, show_progress_bar=False)
    shares = lengths / np.bincount(text_indices, lengths)[text_indices]
    vectors = np.zeros((len(texts), encoded.shape[1]), np.float32)
    np.add.at(vectors, text_indices, encoded * shares[:, None])
    return Embedded(vectors, np.bincount(text_indices))
