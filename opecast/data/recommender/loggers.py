"""One-step logs that record each row's logging policy, or its available actions."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.columns import Columns, Probabilities
from opecast.data.bandit.log import BanditLog, check_propensities
from opecast.data.bandit.tables import Source, build_bandit_log
from opecast.data.recommender.roles import read_role_table
from opecast.data.tables import Table
from opecast.data.tables.header import quote_value
from opecast.data.tables.labels import match_labels
from opecast.data.tables.limits import MAX_CELLS, check_limit
from opecast.utilities.errors import InputError

MAX_LOGGERS = 20
MAX_AVAILABILITY_FEATURES = 64


def read_logger_log(
    source: Source,
    columns: Columns,
    logger: str | None = None,
    logger_probs: str | None = None,
    available: str | None = None,
    name: str | None = None,
) -> BanditLog:
    """Read a log with the columns that `logger`, `logger_probs` and `available` name, as in `assess`."""
    columns.refuse_options(["continuous", "episode"], "with --logger or --available, or to dsjson")
    named = None if logger == "none" else logger
    if logger_probs and not named:
        raise InputError("logger_probs needs logger, the column that says which logger wrote each row.")
    if named and columns.propensity is None and not logger_probs:
        raise InputError(
            "logger needs propensities. Fitted ones are those of the loggers' mixture: omit logger."
        )
    roles = [named, logger_probs and Probabilities(logger_probs), available]
    table, columns = read_role_table(source, columns, [role for role in roles if role], name)
    log = build_bandit_log(table, columns)
    used = table.match(
        [role.prefix + "*" if isinstance(role, Probabilities) else role for role in roles if role]
    )
    log = replace(log, auxiliary=log.auxiliary.drop(columns=used, errors="ignore"))
    if logger == "none":
        log = replace(log, loggers=pd.Series(np.zeros(len(log), np.int8), dtype="category"))
    elif named:
        log = replace(log, loggers=pd.Series(table.labels(named), name=table.resolve(named)))
        count = pd.Series(log.loggers).nunique()
        check_limit(f"{table.name}, column {quote_value(named)},", count, MAX_LOGGERS, "loggers")
    if logger_probs:
        log = _add_logger_propensities(log, table, logger_probs, columns)
    if available:
        log = add_availability(log, _read_availability(log, table, available))
    return log


def _match_suffixes(table: Table, prefix: str, labels: Any, excluded: list[str]) -> list[str | None]:
    """Return for each of `labels` the column named `prefix` + that label, or None."""
    names = table.match([prefix + "*"], exclude=excluded)
    suffixes = match_labels(labels, [name[len(prefix.strip()) :] for name in names])
    found = dict(zip(suffixes.tolist(), names, strict=True))
    return [found.get(index) for index in range(len(labels))]


def _add_logger_propensities(log: BanditLog, table: Table, prefix: str, columns: Columns) -> BanditLog:
    loggers, values = pd.Categorical(log.loggers), []
    names = _match_suffixes(table, prefix, loggers.categories, [columns.action, columns.reward])
    for label, name in zip(loggers.categories, names, strict=True):
        if name is None:
            raise InputError(
                f"{table.name} has no column {quote_value(prefix + label)} for the logger {quote_value(label)}."
            )
        values.append(table.numbers(name))
        is_other_zero = (values[-1] == 0) & (loggers != label)
        check_propensities(np.where(is_other_zero, 1, values[-1]), False, name, table.build_row_error)
    matrix = np.column_stack(values)
    own = matrix[np.arange(len(log)), loggers.codes]
    if log.propensities is not None and (differs := ~np.isclose(own, log.propensities, 0.02, 0.001)).any():
        raise table.build_row_error(
            prefix + "*", differs, "the row's own logger's probability is not its propensity"
        )
    return replace(log, propensities=own, logger_propensities=matrix)


def _read_availability(log: BanditLog, table: Table, column: str) -> np.ndarray:
    """Return a (rows, labels) mask. An action that has no 0/1 column is always available."""
    labels = log.labels or ()
    check_limit(table.name, len(log) * len(labels), MAX_CELLS, "pairs of a row and an action")
    if column.endswith("*"):
        names = _match_suffixes(table, column[:-1], labels, [])
        if not any(names):
            raise InputError(
                f"{table.name}: no column is named {quote_value(column[:-1])} followed by an action."
            )
        mask = np.ones((len(log), len(labels)), bool)
        for index, name in enumerate(names):
            values = np.ones(1) if name is None else table.numbers(name)
            if name and (is_invalid := (values != 0) & (values != 1)).any():
                raise table.build_row_error(name, is_invalid, f"{values[is_invalid][0]:g} is neither 0 nor 1")
            mask[:, index] = values
    else:
        cells = (
            table.frame[table.resolve(column)]
            .reset_index(drop=True)
            .astype(object)
            .map(_split_list)
            .explode()
        )
        codes, spellings = pd.factorize(cells)
        codes = np.append(match_labels(labels, spellings), -1)[codes]
        mask = np.zeros((len(log), len(labels)), bool)
        mask[cells.index[codes >= 0], codes[codes >= 0]] = True
    if (is_absent := ~mask[np.arange(len(log)), log.actions]).any():
        label = quote_value(labels[log.actions[is_absent][0]])
        raise table.build_row_error(
            column, is_absent, f"the logged action {label} is not among the available ones"
        )
    return mask


def _split_list(cell: Any) -> Any:
    """Split text at bars, or else at semicolons or commas.

    >>> _split_list("['a', 'b c']"), _split_list("1,5 | 2")
    (['a', 'b c'], ['1,5', '2'])
    """
    if not isinstance(cell, str):
        return cell
    separator = next((mark for mark in "|;" if mark in cell), ",")
    return [
        part.strip().strip("'\"")
        for part in re.sub(r"^\s*[\[({](.*)[\])}]\s*$", r"\1", cell).split(separator)
    ]


def add_availability(log: BanditLog, mask: np.ndarray) -> BanditLog:
    """Set `available`. It guides the logger, so fitted propensities get it as context."""
    varying = np.flatnonzero(mask.any(0) & ~mask.all(0)) if log.propensities is None else np.arange(0)
    common = varying[np.argsort(-log.action_counts[varying], kind="stable")[:MAX_AVAILABILITY_FEATURES]]
    added = {f"{(log.labels or ())[index]} is available": mask[:, index].astype(float) for index in common}
    return replace(log, available=mask, features=log.features.assign(**added) if added else log.features)
