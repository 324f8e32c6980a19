"""Guided collection: which rows of a pool to collect, and with which action, to best estimate a target's value.

The mean reward is modelled as s(x)·g(x, a), where s² is the ensemble's predictive variance and g is a Gaussian
process with constant noise. The posterior variance of the value on the pool then depends only on which inputs
are observed, so a whole batch can be selected before any of its rewards is known.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import BanditLog, Target
from opecast.data.bandit.tables import Pool
from opecast.estimation.bandit.records import AssessSummary, PoolRow
from opecast.estimation.bandit.row_tables import build_row_table, compute_target_costs
from opecast.estimation.bandit.screening import Screening
from opecast.functional.experimental_design import compute_posterior_factors, select_observations
from opecast.functional.uncertainty import Decomposition

LISTED_ROW_COUNT = 20
MAX_SELECTED_ROWS, MAX_CANDIDATES, MAX_LOGGED_ROWS, INDUCING_COUNT = 1000, 4000, 10_000, 384
# The noise variance of g, whose prior variance is 1.
NOISE_VARIANCE = 1.0
# The weight of the pool's mean in each row's predictive variance, which is unreliable where the log has no rows.
VARIANCE_SHRINKAGE = 0.25


class CollectionPlan(NamedTuple):
    """`order` permutes the pool's rows. `actions` and `gains` are in the pool's own order."""

    order: np.ndarray
    actions: np.ndarray
    gains: np.ndarray


def rank_pool(
    summary: AssessSummary,
    pool: Pool,
    uncertainty: Mapping[str, Decomposition],
    screening: Screening,
    encoding: BanditEncoding,
    seed: int,
) -> tuple[AssessSummary, pd.DataFrame]:
    """Return `summary` with each target's first rows to collect, and the whole pool in collection order."""
    log, features = screening.log, screening.complete_features(pool.features)
    columns = {
        name: dict(zip(("predicted", "epistemic", "aleatoric"), parts, strict=True))
        for name, parts in uncertainty.items()
    }
    tables, targets = [], dict(summary.targets)
    for name, table in build_row_table(pool.row_names, columns).groupby("target", observed=True):
        variances = (table["epistemic"] + table["aleatoric"]).to_numpy()
        target = pool.targets[name]
        table["predicted"] += compute_target_costs(log, target).numpy()
        plan = plan_collection(log, encoding, features, target, variances, seed)
        actions = plan.actions if log.labels is None else np.array(log.labels, object)[plan.actions]
        tables.append(table.assign(action=actions, gain=plan.gains).iloc[plan.order])
        first = tables[-1].head(LISTED_ROW_COUNT)
        rows = first["row"] if first["row"].dtype.kind in "iu" else first["row"].map(str)
        entries = map(PoolRow, rows.tolist(), first["epistemic"].tolist(), first["action"].tolist())
        targets[name] = replace(targets[name], collect_next=list(entries))
    return replace(summary, targets=targets), pd.concat(tables, ignore_index=True)


def plan_collection(
    log: BanditLog,
    encoding: BanditEncoding,
    features: pd.DataFrame,
    target: Target,
    variances: np.ndarray,
    seed: int,
    max_count: int = MAX_SELECTED_ROWS,
) -> CollectionPlan:
    """Order the contexts `features`, whose rewards have the predictive `variances`, for one target.

    The rows after the first `max_count` follow in random order, with an action sampled from the target and a NaN gain.
    """
    random = np.random.default_rng(seed)
    shuffled = random.permutation(len(features))
    slots = (target.mass.cumsum(1)[:, :-1] < random.random((len(features), 1))).sum(1)
    rows, candidate_slots, mass = _sample_candidates(target, shuffled, random)
    observed = np.arange(len(log)) if log.observed is None else np.flatnonzero(log.observed)
    logged = random.permutation(observed)[:MAX_LOGGED_ROWS]

    contexts = [
        encoding.contexts.transform(part) for part in (log.features.iloc[logged], features.iloc[rows])
    ]
    actions = np.concatenate([log.actions[logged], target.actions[rows, candidate_slots]])
    action_inputs = (
        encoding.scale_actions(actions[:, None])
        if log.labels is None
        else encoding.build_action_table()[encoding.get_action_codes(log.labels)[actions]]
    )
    inputs = torch.cat([_normalise_inputs(np.concatenate(contexts)), _normalise_inputs(action_inputs)], 1)
    logged_inputs, queries = inputs.split([len(logged), len(rows)])
    multiplicities = torch.full((len(logged),), len(observed) / len(logged), dtype=torch.float64)
    factors, remainders = compute_posterior_factors(
        queries, queries[:INDUCING_COUNT], logged_inputs, NOISE_VARIANCE, multiplicities
    )
    shrunk = (1 - VARIANCE_SHRINKAGE) * variances[rows] + VARIANCE_SHRINKAGE * variances.mean()
    # The weights exclude the reward's unit, whose square can overflow float32.
    scale = max(float(shrunk.mean()), np.finfo(float).tiny)
    weights = torch.from_numpy(mass * np.sqrt(shrunk / scale / NOISE_VARIANCE))
    count = min(max_count, len(np.unique(rows)))
    indices, reductions = (
        tensor.numpy()
        for tensor in select_observations(
            factors.float(),
            remainders.float(),
            weights.float(),
            NOISE_VARIANCE,
            torch.from_numpy(rows),
            count,
        )
    )
    selected, gains = rows[indices], np.full(len(features), np.nan)
    slots[selected], gains[selected] = candidate_slots[indices], scale * reductions.astype(float)
    order = np.concatenate([selected, shuffled[~np.isin(shuffled, selected)]])
    return CollectionPlan(order, target.actions[np.arange(len(features)), slots], gains)


def _sample_candidates(
    target: Target, shuffled: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, slots and shares of the value of at most MAX_CANDIDATES pairs, in random order."""
    sample = shuffled[:MAX_CANDIDATES]
    indices, slots = np.nonzero(target.mass[sample])
    mass = target.mass[sample[indices], slots].astype(float)
    # Priority sampling (Duffield et al. 2007): raising the retained masses to the threshold keeps sums unbiased.
    priorities = mass / (1 - random.random(len(mass)))
    order = np.argsort(-priorities)
    threshold = priorities[order[MAX_CANDIDATES]] if len(order) > MAX_CANDIDATES else 0.0
    kept = order[:MAX_CANDIDATES]
    return sample[indices[kept]], slots[kept], np.maximum(mass[kept], threshold) / len(sample)


def _normalise_inputs(values: np.ndarray) -> Tensor:
    """Scale a block of columns to a total variance of 1, so that contexts and actions count equally."""
    inputs = torch.from_numpy(values).double()
    centred = inputs - inputs.mean(0)
    return centred / centred.square().mean(0).sum().sqrt().clamp_min(1e-6)
