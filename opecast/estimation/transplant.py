"""DataCOPE's Figure 3 and Tables 2 and 3: snapshots of the records, tested on the recipients that MELD chose later."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch

from opecast.data.liver.decisions import Decisions
from opecast.data.liver.meld import get_era
from opecast.estimation.bandit.basis import expand_column
from opecast.estimation.bandit.records import Headline
from opecast.estimation.bandit.snapshots import SubgroupSeries, measure_subgroup, select_distinct_subgroups
from opecast.estimation.bandit.subgroups import find_subgroups, select_held_out_rows
from opecast.estimation.observation import fit_follow_up_probabilities
from opecast.functional.unit_scores import UnitScores
from opecast.utilities.errors import InputError

MIN_REPRESENTED_SHARE = 0.95
MEASURES = ["epistemic", "aleatoric", "residual"]
FORECAST_COLUMNS = {
    "DataCOPE": ["epistemic", "aleatoric"],
    "without epistemic": ["aleatoric"],
    "without aleatoric": ["epistemic"],
    "without decomposition": ["total"],
}


@dataclass(frozen=True)
class Snapshot:
    """The means of one snapshot's predictions for the test period's recipients."""

    at: str
    era: str
    rows: int
    predicted: float
    epistemic: float
    aleatoric: float
    residual: float
    correlations: dict[str, float]
    strict_meld: Headline


@dataclass(frozen=True)
class SubgroupSnapshot:
    at: str
    measures: dict[str, float | None] = field(metadata={"inline": True})


@dataclass(frozen=True)
class ObservedSurvival:
    rows: int
    value: float
    stderr: float
    highest_meld_share: float


@dataclass(frozen=True, kw_only=True)
class TransplantSummary:
    format: int = 1
    file: str
    simulated: bool
    horizon: float
    deaths_only: bool
    patients: int
    left_out: dict[str, int]
    censored_share: float
    test: ObservedSurvival
    snapshots: list[Snapshot]
    subgroups: list[SubgroupSeries[SubgroupSnapshot]]


def fit_censoring(decisions: Decisions) -> np.ndarray:
    """Return each recipient's probability of still being followed, given the features and the transplant's date."""
    features = decisions.get_patients(decisions.chosen).assign(date=decisions.dates.astype(float))
    inputs = np.hstack([expand_column(cells) for _, cells in features.items()])
    probabilities = fit_follow_up_probabilities(inputs, decisions.followed, decisions.censored)
    # The weights of the uncensored patients average 1, unless some patients could never be followed to the horizon.
    represented = UnitScores(torch.from_numpy(~decisions.censored / probabilities))
    if represented.mean + 3 * represented.standard_error < MIN_REPRESENTED_SHARE:
        raise InputError(
            f"Follow-up is too short for this horizon: the patients whose survival is known stand for only "
            f"{represented.mean:.0%} of those transplanted from {decisions.dates[0]} to {decisions.dates[-1]}. "
            "Give a shorter --horizon."
        )
    return probabilities


def summarise_survival(test: Decisions, weights: np.ndarray) -> ObservedSurvival:
    years, meld_share = (
        UnitScores(torch.from_numpy(test.years), torch.from_numpy(weights)),
        np.mean(test.select_by_meld() == test.chosen),
    )
    return ObservedSurvival(len(test), years.mean, years.standard_error, float(meld_share))


def summarise_snapshot(
    date: np.datetime64, row_count: int, predictions: pd.DataFrame, strict_meld: Headline, seed: int
) -> Snapshot:
    """`predictions` has the ensemble's output for each test recipient, with its `residual` and censoring `weight`."""
    predicted, epistemic, aleatoric = predictions[["mean", "epistemic", "aleatoric"]].mean().tolist()
    residual = float((predictions["residual"] * predictions["weight"]).sum() / predictions["weight"].sum())
    correlations = _correlate_forecasts(predictions, select_held_out_rows(len(predictions), seed))
    return Snapshot(
        str(date),
        get_era(date),
        row_count,
        predicted,
        epistemic,
        aleatoric,
        residual,
        correlations,
        strict_meld,
    )


def summarise_subgroups(
    features: pd.DataFrame, predictions: Mapping[str, pd.DataFrame], seed: int
) -> list[SubgroupSeries[SubgroupSnapshot]]:
    """Table 3: the paper's subgroup, and those with a high epistemic variance in any snapshot's `predictions`."""
    searches = (
        find_subgroups(features, frame["epistemic"].to_numpy(), seed) for frame in predictions.values()
    )
    found, held_out = (
        select_distinct_subgroups(features, itertools.chain(*searches)),
        select_held_out_rows(len(features), seed),
    )
    # The paper's subgroup has a large weight difference. It gives no threshold, so this is the top decile.
    threshold = round(features["weight_difference"].quantile(0.9))
    masks = {f"weight_difference > {threshold}": features["weight_difference"].to_numpy() > threshold} | found
    return [
        SubgroupSeries(
            rule,
            rule in found,
            float(mask.mean()),
            [
                SubgroupSnapshot(
                    date, measure_subgroup(frame[MEASURES], mask, held_out * frame["weight"].to_numpy())
                )
                for date, frame in predictions.items()
            ],
        )
        for rule, mask in masks.items()
    ]


def _correlate_forecasts(predictions: pd.DataFrame, held_out: np.ndarray) -> dict[str, float]:
    """Table 2: Pearson's r of the residual with a linear forecast of it (Eq. 9), fitted on the other half."""
    frame = predictions.assign(total=predictions["epistemic"] + predictions["aleatoric"], constant=1.0)
    frame, held_out = frame[frame["weight"] > 0], held_out[frame["weight"] > 0]
    correlations, weights = {}, frame["weight"].to_numpy()
    for name, columns in FORECAST_COLUMNS.items():
        design, residuals = frame[[*columns, "constant"]].to_numpy(), frame["residual"].to_numpy()
        roots = np.sqrt(weights * ~held_out)
        forecast = design[held_out] @ np.linalg.lstsq(roots[:, None] * design, roots * residuals)[0]
        covariance = np.cov(forecast, residuals[held_out], aweights=weights[held_out])
        varies = forecast.std() > 0 and residuals[held_out].std() > 0
        correlations[name] = (
            float(covariance[0, 1] / covariance.diagonal().prod() ** 0.5) if varies else math.nan
        )
    return correlations
