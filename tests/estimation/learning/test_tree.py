from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast.estimation.learning import tree
from opecast.estimation.learning.allocation import compute_mass, fit_allocation, select_actions
from opecast.estimation.learning.description import describe_leaf
from opecast.estimation.learning.tree import TreeSearch, find_round_number, predict_tree_scores
from opecast.estimation.results import resolve_private


def fit_tree(features, scores, depth):
    leaves = TreeSearch(features, np.ones(len(features))).fit(scores, depth)
    return leaves, predict_tree_scores(leaves, features).argmax(1)


@pytest.mark.parametrize("seed", range(3))
def test_two_levels_match_brute_force(seed, monkeypatch):
    monkeypatch.setattr(tree, "MIN_GAIN_SHARE", 0)
    rng = np.random.default_rng(seed)
    features, scores = (
        pd.DataFrame(rng.integers(3, size=(200, 3)).astype(float)).add_prefix("x"),
        rng.normal(size=(200, 3)),
    )
    masks = [features[column].to_numpy() > cut for column, cut in product(features, (0, 1))]

    def compute_best(rows, depth):
        splits = [
            compute_best(rows & mask, depth - 1) + compute_best(rows & ~mask, depth - 1)
            for mask in masks
            if depth
        ]
        return max([scores[rows].sum(0).max(), *splits])

    actions = fit_tree(features, scores, 2)[1]
    assert scores[np.arange(200), actions].sum() == pytest.approx(compute_best(np.ones(200, bool), 2))


def test_rules_name_labels_and_missing_values():
    rng = np.random.default_rng(0)
    age = np.where(rng.random(900) < 0.2, np.nan, rng.integers(25, 55, 900))
    features = pd.DataFrame({"age": age, "plan": pd.Categorical(rng.choice(["a", "b", "c"], 900))})
    best = (features["plan"] == "b").to_numpy() & ~(age > 40)
    leaves, actions = fit_tree(features, np.outer(best - 0.5, [0, 1]), 3)
    assert (actions == best).all()
    (rule,) = [resolve_private(describe_leaf(leaf, features, ())) for leaf in leaves if leaf.scores.argmax()]
    assert set(rule.split(" and ")) == {"plan = b", "(age <= 40 or missing)"}


def test_identifiers_and_rare_levels_are_never_named():
    people = pd.Categorical([f"{index // 30}@example.org" for index in range(3000)])
    features = pd.DataFrame({"person": people, "job": pd.Categorical(["mayor"] * 3 + ["clerk"] * 2997)})
    assert not TreeSearch(features, np.ones(3000)).conditions


@given(st.floats(-1e12, 1e12), st.floats(-1e12, 1e12))
def test_round_number_separates_its_bounds(first, second):
    low, high = sorted([first, second])
    assert low == high or low <= find_round_number(low, high) < high


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30), st.floats(0.01, 1))
def test_budget_goes_to_the_largest_positive_gains(gains, budget):
    scores, weights = np.outer(gains, [1.0, 0.0]), np.arange(1.0, len(gains) + 1)
    treated = compute_mass(scores, fit_allocation(scores, weights, 1, budget))[:, 0]
    expected = min(budget, np.average(scores[:, 0] > 0, weights=weights))
    assert np.average(treated, weights=weights) == pytest.approx(expected)
    assert (np.diff(treated[np.argsort(gains)]) >= 0).all()


def test_tied_rows_share_the_budget_whatever_their_order():
    scores, names = np.tile([0.0, 1.0], (5000, 1)), pd.RangeIndex(5000)
    allocation = fit_allocation(scores, np.ones(5000), 0, 0.3)
    actions = select_actions(scores, allocation, names)
    assert actions.mean() == pytest.approx(0.3, abs=0.02)
    assert (select_actions(scores, allocation, names[::-1]) == actions[::-1]).all()
