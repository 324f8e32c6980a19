"""A log that is too large for memory: a bounded random sample of its rows, and batches of all of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from opecast.data.bandit.columns import Columns, list_target_columns
from opecast.data.bandit.log import MAX_ACTIONS, BanditLog, Target, check_propensities, check_rewards
from opecast.data.bandit.models import build_model_context, is_model
from opecast.data.bandit.tables import build_bandit_log, read_log_table
from opecast.data.bandit.targets import ActionSet, TargetReader
from opecast.data.tables import ReadOptions, Table
from opecast.data.tables.batches import ParquetDataset, Shard
from opecast.data.tables.header import Header
from opecast.data.tables.labels import match_labels
from opecast.data.tables.limits import check_limit
from opecast.data.tables.parts import COMPARED_ROW_COUNT, check_duplicate_parts
from opecast.data.tables.reading import select_auxiliary

MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS = 200_000, 20_000_000


class Batch(NamedTuple):
    """Validated rows. `offset` is the first one's index in the whole log, and the actions are the sample's codes.

    A target's action that the sample does not know has a code beyond the sample's labels.
    """

    table: Table
    offset: int
    features: pd.DataFrame
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    sample_weights: np.ndarray
    targets: dict[str, Target]


@dataclass(frozen=True)
class StreamedLog:
    """`sample` has every logged action, and its rows have the ascending `sample_indices` in the whole log.

    `columns` has the context's globs expanded, and `read_columns` lists all that are read from the files.
    """

    dataset: ParquetDataset
    columns: Columns
    read_columns: list[str]
    sample: BanditLog
    sample_indices: np.ndarray

    def iterate_batches(self, shard: Shard, features: pd.DataFrame) -> Iterator[Batch]:
        """Yield a shard's rows, with the context columns that `features` has."""
        columns, sample, offset = self.columns, self.sample, shard.offset
        for table in self.dataset.iterate_tables(shard, self.read_columns, _get_options(columns)):
            # A batch of rare successes may have none.
            if columns.success is None:
                rewards = table.numbers(columns.reward)
            else:
                labels = table.labels(columns.reward)
                rewards = 1.0 * (labels.codes == match_labels(labels.categories, [columns.success])[0])
            check_rewards(rewards, sample.declared_range, columns.reward, table.build_row_error)
            if isinstance(columns.propensity, str):
                propensities = table.numbers(columns.propensity)
                check_propensities(propensities, False, columns.propensity, table.build_row_error)
            else:
                propensities = np.full(len(table), columns.propensity, float)
            weights = np.ones(len(table)) if columns.weights is None else table.numbers(columns.weights)
            if (negative := weights < 0).any():
                raise table.build_row_error(str(columns.weights), negative, "the weight is negative")
            action_set = ActionSet(sample.labels or (), sample.class_order)
            labels = table.labels(columns.action, exact=action_set.has_similar_labels)
            actions = action_set.encode(labels.categories, table.name)[labels.codes]
            has_model = any(map(is_model, columns.targets.values()))
            context = build_model_context(table, columns.context) if has_model else None
            reader = TargetReader(table, context, action_set, actions, columns.outcome_columns)
            targets = {str(name): reader.read(name, spec) for name, spec in columns.targets.items()}
            contexts = table.features(list(features), list(features.select_dtypes("category")))
            yield Batch(table, offset, contexts, actions, rewards, propensities, weights, targets)
            offset += len(table)


def _get_options(columns: Columns) -> ReadOptions:
    return ReadOptions(columns.decimal, columns.date_order)


def sample_log(dataset: ParquetDataset, columns: Columns, seed: int) -> StreamedLog | None:
    """Read every row once, and keep a uniform sample. Return None if a reward is missing, which needs every row."""
    part = dataset.open_part(dataset.paths[0])
    roles = [*columns.outcome_columns, *list_target_columns(columns.targets)]
    roles += filter(None, [columns.time, columns.weights])
    columns = replace(columns, context=part.header.match(columns.context, exclude=part.header.match(roles)))
    names = part.header.match([*columns.context, *roles, *columns.cluster_columns, *columns.categorical])
    fractional = [field.name for field in dataset.schema if pa.types.is_floating(field.type)]
    names += select_auxiliary(part, [*names, *fractional], dataset.row_count)
    size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(names), dataset.row_count)
    chosen = np.sort(np.random.default_rng(seed).choice(dataset.row_count, size, replace=False))
    frames, indices, row_names, seen = [], [], [], pd.Index([])
    heads: dict[str, pd.DataFrame] = {}
    for shard in dataset.shards:
        offset = shard.offset
        for table in dataset.iterate_tables(shard, names, _get_options(columns)):
            if table.frame[table.resolve(columns.reward)].isna().any():
                return None
            heads.setdefault(table.name, table.frame.iloc[:COMPARED_ROW_COUNT].copy())
            # The first row of each action is added, so that an action that the sample lacks was never logged.
            actions = table.frame[table.resolve(columns.action)].reset_index(drop=True).drop_duplicates()
            actions = actions[~actions.isin(seen)]
            seen = seen.append(pd.Index(actions, dtype=object))
            check_limit(table.name, len(seen), MAX_ACTIONS, "actions")
            rows = chosen[slice(*np.searchsorted(chosen, [offset, offset + len(table)]))] - offset
            rows = np.union1d(rows, actions.index).astype(np.int64)
            frames.append(table.frame.iloc[rows])
            indices.append(rows + offset)
            numbers = frames[-1].index
            row_names.append(
                numbers if len(dataset.paths) == 1 else numbers.astype(str) + f" of {table.name}"
            )
            offset += len(table)
    check_duplicate_parts(
        [Header(name, []) for name in heads], pd.concat(heads.values()), list(map(len, heads.values()))
    )
    frame = pd.concat(frames).astype(dict.fromkeys(frames[0].select_dtypes("category"), "category"))
    frame.index = row_names[0].append(row_names[1:])
    table, columns = read_log_table(frame, columns, name=dataset.name)
    return StreamedLog(dataset, columns, names, build_bandit_log(table, columns), np.concatenate(indices))
