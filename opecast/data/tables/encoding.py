"""A table's features as the networks' inputs. An encoder is stored in checkpoints, so it holds no cell's value."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from opecast.data.tables.header import normalize_name
from opecast.data.tables.labels import match_labels, merge_labels, normalize_label, sort_labels, to_labels
from opecast.data.tables.level_statistics import (
    Responses,
    Statistic,
    compute_level_means,
    compute_residuals,
    select_statistics,
)
from opecast.data.tables.numbers import parse_numbers
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import derive_seed

MAX_ONE_HOT_LEVELS, MAX_ONE_HOT_INPUTS = 64, 256
# Nothing is stored about a level or a number that has fewer rows.
MIN_GROUP_ROWS = 20
MAX_NOTES = 5
LINEAR_RANGE = 4.0
CHUNK_CELL_COUNT = 2**20

# Gives the (inputs, rows) values of some rows of one column.
ChunkEncoder: TypeAlias = Callable[[slice], np.ndarray]


@dataclass
class _Number:
    column: str
    centre: float
    scale: float
    flags_missing: bool

    @property
    def size(self) -> int:
        return 1 + self.flags_missing

    @classmethod
    def fit(cls, column: str, values: np.ndarray, min_rows: int) -> "_Number":
        # Sorting makes the sums independent of the rows' order.
        known = np.sort(values)[: np.count_nonzero(~np.isnan(values))]
        if not len(known):
            return cls(column, 0.0, 1.0, False)
        low, high = known[len(known) // 100], known[-1 - len(known) // 100]
        core = known.clip(low, high) if low < high else known
        unit = float(max(abs(core[0]), abs(core[-1]))) or 1.0
        centre = float((core / unit).mean()) * unit
        scale = (float((core / unit).std()) * unit if core[0] < core[-1] else 0.0) or unit
        if (np.count_nonzero(known != known[len(known) // 2]) or len(known)) < min_rows:
            # The moments would reveal the few distinct values, so only their order of magnitude is kept.
            scale = 10.0 ** round(math.log10(scale))
            centre = round(centre / scale) * scale
        return cls(column, centre, scale, len(known) < len(values))

    def prepare(self, cells: pd.Series, responses: Responses | None) -> ChunkEncoder:
        if isinstance(cells.dtype, pd.CategoricalDtype):
            parsed = parse_numbers(pd.Series(cells.cat.categories, dtype="str"))
            if parsed.unreadable.any():
                raise InputError(
                    f"Column {self.column!r} holds text here, and numbers in the data that was fitted."
                )
            cells = pd.Series(np.append(parsed.values, np.nan)[cells.cat.codes])
        values = cells.to_numpy(float)

        def encode_chunk(rows: slice) -> np.ndarray:
            scores = (values[rows] - self.centre) / self.scale
            # Extreme values are compressed but keep their order, so the network can still tell them apart.
            extreme = np.flatnonzero(np.abs(scores) > LINEAR_RANGE)
            excess = np.minimum(np.abs(scores[extreme]) - LINEAR_RANGE, 1e6)
            scores[extreme] = np.sign(scores[extreme]) * (LINEAR_RANGE + np.log1p(excess))
            scores[missing := np.isnan(scores)] = 0.0
            return np.stack([scores, missing]) if self.flags_missing else scores

        return encode_chunk


@dataclass
class _Category:
    """One-hot inputs for the first `one_hot_count` stored levels, then flags, then the means in `statistics`.

    Attributes:
        hashes: Of each stored level's spelling, and of its normalised label.
        means: The statistics of each stored level, for rows that the model was not trained on.
    """

    column: str
    hashes: list[list[int]]
    one_hot_count: int
    flags_missing: bool
    flags_other: bool
    statistics: list[list[Any]] = field(default_factory=list)
    means: list[list[float]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.one_hot_count + self.flags_missing + self.flags_other + len(self.statistics)

    def prepare(self, cells: pd.Series, responses: Responses | None) -> ChunkEncoder:
        labels, codes = _factorize([cells])
        hashes, by_key = (
            _hash_labels(labels),
            pd.Series([key for _, key in self.hashes]).drop_duplicates(keep=False),
        )
        lookup = dict(zip(by_key, by_key.index, strict=True))
        exact = {spelling: index for index, (spelling, _) in enumerate(self.hashes)}
        levels = np.array([*(exact.get(spelling, lookup.get(key, -1)) for spelling, key in hashes), -1])
        flag_count = self.size - len(self.statistics)
        inputs = np.where(
            (levels < 0) | (levels >= self.one_hot_count), flag_count - self.flags_other, levels
        )
        inputs[-1] = self.one_hot_count if self.flags_missing else flag_count
        folds = np.broadcast_to(0, len(codes))
        if responses is None or not self.statistics:
            means = np.array([*self.means, [0.0] * len(self.statistics)])[
                levels.clip(max=len(self.means)), None
            ]
        else:
            folds = folds if responses.folds is None else responses.folds
            means = compute_level_means(codes, responses, [Statistic(*values) for values in self.statistics])
        return lambda rows: np.vstack(
            [inputs[codes[rows]] == np.arange(flag_count)[:, None], means[codes[rows], folds[rows]].T]
        )


@dataclass
class FeatureEncoder:
    """Standardised numbers and encoded categories. Frames come from `Table.features`.

    Levels are one-hot inputs while they are few and frequent. Any other level is described by `Responses`.
    """

    parts: list[_Number | _Category]
    notes: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def columns(self) -> list[str]:
        """The columns that are used: identifiers and free text are not."""
        return [part.column for part in self.parts]

    @property
    def categorical_columns(self) -> list[str]:
        return [part.column for part in self.parts if isinstance(part, _Category)]

    @classmethod
    def fit(cls, frames: Sequence[pd.DataFrame], responses: Responses | None = None) -> "FeatureEncoder":
        """One encoding for all the frames, which share the first one's columns. `responses` covers all their rows.

        Without `responses` the rows are not people, as in a table of actions' features, and any level is stored.
        """
        min_rows = 1 if responses is None else MIN_GROUP_ROWS
        parts: dict[str, _Number | _Category] = {}
        categories = {}
        for column in frames[0].columns:
            cells = [_get_column(frame, column) for frame in frames]
            if any(isinstance(series.dtype, pd.CategoricalDtype) for series in cells):
                categories[column] = _factorize(cells)
            else:
                parts[column] = _Number.fit(
                    column, np.concatenate([series.to_numpy(float) for series in cells]), min_rows
                )
        remaining_inputs, incomplete = MAX_ONE_HOT_INPUTS, []
        for column, (labels, codes) in sorted(categories.items(), key=lambda item: len(item[1][0])):
            counts = np.bincount(codes, minlength=len(labels) + 1)
            stored = np.flatnonzero(
                counts[:-1] >= (min_rows if len(labels) <= MAX_ONE_HOT_LEVELS else max(min_rows, 5))
            )
            limit = min(MAX_ONE_HOT_LEVELS, remaining_inputs)
            if len(stored) > limit and responses is None:
                stored = np.sort(stored[np.argsort(-counts[stored], kind="stable")[:limit]])
            one_hot_count = len(stored) if len(stored) <= limit else 0
            remaining_inputs -= one_hot_count
            other_count = np.count_nonzero(counts[:-1]) - one_hot_count
            hashes = _hash_labels([labels[level] for level in stored])
            parts[column] = part = _Category(
                column, hashes, one_hot_count, bool(counts[-1]), bool(one_hot_count and other_count)
            )
            if other_count > 1:
                incomplete.append((part, codes, stored))
        encoder = cls([parts[column] for column in frames[0].columns])
        if incomplete and responses is not None:
            residuals = compute_residuals(
                responses.values, np.concatenate([encoder.transform(frame) for frame in frames])
            )
            for part, codes, stored in incomplete:
                statistics = select_statistics(codes, responses, residuals)
                part.statistics = [list(statistic) for statistic in statistics]
                part.means = compute_level_means(codes, responses, statistics)[stored, 0].tolist()
        notes = [
            f"Column {part.column!r} is not used: its {len(categories[part.column][0]):,} distinct values are "
            "identifiers, or explain nothing that the other columns do not."
            for part in encoder.parts
            if not part.size
        ]
        if len(notes) > MAX_NOTES:
            notes[MAX_NOTES:] = [f"{len(notes) - MAX_NOTES:,} more such columns are not used."]
        return replace(encoder, parts=[part for part in encoder.parts if part.size], notes=notes)

    def transform(self, frame: pd.DataFrame, responses: Responses | None = None) -> np.ndarray:
        """float32 inputs of shape (rows, size). Pass `responses`, with folds, for the training rows."""
        encoders = [
            (part.size, part.prepare(_get_column(frame, part.column), responses))
            for part in self.parts
            if part.size
        ]
        encoded = np.empty((len(frame), self.size), np.float32)
        chunk_size = max(1024, CHUNK_CELL_COUNT // max(1, self.size))
        for start in range(0, len(frame), chunk_size):
            rows, offset = slice(start, start + chunk_size), 0
            block = np.empty(encoded[rows].shape[::-1], np.float32)
            for size, encode_chunk in encoders:
                block[offset : offset + size] = encode_chunk(rows)
                offset += size
            encoded[rows] = block.T
        return encoded

    def to_spec(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_spec(cls, spec: dict[str, Any]) -> "FeatureEncoder":
        parts: list[_Number | _Category] = []
        for part in map(dict, spec["parts"]):
            if (levels := part.pop("levels", None)) is not None:
                # Format 1 stored the normalised labels themselves.
                part |= {
                    "hashes": [[derive_seed(level)] * 2 for level in levels],
                    "one_hot_count": len(levels),
                }
            parts.append(_Category(**part) if "hashes" in part else _Number(**part))
        return cls(parts, list(spec["notes"]))


def _hash_labels(labels: Sequence[str]) -> list[list[int]]:
    return [[derive_seed(label), derive_seed(normalize_label(label))] for label in labels]


def _factorize(columns: Sequence[pd.Series]) -> tuple[list[str], np.ndarray]:
    """The labels of all the columns, and each row's index among them. A missing value has the next index."""
    categoricals = [cells.array if cells.dtype == "category" else to_labels(cells) for cells in columns]
    labels = list(categoricals[0].categories)
    recodes = [np.arange(len(labels))]
    if len(columns) > 1:
        labels = sort_labels(merge_labels(cells.categories for cells in categoricals))
        recodes = [match_labels(labels, cells.categories) for cells in categoricals]
    codes = [
        np.append(recode, len(labels)).astype(np.int32)[cells.codes]
        for recode, cells in zip(recodes, categoricals, strict=True)
    ]
    return labels, np.concatenate(codes)


def _get_column(frame: pd.DataFrame, column: str) -> pd.Series:
    """Another file may spell the name in another case."""
    if column in frame:
        return frame[column]
    for name in frame:
        if normalize_name(name) == normalize_name(column):
            return frame[name]
    raise InputError(f"Column {column!r} is missing. The data that was fitted had it.")
