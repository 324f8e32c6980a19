"""Preference pairs in the common layouts: chosen/rejected, whole dialogues, ShareGPT and AlpacaEval."""

import json
import os
import re
import unicodedata
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opecast.data.preferences.records import PairSource, read_records
from opecast.data.tables.header import normalize_name, quote_value
from opecast.data.tables.labels import MISSING, normalize_label
from opecast.data.tables.limits import check_limit
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest

MAX_PAIRS = 2_000_000
_PROMPT_KEYS = ("system", "conversations", "messages", "prompt", "instruction", "question", "input")
_LAST_ANSWER = re.compile(r".*\n\s*Assistant:", re.DOTALL)
_LAYOUTS = "'chosen' and 'rejected', or 'output_1' and 'output_2'"
_MAX_COMPONENT = 1e15
# Every record has the same few keys.
_normalize_key = lru_cache(256)(normalize_name)


@dataclass(frozen=True)
class PreferencePairs:
    name: str
    rows: list[int]
    """The pairs' numbers in the file."""
    prompts: list[str]
    responses: list[tuple[str, str]]
    first_wins: np.ndarray
    """1 or 0, 0.5 for a tie, and NaN where there is no label."""
    embeddings: np.ndarray | None
    """(pairs, 2, size), where the user gave them."""

    def __len__(self) -> int:
        return len(self.rows)

    def digest(self) -> str:
        return compute_digest(self.prompts, self.responses, self.first_wins, self.embeddings)


class _Pair(NamedTuple):
    prompt: str
    responses: tuple[str, str]
    first_wins: float
    embeddings: np.ndarray | None


def read_pairs(source: PairSource, name: str) -> PreferencePairs:
    """Read files, a table or a list of dicts. `name` identifies it in messages."""
    rows: list[int] = []
    pairs: list[_Pair] = []
    for location, row, record in read_records(source, name):
        check_limit(name, len(pairs) + 1, MAX_PAIRS, "pairs")
        try:
            pairs.append(_parse_pair(record))
            if len({getattr(pairs[index].embeddings, "shape", None) for index in (0, -1)}) > 1:
                raise InputError("its embeddings are missing or differ in size from the first pair's")
        except InputError as error:
            raise InputError(f"{location}, row {row}: {error}.") from None
        rows.append(row)
    if not pairs:
        raise InputError(f"{name} holds no pairs.")
    prompts, responses, first_wins, embeddings = map(list, zip(*pairs, strict=True))
    stacked = None if embeddings[0] is None else np.stack(embeddings)
    return PreferencePairs(name, rows, prompts, responses, np.array(first_wins), stacked)


def _parse_pair(record: Any) -> _Pair:
    if not isinstance(record, dict):
        raise InputError(f"a pair must be an object with {_LAYOUTS}, not {quote_value(record)}")
    fields = {_normalize_key(key): value for key, value in record.items()}
    if "chosen" in fields or "chosen_embedding" in fields:
        keys, first_wins = ("chosen", "rejected"), 1.0
    elif "output_1" in fields or "output_1_embedding" in fields:
        keys, first_wins = ("output_1", "output_2"), _parse_label(fields)
    else:
        raise InputError(
            f"a pair needs {_LAYOUTS}, but its fields are {', '.join(map(quote_value, list(record)[:12]))}"
        )

    prompt = [turn for key in _PROMPT_KEYS for turn in _parse_turns(key, fields.get(key))]
    embeddings = _parse_embeddings(fields, keys)
    for key in keys:
        if fields.get(key) is None and embeddings is None:
            raise InputError(f"{key!r} is missing")
    first, second = (_parse_turns(key, fields.get(key)) for key in keys)
    if not prompt and len(first) == len(second) == 1:
        prefix = _LAST_ANSWER.match(os.path.commonprefix([first[0], second[0]]))  # noqa: RUF071
        offset = prefix.end() if prefix else 0
        prompt, first, second = [first[0][:offset]], [first[0][offset:]], [second[0][offset:]]
    shared = len(os.path.commonprefix([first[:-1], second[:-1]]))  # noqa: RUF071
    responses = (_join_turns(first[shared:]), _join_turns(second[shared:]))
    return _Pair(_join_turns(first[:shared] or prompt), responses, first_wins, embeddings)


def _join_turns(turns: list[str]) -> str:
    return unicodedata.normalize("NFC", "\n\n".join(turns)).replace("\r\n", "\n").strip()


def _parse_turns(key: str, value: Any) -> list[str]:
    """The texts in a string, a chat message or a list of messages."""
    turns = []
    for turn in value if isinstance(value, list | tuple | np.ndarray) else [value] * (value is not None):
        text = turn.get("value", turn.get("content")) if isinstance(turn, dict) else turn
        if not isinstance(text, str | int | float):
            raise InputError(
                f"{key!r} must be text, or messages with 'content' or 'value', not {quote_value(value)}"
            )
        # JSON can hold half of a surrogate pair, which no tokeniser or file takes.
        turns.append(str(text).encode(errors="replace").decode())
    return turns


def _parse_label(fields: dict[str, Any]) -> float:
    key = "preference" if "preference" in fields else "label"
    label = normalize_label(fields.get(key))
    if label in MISSING or label == "none":
        return np.nan
    # 0 is a tie only in AlpacaEval's `preference`. A `label` of 0 more often means the first response.
    if label == "tie" or (label == "0" and key == "preference"):
        return 0.5
    if not re.fullmatch(r"1(\.\d+)?|2", label):
        raise InputError(
            f"{key!r} is {quote_value(fields[key])}, but must be 1 or 2 for the winner, 'tie', or empty"
        )
    return 2.0 - float(label)


def _parse_embeddings(fields: dict[str, Any], keys: tuple[str, str]) -> np.ndarray | None:
    names = [f"{key}_embedding" for key in keys]
    if all(fields.get(name) is None for name in names):
        return None
    try:
        # A CSV file holds a list as its text.
        cells = [fields.get(name) for name in names]
        vectors = np.array([json.loads(cell) if isinstance(cell, str) else cell for cell in cells], float)
    except (TypeError, ValueError, OverflowError, RecursionError):
        vectors = np.empty(0)
    if vectors.ndim != 2 or not vectors.size or not np.all(np.abs(vectors) < _MAX_COMPONENT):
        raise InputError(f"{names[0]!r} and {names[1]!r} must be lists of finite numbers, of one length")
    return vectors.astype(np.float32)
