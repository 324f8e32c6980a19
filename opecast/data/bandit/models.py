"""Calling the user's models on the user's own columns, and aligning pandas objects with the log's rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.tables import Table
from opecast.data.tables.header import Header
from opecast.data.tables.labels import MISSING, TEXT
from opecast.utilities.errors import InputError


def is_model(spec: Any) -> bool:
    return callable(spec) or (
        hasattr(type(spec), "predict") if hasattr(spec, "index") else hasattr(spec, "predict")
    )


def build_model_context(table: Table, columns: Sequence[str]) -> pd.DataFrame:
    """Return the user's own columns. Those of a text file get the dtypes that `pandas.read_csv` would give."""
    context = table.frame[list(dict.fromkeys(map(table.resolve, columns)))].copy(deep=False)
    if table.user_labels is not None:
        return context.rename(columns=table.user_labels)
    for column, cells in context.items():
        if not table.is_typed or cells.dtype == object:
            context[column] = (
                _infer_user_dtype(table, column) if not table.is_typed else cells.infer_objects()
            )
    return context.reset_index(drop=True)


def _infer_user_dtype(table: Table, column: str) -> Any:
    cells, parsed = table.frame[column], table.parse_numbers(column)
    if cells.dtype == float:
        return cells.astype(np.int64) if (cells % 1 == 0).all() else cells
    texts = cells.dropna().astype(TEXT).str.strip()
    if len(texts) == len(cells) and texts.str.lower().isin(["true", "false"]).all():
        return parsed.values > 0
    if parsed.unreadable.any() or texts.str.match(r"0\d").any() or not texts.str.contains(r"\d").any():
        return cells.mask(cells.astype(TEXT).str.lower().isin(MISSING)).infer_objects()
    if (
        len(texts) == len(cells)
        and texts.str.fullmatch(r"-?\d{1,18}(\.0)?" if cells.dtype == object else r"-?\d{1,18}").all()
    ):
        return texts.str.removesuffix(".0").astype(np.int64)
    return parsed.values


def select_model_input(model: Any, context: pd.DataFrame) -> Any:
    """Return a copy of the columns that `model` was fitted on, in its own order; by default, of all."""
    model = getattr(model, "__self__", model)
    # The attributes are those of scikit-learn, CatBoost, XGBoost and LightGBM.
    attributes = ("feature_names_in_", "feature_names_", "feature_names", "feature_name")
    names = next((getattr(model, attribute) for attribute in attributes if hasattr(model, attribute)), None)
    names = names() if callable(names) else names
    if names is None or (
        all(re.fullmatch(r"(Column_)?\d+", str(name)) for name in names) and names[0] not in context
    ):
        has_array_input = hasattr(model, "n_features_in_") and not hasattr(model, "transformers_")
        return _convert_to_array(context) if has_array_input else context.copy()
    header = Header("the context", list(context.columns))
    return (
        context.iloc[:, [header.columns.index(header.resolve(name)) for name in names]]
        .set_axis(names, axis=1)
        .copy()
    )


def _convert_to_array(context: pd.DataFrame) -> np.ndarray:
    has_vectors = any(np.ndim(cell) for cell in context.iloc[0])
    return (
        np.column_stack([np.stack(cells) for _, cells in context.items()])
        if has_vectors
        else context.to_numpy(copy=True)
    )


def call_model(name: str, spec: Any, context: pd.DataFrame) -> tuple[Any, Sequence | None]:
    """Return a model's or callable's output in the order of `context`, and the classes that it declares."""
    model = getattr(spec, "__self__", spec)

    def predict(rows: pd.DataFrame) -> Any:
        try:
            return getattr(spec, "predict", spec)(select_model_input(model, rows))
        except Exception as error:
            raise InputError(
                f"Target {name!r} failed on the context columns ({', '.join(map(str, context.columns[:20]))}): "
                f"{type(error).__name__}: {error}"
            ) from error

    output = predict(context)
    if isinstance(output, pd.Series | pd.DataFrame):
        # A new default index is positional. A stored object's is not, and only that one ignores the input's order.
        has_new_index = (
            _is_default(output.index) and not _is_default(context.index) and len(output) == len(context)
        )
        if not has_new_index or output.equals(predict(context.iloc[::-1])):
            output = _align_by_index(name, output, context.index)
    if hasattr(model, "dump_model") and hasattr(model, "feature_name"):
        # A LightGBM Booster predicts probabilities of the classes 0, 1, ...; a binary one predicts P(1) alone.
        if model.dump_model(num_iteration=1).get("objective", "").startswith(("binary", "cross_entropy")):
            output = np.column_stack([1 - output, output])
        return output, range(output.shape[1]) if output.ndim == 2 else None
    return output, getattr(model, "classes_", None)


def align_rows(name: str, values: Any, table: Table) -> Any:
    """Return a target's values in the order of the table's rows. Only pandas objects have an index to align by."""
    if not isinstance(values, pd.Series | pd.DataFrame):
        return values
    if table.user_labels is not None:
        return _align_by_index(name, values, table.frame.index)
    if not values.index.is_monotonic_increasing:
        raise InputError(
            f"Target {name!r} has an unsorted index, and {table.name} has no index to align it with. Give the log as "
            "a DataFrame, or use .to_numpy() if the target is in the order of the file."
        )
    return values


def _align_by_index(name: str, values: Any, index: pd.Index) -> Any:
    if values.index.equals(index):
        return values
    is_covered = index.isin(values.index)
    if values.index.is_unique and is_covered.all() and (index.is_unique or len(values) != len(index)):
        return values.reindex(index)
    # A default index that lacks some of the log's labels cannot have come from the log.
    if len(values) != len(index) or (_is_default(values.index) and not is_covered.all()):
        return values
    cause = "the indexes have duplicates" if is_covered.all() else f"it has no row {index[~is_covered][0]!r}"
    raise InputError(
        f"Target {name!r} cannot be aligned with the log's index: {cause}. Give it the log's index, or use "
        ".to_numpy() if it is in the order of the log's rows."
    )


def _is_default(index: pd.Index) -> bool:
    return index.equals(pd.RangeIndex(len(index)))
