"""Tables about named policies: true returns, and the estimates and pairwise votes of a user's own workers."""

import difflib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from opecast.data.tables import Table, read_table
from opecast.data.tables.header import normalize_name, quote_value
from opecast.data.tables.labels import match_labels
from opecast.utilities.errors import InputError

VOTE_COLUMNS = ["worker", "policy_a", "policy_b", "label"]
# Votes are held in a dense (workers, policies, policies) tensor.
MAX_VOTE_CELLS = 50_000_000


class UserWorkers(NamedTuple):
    """Attributes:
    estimates: Each worker's estimate for each policy that it lists. NaN replaces a non-finite one.
    votes: The usable votes, in `VOTE_COLUMNS`. `label` is the probability that `policy_a` is better.
    notes: The rows that were skipped, in sentences for the user.
    """

    estimates: dict[str, dict[str, float]]
    votes: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()


def read_returns(source: Any, policies: Sequence[str], role: str) -> dict[str, float]:
    """Return the `return` of each of `policies` that `source` lists: a table, or a mapping from names."""
    if isinstance(source, Mapping | pd.Series) and not all(name in source for name in ("policy", "return")):
        source = pd.DataFrame(list(source.items()), columns=["policy", "return"])
    table = _read_table(source, ["policy", "return"], role)
    returns = _index_by_policy(table, _match_policies(table, "policy", policies), table.numbers("return"))
    if len(returns) < 2:
        missing = next((name for name in policies if name not in returns), "")
        listed = [str(name) for name in table.frame[table.resolve("policy")]]
        close = difflib.get_close_matches(missing, listed, n=1, cutoff=0)
        raise InputError(
            f"{table.name}, column 'policy': it lists {len(returns)} of the policies given, and at least 2 are "
            "needed."
            + (f" It has no {quote_value(missing)}; the closest is {quote_value(close[0])}." if close else "")
        )
    return returns


def read_user_workers(estimates: Any, votes: Any, policies: Sequence[str]) -> UserWorkers:
    """Read `estimates` and `votes`, either of which may be None.

    `estimates` is a table with the columns worker, policy and estimate; a table with policy and one column for
    each worker; a mapping like a summary's `workers`; or a table of votes, which has the column policy_a.
    """
    values: dict[str, dict[str, float]] = {}
    vote_table = None if votes is None else _read_table(votes, VOTE_COLUMNS, "votes")
    if isinstance(estimates, Mapping) and not {"policy", "policy_a"} & estimates.keys():
        cells = [(worker, *cell) for worker, row in estimates.items() for cell in row.items()]
        estimates = pd.DataFrame(cells, columns=["worker", "policy", "estimate"])
    if estimates is not None:
        table = _read_table(estimates, ["policy*"], "estimates")
        if "policy_a" not in map(normalize_name, table.columns):
            values = _parse_estimates(table, policies)
        elif vote_table is None:
            vote_table = table
        else:
            raise InputError(
                f"{table.name} holds votes, and so does {vote_table.name}. Give one table of votes."
            )
    return (
        UserWorkers(values)
        if vote_table is None
        else UserWorkers(values, *_parse_votes(vote_table, policies))
    )


def create_pseudonyms(voters: Sequence[str]) -> dict[str, str]:
    """Return the name that stands for each voter in anything that may be uploaded."""
    return {name: f"voter/{index}" for index, name in enumerate(voters)}


def _parse_estimates(table: Table, policies: Sequence[str]) -> dict[str, dict[str, float]]:
    names = _match_policies(table, "policy", policies)
    others = [column for column in table.columns if column != table.resolve("policy")]
    if not others:
        raise InputError(f"{table.name}: it needs a column of estimates beside 'policy'.")
    if "worker" in map(normalize_name, others):
        others.remove(table.resolve("worker"))
        workers = table.labels("worker")
        values = _parse_estimate_column(table, others[0] if len(others) == 1 else table.resolve("estimate"))
        estimates = {
            str(worker): _index_by_policy(table, names.where(workers == worker), values)
            for worker in workers.categories
        }
    else:
        estimates = {
            column: _index_by_policy(table, names, _parse_estimate_column(table, column)) for column in others
        }
    for worker, listed in estimates.items():
        if len(listed) < 2:
            raise InputError(
                f"{table.name}, column 'policy': the worker {quote_value(worker)} has an estimate for "
                f"{len(listed)} of the policies given, and at least 2 are needed."
            )
    return estimates


def _parse_votes(table: Table, policies: Sequence[str]) -> tuple[pd.DataFrame, tuple[str, ...]]:
    labels = table.numbers("label", allow_missing=True)
    if (invalid := (labels < 0) | (labels > 1)).any():
        cause = (
            f"{labels[invalid][0]:g} is not 1 (policy_a is better), 0 (policy_b is better) or a probability"
        )
        raise table.build_row_error("label", invalid, cause)
    names = {column: _match_policies(table, column, policies) for column in ("policy_a", "policy_b")}
    votes = pd.DataFrame({"worker": table.labels("worker").astype(str), **names, "label": labels})
    unknown = pd.concat(
        [table.frame[table.resolve(column)][matched.isna().to_numpy()] for column, matched in names.items()]
    )
    example = f", such as {quote_value(unknown.iloc[0])}" if len(unknown) else ""
    skipped_count = int(votes[list(names)].isna().any(axis=1).sum())
    note = f"{skipped_count:,} of {len(votes):,} votes name a policy that was not given{example}"
    votes = votes[votes["policy_a"] != votes["policy_b"]].dropna()
    if votes.empty:
        raise InputError(f"{table.name} has no labelled vote on two of the policies given: {note}.")
    worker_count = votes["worker"].nunique()
    if worker_count * len(policies) ** 2 > MAX_VOTE_CELLS:
        raise InputError(
            f"{table.name} has {worker_count:,} workers; the limit for {len(policies):,} policies is "
            f"{MAX_VOTE_CELLS // len(policies) ** 2:,}."
        )
    notes = (f"{note}. They were skipped.",) if skipped_count else ()
    return votes.sort_values(VOTE_COLUMNS, ignore_index=True), notes


def _read_table(source: Any, columns: list[str], role: str) -> Table:
    return read_table(source, columns, None if isinstance(source, str | os.PathLike) else f"The {role} table")


def _parse_estimate_column(table: Table, column: str) -> np.ndarray:
    """An infinite estimate means that the worker diverged, so it becomes NaN and not an input error."""
    finite = (
        ~table.frame[column].astype(str).str.fullmatch(r"(?i)\s*[-+]?inf(inity)?\s*", na=False).to_numpy()
    )
    values = np.full(len(table), math.nan)
    if finite.any():
        values[finite] = table.take(finite).numbers(column, allow_missing=True)
    return values


def _match_policies(table: Table, column: str, policies: Sequence[str]) -> pd.Series:
    """Return the policy that each cell names, by its name or its file's, or NaN if it is not in `policies`."""
    labels = table.labels(column, allow_missing=True)
    by_name = match_labels(policies, labels.categories)
    stems = [
        PurePath(label).stem if PurePath(label).suffix[1:2].isalpha() else "" for label in labels.categories
    ]
    indices = np.append(np.where(by_name >= 0, by_name, match_labels(policies, stems)), -1)[labels.codes]
    cells = pd.Series(table.frame[table.resolve(column)].to_numpy(object), dtype=object)
    return cells.where(cells.isin(policies), np.array([*policies, None], object)[indices])


def _index_by_policy(table: Table, names: pd.Series, values: np.ndarray) -> dict[str, float]:
    names = names.dropna()
    if len(repeated := names[names.duplicated()]):
        raise table.build_row_error(
            "policy", repeated.index[:1], f"lists {quote_value(repeated.iloc[0])} a second time"
        )
    return dict(zip(names, values[names.index].tolist(), strict=True))
