"""The fraction of changed decisions, and the gain on each."""

import numpy as np
import pytest
import torch
from scipy.special import expit

from opecast.data.bandit.columns import Always, Columns, Probabilities
from opecast.data.bandit.tables import read_bandit_log
from opecast.estimation.bandit.changes import (
    compute_logged_changes,
    compute_target_changes,
    estimate_gain_per_change,
)
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.values import estimate_logging_value, estimate_value


def test_never_treat_matches_efficient_estimate_of_effect_on_treated():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 5000)
    propensities = expit(x - 1)
    treated = (rng.random(len(x)) < propensities).astype(int)
    rewards = x + treated * (2 + x) + rng.normal(size=len(x))
    columns = Columns(action="a", reward="y", targets={"never": Always(0)})
    log = read_bandit_log({"a": treated, "y": rewards}, columns)
    arrays = rewards, (1 - treated) / (1 - propensities), x + treated * (2 + x), x**0, x, 0 * x, 0 * x
    evidence = Evidence(*map(torch.tensor, arrays))
    logging = estimate_logging_value(evidence._replace(weights=evidence.noise), log)
    changes = compute_logged_changes(log.targets["never"], log, evidence.weights)
    estimate = estimate_gain_per_change(estimate_value(evidence, log), logging, changes, 1.96)

    scores = (treated - (1 - treated) * propensities / (1 - propensities)) * (rewards - x) / treated.mean()
    error = np.std(scores - scores.mean() * treated / treated.mean()) / np.sqrt(len(x))
    assert changes.numpy() == pytest.approx(treated)
    assert estimate.value == pytest.approx(-scores.mean(), abs=0.1 * error)
    assert np.diff(estimate.interval) == pytest.approx(2 * 1.96 * error, rel=0.03)


def test_changes_are_total_variation_distances():
    frame = {"a": [0, 1] * 10, "y": range(20), "p0": [0.2] * 20, "p1": [0.8] * 20}
    targets = {"mixed": Probabilities("p"), "zero": Always(0)}
    log = read_bandit_log(frame, Columns(action="a", reward="y", targets=targets))
    mixed, zero = log.targets.values()
    weights = torch.tensor(mixed.at_logged / 0.5)
    assert float(compute_logged_changes(mixed, log, weights).mean()) == pytest.approx(0.3)
    assert compute_target_changes(mixed, zero, log).numpy() == pytest.approx(0.8)
    assert not compute_target_changes(mixed, mixed, log).any()


def test_continuous_decision_changes_where_action_differs():
    doses = np.arange(20) / 3
    frame = {"a": doses, "y": range(20), "capped": np.minimum(doses, doses[14]).astype(np.float32)}
    log = read_bandit_log(frame, Columns(action="a", reward="y", continuous=True, targets={"t": "capped"}))
    assert compute_logged_changes(log.targets["t"], log, torch.ones(20)).sum() == 5
