"""Label identity: which spellings in a column are one label, and how labels from two sources are matched."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Context, Decimal

import numpy as np
import pandas as pd

# Arrow-backed strings with NaN for missing values: the default in pandas 3, under another name in pandas 2.2.
TEXT = (
    pd.StringDtype("pyarrow_numpy") if pd.__version__.startswith("2.2") else pd.StringDtype("pyarrow", np.nan)
)
# "None" is not listed: it is a common name for the action of doing nothing.
MISSING = frozenset({"", "na", "n/a", "nan", "null", "<na>", "nat", "#n/a", "\\n"})
_NUMBER = re.compile(r"[+-]?(\d{1,40}\.?\d{0,40}|\.\d{1,40})(e[+-]\d{1,2})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"^([+-]?\d+),(\d+)$")
_ZERO_FRACTION = re.compile(r"^(-?\d+)\.0*$")
_MIXED_CASE = re.compile(r"[a-z]\d*[A-Z]|[A-Z](\d+|[A-Z])[a-z]")
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u00ad\u200b\u200e\u200f\ud800-\udfff\ufeff]")
_BOOLEANS = {"true": "1", "false": "0"}
_EXACT = Context(prec=100)


def clean_text(value: object) -> str:
    """Return a cell or a column name as text, without redundant whitespace and invisible characters."""
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    elif isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", str(value))).split())


def normalize_label(value: object) -> str:
    """Return the key that all spellings of a label share. Format-1 checkpoints store these keys.

    >>> [normalize_label(value) for value in (" Email.", 1.0, True, "007")]
    ['email', '1', '1', '7']
    """
    key = unicodedata.normalize("NFKC", clean_text(value)).casefold()
    if _NUMBER.fullmatch(key):
        return f"{_EXACT.plus(Decimal(key)).normalize(_EXACT):f}"
    if key[-2:-1].isalpha():
        key = key.removesuffix(".")
    return _BOOLEANS.get(key, key)


def _format_label(value: object) -> str:
    return _ZERO_FRACTION.sub(r"\1", clean_text(value))


def _get_match_key(label: str) -> str:
    return normalize_label(_DECIMAL_COMMA.sub(r"\1.\2", label))


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort numbers by value, then words regardless of case."""
    keys = ((_get_match_key(label), label) for label in labels)
    ranked = sorted((float(key) if _NUMBER.fullmatch(key) else np.inf, key, label) for key, label in keys)
    return [label for _, _, label in ranked]


def to_labels(cells: pd.Series, exact: bool = False) -> pd.Categorical:
    """Merge the spellings that are typing variants of one label, under the most frequent spelling.

    Numerals that are written differently stay distinct, as do mixed-case identifiers. With `exact`, so do all
    spellings that differ by more than whitespace.

    >>> list(to_labels(pd.Series(["Email", "Email", " email.", "1.1", "1.10", "aB3x", "Ab3X"])).categories)
    ['1.1', '1.10', 'Ab3X', 'aB3x', 'Email']
    """
    if cells.dtype == object:
        cells = pd.Series([*map(clean_text, cells)], dtype=object).where(cells.notna().to_numpy())
    codes, values = pd.factorize(cells, sort=cells.dtype.kind in "iuf")
    if cells.dtype.kind in "iuf" and np.all((values % 1 == 0) & (abs(values) < 2**53)):
        return pd.Categorical.from_codes(codes, values.astype(np.int64).astype(str))
    counts = np.bincount(codes + 1, minlength=len(values) + 1)[1:]
    spellings = [_format_label(value) for value in values.to_numpy()]
    keys = [normalize_label(spelling) for spelling in spellings]
    mixed_counts = Counter(
        key for key, text in {*zip(keys, spellings, strict=True)} if _MIXED_CASE.search(text)
    )
    for index, (key, text) in enumerate(zip(keys, spellings, strict=True)):
        if key not in MISSING and (exact or mixed_counts[key] > 1 or _NUMBER.fullmatch(text)):
            keys[index] = text.removeprefix("+" * (not exact))
    names = {key: name for _, name, key in sorted(zip(counts.tolist(), spellings, keys, strict=True))}
    categories = pd.Index(sort_labels(names[key] for key in names.keys() - MISSING), dtype=str)
    recode = np.append(categories.get_indexer([names[key] for key in keys]), -1)
    return pd.Categorical.from_codes(recode[codes], categories)


def match_labels(known: Iterable[str], labels: Iterable[object]) -> np.ndarray:
    """Return the index in `known` of each label, or -1: by exact spelling, else by a key that is unambiguous.

    >>> match_labels(["1.1", "1.10", "email"], ["1.10", "EMAIL", "1.100"]).tolist()
    [1, 2, -1]
    """
    known, texts = list(known), [_format_label(label) for label in labels]
    indices = {label: index for index, label in enumerate(known)}
    used = {indices[text] for text in texts if text in indices}
    by_key: dict[str, int] = {}
    for index, label in enumerate(known if any(text not in indices for text in texts) else ()):
        key = _get_match_key(label)
        by_key[key] = -1 if key in by_key or index in used else index

    def find_index(text: str) -> int:
        index = by_key.get(_get_match_key(text), -1)
        return -1 if index < 0 or (_MIXED_CASE.search(text) and _MIXED_CASE.search(known[index])) else index

    return np.array([indices[text] if text in indices else find_index(text) for text in texts], np.int64)


def merge_labels(label_lists: Iterable[Iterable[str]]) -> list[str]:
    """Return the union of several sources' labels, in order of first appearance."""
    merged: list[str] = []
    for labels in map(list, label_lists):
        merged += [
            label for label, index in zip(labels, match_labels(merged, labels), strict=True) if index < 0
        ]
    return merged
