"""The ways to state a target policy, and their reduction to one form."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.columns import Always, Probabilities
from opecast.data.bandit.log import MAX_ACTIONS, ErrorFactory, Target, build_array_error
from opecast.data.bandit.models import align_rows, call_model, is_model
from opecast.data.tables import Table, normalize_label, read_table
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels, sort_labels
from opecast.data.tables.typed import convert_to_frame
from opecast.utilities.errors import InputError

# The reward model predicts at most this many (row, action) pairs per target, or two per row if that is more.
MAX_QUERIES = 1_000_000
CHUNK_CELL_COUNT = 2**20
_FRACTION = re.compile(r"-?\d+\.\d+(e-\d+)?|\de-\d+")


class ActionSet:
    """The actions' labels. It grows when a target takes an action that is not in the log.

    `class_order` lists the logged labels as scikit-learn would sort them. It is empty if that order is in doubt.
    """

    def __init__(self, labels: Iterable[str], class_order: Sequence[str] | None = None) -> None:
        self.labels = list(labels)
        self.logged_count = len(self.labels)
        self.is_numeric = all(re.fullmatch(r"-?[\d.]+", normalize_label(label)) for label in self.labels)
        self.class_order = (
            (sort_labels if self.is_numeric else sorted)(self.labels) if class_order is None else class_order
        )
        self.has_similar_labels = len(set(map(normalize_label, self.labels))) < len(self.labels)

    def encode(self, labels: Sequence[Any], location: str) -> np.ndarray:
        codes = match_labels(self.labels, labels)
        new = [str(label).strip() for label, code in zip(labels, codes, strict=True) if code < 0]
        logged = {_strip_punctuation(label): label for label in self.labels[: self.logged_count * bool(new)]}
        for label in new:
            if similar := logged.get(_strip_punctuation(label)):
                raise InputError(
                    f"{location}: {quote_value(label)} is not a logged action. Did you mean {quote_value(similar)}?"
                )
        codes[codes < 0] = len(self.labels) + np.arange(len(new))
        self.labels += new
        if len(self.labels) > MAX_ACTIONS:
            raise InputError(f"{location}: there are more than {MAX_ACTIONS:,} actions, which is the limit.")
        return codes


def _strip_punctuation(label: str) -> str:
    """Remove the punctuation between words, which is easily mistyped. 1.5 and 15 stay distinct."""
    return re.sub(r"(?<=[^\W\d_])[\s_'.-]+(?=[^\W_])", "", normalize_label(label))


@dataclass(frozen=True)
class TargetReader:
    """Reads targets on the rows of `table`.

    Attributes:
        context: The input of a model or callable.
        actions: None for continuous actions.
        logged: The codes of the logged actions, or None if the rows have none.
        excluded: Columns with another role, which a prefix does not select.
    """

    table: Table
    context: pd.DataFrame | None
    actions: ActionSet | None
    logged: np.ndarray | None
    excluded: Sequence[str] = ()

    def read(self, name: str, spec: Any) -> Target:
        if isinstance(spec, str):
            return build_deterministic_target(self._read_actions(self.table, spec), self.logged)
        if isinstance(spec, Probabilities):
            columns = self.table.match([spec.prefix + "*"], exclude=self.excluded)
            return self._read_probabilities(
                self.table, columns, [column[len(spec.prefix.strip()) :] for column in columns]
            )
        if isinstance(spec, Always):
            table = read_table({"action": [spec.action]}, name=f"target {name!r}")
            return build_deterministic_target(
                self._read_actions(table, "action").repeat(len(self.table)), self.logged
            )
        if self.context is not None and is_model(spec):
            return self._read_values(name, *call_model(name, spec, self.context))
        return self._read_values(name, align_rows(name, spec, self.table))

    def _read_values(self, name: str, values: Any, classes: Sequence | None = None) -> Target:
        location = f"target {name!r}"
        if hasattr(values, "columns") or (isinstance(values, dict) and any(map(np.ndim, values.values()))):
            values = convert_to_frame(values, location)
        elif np.ndim(array := values if isinstance(values, pd.Series) else np.asarray(values)) in (1, 2):
            values = pd.DataFrame(array, copy=False)
            values.columns = pd.RangeIndex(values.shape[1])
        else:
            raise InputError(
                f"Target {name!r} is of type {type(values).__name__}. Give a column name, opecast.Always(action), "
                "a DataFrame of probabilities, a fitted model, or a callable that returns a value for every row."
            )
        if len(values) != len(self.table):
            raise InputError(f"Target {name!r} has {len(values):,} rows, and the log {len(self.table):,}.")
        is_unlabelled = isinstance(values.columns, pd.RangeIndex)
        if values.shape[1] == 1 and (
            is_unlabelled or not self.actions or match_labels(self.actions.labels, values)[0] < 0
        ):
            table = read_table(values.set_axis(["action"], axis=1), name=location)
            return build_deterministic_target(self._read_actions(table, "action"), self.logged)
        labels = (
            self._get_column_labels(name, values.shape[1], classes) if is_unlabelled else list(values.columns)
        )
        if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in set(values.dtypes)):
            codes, array = self._encode_columns(labels, location), values.to_numpy()
            return build_stochastic_target(
                array.__getitem__, len(array), codes, self.logged, name, build_array_error("target")
            )
        table = read_table(values, name=location)
        return self._read_probabilities(table, table.columns, labels)

    def _get_column_labels(self, name: str, count: int, classes: Sequence | None) -> Sequence:
        """Return the action for each column of an array of probabilities."""
        order = self.actions.class_order if self.actions else ()
        if classes is not None and len(classes) == count and not isinstance(classes, range):
            return classes
        if (
            self.actions
            and self.actions.is_numeric
            and len(order) != count
            and set(order) <= set(map(str, range(count)))
        ):
            return range(count)
        # Classes 0, 1, ... were encoded by the user, in an order that text labels do not reveal.
        if len(order) != count or (
            isinstance(classes, range) and self.actions and not self.actions.is_numeric
        ):
            raise InputError(
                f"Target {name!r} has {count} unlabelled columns of probabilities, which cannot be matched to the "
                "logged actions with certainty. Give a DataFrame whose columns name the actions."
            )
        return order

    def _read_actions(self, table: Table, column: str) -> np.ndarray:
        if self.actions is None:
            return table.numbers(column)
        location = f"{table.name}, column {quote_value(column)}"
        labels = table.labels(column, exact=self.actions.has_similar_labels)
        fractions = list(filter(_FRACTION.fullmatch, labels.categories))
        new_count = np.sum(match_labels(self.actions.labels, fractions) < 0)
        if len(table) > 1 and new_count > (10 if any(map(_FRACTION.fullmatch, self.actions.labels)) else 0):
            raise InputError(
                f"{location}: values such as {fractions[0]} look like probabilities or scores, not logged actions. "
                "Give an action for each row, or a column of probabilities for each action (--target-probs)."
            )
        return self.actions.encode(labels.categories, location)[labels.codes]

    def _encode_columns(self, labels: Sequence, location: str) -> np.ndarray:
        if self.actions is None:
            raise InputError(f"{location}: a target for continuous actions gives one action for each row.")
        codes = self.actions.encode(labels, location)
        if len(set(codes)) < len(codes):
            raise InputError(f"{location}: two columns of probabilities name the same action.")
        return codes

    def _read_probabilities(self, table: Table, columns: list[str], labels: Sequence) -> Target:
        codes = self._encode_columns(labels, table.name)
        values = [table.numbers(column, allow_missing=True) for column in columns]

        def get_block(rows: slice) -> np.ndarray:
            return np.stack([column[rows] for column in values]).T

        span = columns[0] if len(columns) == 1 else f"{columns[0]} to {columns[-1]}"
        return build_stochastic_target(get_block, len(table), codes, self.logged, span, table.build_row_error)


def build_deterministic_target(actions: np.ndarray, logged: np.ndarray | None) -> Target:
    at_logged = None if logged is None else (actions == logged).astype(float)
    return Target(actions[:, None], np.ones((len(actions), 1)), at_logged)


def build_stochastic_target(
    get_block: Callable[[slice], np.ndarray],
    row_count: int,
    codes: np.ndarray,
    logged: np.ndarray | None,
    column: str,
    build_error: ErrorFactory,
) -> Target:
    """Reduce the probabilities of the actions `codes`, a block of rows at a time. A missing probability is 0.

    Above `MAX_QUERIES` (row, action) pairs, each row gets a systematic sample of the target's actions. That is
    unbiased, and its noise is part of the per-row scores, so the intervals include it.
    """
    slot_count = min(len(codes), max(2, MAX_QUERIES // max(row_count, 1)))
    shape, is_exact = (row_count, slot_count), slot_count == len(codes)
    actions = np.broadcast_to(codes, shape) if is_exact else np.empty(shape, np.int64)
    mass = np.empty(shape) if is_exact else np.broadcast_to(1 / slot_count, shape)
    at_logged, totals, minima = np.zeros((3, row_count))
    column_of_code = np.full(1 + max(codes.max(), 0 if logged is None else logged.max()), -1)
    column_of_code[codes] = np.arange(len(codes))
    offsets = np.random.default_rng(0).random(row_count)
    step = max(1, CHUNK_CELL_COUNT // len(codes))
    for start in range(0, row_count, step):
        rows = slice(start, start + step)
        block = np.asarray(get_block(rows), float)
        block = np.where(np.isnan(block), 0, block) if np.isnan(block.sum()) else block
        totals[rows], minima[rows] = block.sum(1), block.min(1)
        scale = np.where(totals[rows] > 0, totals[rows], 1.0)
        if logged is not None:
            chosen = column_of_code[logged[rows]]
            at_logged[rows] = np.where(chosen >= 0, block[np.arange(len(block)), chosen], 0) / scale
        if is_exact:
            mass[rows] = block / scale[:, None]
        else:
            # With one cumulative sum over the block, a single search serves all of its rows.
            cumulative = block.cumsum()
            before = cumulative[len(codes) - 1 :: len(codes)] - totals[rows]
            draws = (
                before[:, None]
                + (offsets[rows, None] + np.arange(slot_count)) * (scale / slot_count)[:, None]
            )
            actions[rows] = codes[np.searchsorted(cumulative, draws) % len(codes)]
    if (negative := minima < -1e-9).any():
        raise build_error(column, negative, f"the probability {minima[negative][0]:g} is negative")
    # Probabilities that were rounded to two decimals each have an error of up to 0.005.
    if (unbalanced := ~(np.abs(totals - 1) <= min(0.005 * len(codes), 0.03) + 1e-9)).any():
        raise build_error(
            column, unbalanced, f"the probabilities sum to {totals[unbalanced][0]:.6g}, not to 1"
        )
    return Target(actions, mass, None if logged is None else at_logged)
