"""The estimator on random features, which needs no training."""

import numpy as np
import pytest
from scipy.stats import norm

from opecast.data.bandit.columns import Always, Columns
from opecast.data.bandit.tables import read_bandit_log
from opecast.data.episodes import read_episode_log
from opecast.estimation.bandit.checks.carryover import check_carryover
from opecast.estimation.bandit.checks.findings import select_verdict
from opecast.estimation.sequential.estimates import estimate_returns
from opecast.estimation.sequential.importance_sampling import compute_per_decision_scores
from tests.small_episodes import ROLES, compute_treated_value, simulate_episodes

TARGETS = {"A": Always("A"), "B": Always("B")}


def estimate_table(table, **options):
    return estimate_returns(read_episode_log(table, Columns(**ROLES | {"targets": TARGETS} | options)))


def list_failures(estimates):
    return [check.name for check in estimates.checks if not check.passed]


def assert_covered(estimate, expected, max_width):
    low, high = estimate.interval
    assert low < expected < high < low + max_width


def test_discounted_values_match_the_closed_form():
    estimates = estimate_table(simulate_episodes(1000), discount=0.8)
    assert_covered(estimates.targets["A"], 0, 0.5)
    assert_covered(estimates.targets["B"], compute_treated_value(discount=0.8), 0.5)
    assert list_failures(estimates) == []
    assert select_verdict(estimates.findings["B"]) == "reliable"


def test_delayed_effect_fails_the_markov_check_and_is_estimated_with_history():
    estimates = estimate_table(simulate_episodes(1000, horizon=6, delay=2))
    assert "markov" in list_failures(estimates)
    assert_covered(estimates.targets["B"], compute_treated_value(6, delay=2), 1.5)


def test_episodes_cut_off_by_their_state_do_not_bias_the_values():
    table = simulate_episodes(1500)
    is_lost = (np.random.default_rng(0).random(len(table)) < 0.35) & (table["x"] > 0.3)
    estimates = estimate_table(
        table[is_lost.groupby(table["id"]).cumsum() == is_lost].assign(end=0), terminal="end"
    )
    assert_covered(estimates.targets["B"], compute_treated_value(), 0.7)
    assert_covered(estimates.logging, table.groupby("id")["y"].sum().mean(), 0.5)


@pytest.mark.parametrize("horizon", [None, 4])
def test_random_lengths_count_as_cut_off_only_under_a_horizon(horizon):
    estimates = estimate_table(simulate_episodes(1000).query("t <= id % 4"), horizon=horizon)
    ended = np.mean([compute_treated_value(length) for length in (1, 2, 3, 4)])
    assert_covered(estimates.targets["B"], compute_treated_value() if horizon else ended, 1.0)
    assert list_failures(estimates) == ["endings"] * bool(horizon)


def test_logger_that_saw_a_hidden_state_does_not_confound():
    estimates = estimate_table(simulate_episodes(1000, confounding=1.0), context=[])
    assert_covered(estimates.targets["B"], compute_treated_value(), 0.8)


def test_continuous_action():
    table = simulate_episodes(500, effect=0)
    doses = np.random.default_rng(0).normal(size=len(table))
    table = table.assign(arm=doses, p=norm.pdf(doses), y=table["x"] - (doses - 1) ** 2)
    estimates = estimate_table(table, continuous=True, targets={"half": Always(0.5)})
    assert_covered(estimates.targets["half"], -1, 0.7)


def test_unlogged_action_is_unsupported():
    estimates = estimate_table(simulate_episodes(), targets={"C": Always("C")})
    assert select_verdict(estimates.findings["C"]) == "unsupported"
    assert estimates.targets["C"].interval == pytest.approx(estimates.inputs.log.return_range)


def test_target_that_drifts_beyond_the_logged_states_is_not_reliable():
    estimates = estimate_table(simulate_episodes(horizon=15, effect=2, decay=1, confounding=0))
    assert "extrapolation" in list_failures(estimates)
    assert all(select_verdict(findings) != "reliable" for findings in estimates.findings.values())


def test_columns_from_after_the_decision_are_left_out():
    table = simulate_episodes(horizon=5)
    table = table.assign(next_x=table["x"].shift(-1)).query("t < 4")
    table["total"] = table.groupby("id")["y"].transform("sum")
    estimates = estimate_table(table, context=["*"], step="t")
    assert not {"next_x", "total"} & set(estimates.inputs.log.decisions.features)
    assert list_failures(estimates) == ["leaks"]


def test_per_decision_scores_match_their_definitions():
    table = simulate_episodes(30)
    ratios, rewards = ((table["arm"] == "B") / table["p"]).to_numpy(), table["y"].to_numpy().reshape(-1, 4)
    plain, weighted = compute_per_decision_scores(read_episode_log(table, Columns(**ROLES)), ratios)
    products = ratios.reshape(-1, 4).cumprod(1)
    np.testing.assert_allclose(plain, (products * rewards).sum(1))
    assert weighted.mean() == pytest.approx(np.average(rewards, 0, products).sum())


@pytest.mark.parametrize("propensity", ["p", None])
@pytest.mark.parametrize("effect", [0.0, 0.3])
def test_one_step_check_names_the_flag_only_if_actions_change_later_contexts(effect, propensity):
    table = simulate_episodes(effect=effect, confounding=1.5).sample(frac=1, random_state=0)
    findings = check_carryover(
        read_bandit_log(table, Columns(**ROLES | {"episode": None, "propensity": propensity}))
    )
    assert ["--episode id" in finding.reason for finding in findings] == [True] * bool(effect)
