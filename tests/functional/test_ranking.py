import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from opecast.functional.rank_uncertainty import (
    compute_best_probabilities,
    compute_rank_intervals,
    select_credible_set,
)
from opecast.functional.ranking import (
    compute_luce_scores,
    compute_majority_vote,
    compute_mean_win_probability,
    compute_quantile_positions,
    compute_regret_at_k,
    compute_spearman,
)
from opecast.functional.returns import Objective, compute_expected_return
from opecast.functional.stepwise_weights import compute_episode_times, compute_normalised_weights
from opecast.metrics.ranking import RegretAtK, Spearman
from opecast.optim.muon import orthogonalize_matrices

tied_pairs = st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=30)


@pytest.mark.filterwarnings("ignore::scipy.stats.ConstantInputWarning")
@given(tied_pairs)
def test_spearman_matches_scipy(pairs):
    scores, truth = torch.tensor(pairs).double().T
    assert compute_spearman(scores, truth).item() == pytest.approx(
        stats.spearmanr(scores, truth)[0], abs=1e-12, nan_ok=True
    )


def test_spearman_with_large_groups_of_ties():
    truth = torch.arange(100_000.0)
    metric = Spearman(len(truth))
    metric.update(truth.long(), (truth >= 50_000).float(), truth)
    assert metric.compute().item() == pytest.approx(0.75**0.5)


def test_metrics_count_a_policy_once_rank_nan_last_and_skip_unknown_truth():
    scores, truth = torch.tensor([torch.nan, 1, 3, 2, 9]), torch.tensor([10, 0, 4, 8, torch.nan])
    metrics = [Spearman(5), RegretAtK(5, k=1), RegretAtK(5, k=2)]
    for metric in metrics:
        for ids in (torch.tensor([0, 1, 2]), torch.tensor([3, 4, 0])):
            metric.update(ids, scores[ids], truth[ids])
    expected = [stats.spearmanr([0, 1, 3, 2], [10, 0, 4, 8])[0], 0.6, 0.2]
    assert [metric.compute().item() for metric in metrics] == pytest.approx(expected)


def test_the_states_of_two_processes_merge_with_a_padded_policy_counted_once():
    scores, truth = torch.tensor([1.0, 3, 2]), torch.tensor([0.0, 1, 2])
    first, second = Spearman(3), Spearman(3)
    for metric, ids in ((first, torch.tensor([0, 2])), (second, torch.tensor([1, 0]))):
        metric.update(ids, scores[ids], truth[ids])
    first.merge_state(second)
    assert first.compute().item() == pytest.approx(0.5)


def test_regret_breaks_ties_pessimistically():
    assert compute_regret_at_k(torch.ones(3), torch.tensor([5.0, 1, 3]), k=2) == 0.5


def test_scores_from_comparisons():
    strengths = torch.tensor([0.5, -1.5, 1.0], dtype=torch.float64)
    wins = (strengths[:, None] - strengths).sigmoid()
    assert compute_mean_win_probability(wins)[0] == pytest.approx((wins[0, 1] + wins[0, 2]) / 2)
    assert compute_luce_scores(wins).numpy() == pytest.approx(strengths.numpy(), abs=0.02)
    assert compute_majority_vote(torch.tensor([[1.0, 2, 3], [1, 2, 3], [900, 2, 1]])).tolist() == [0, 0.5, 1]


@given(st.lists(st.integers(-5, 5), min_size=1, max_size=8))
def test_quantile_positions_keep_the_order_of_any_values(reference):
    positions = compute_quantile_positions(torch.arange(-8, 8, 0.5), torch.tensor(sorted(reference)).float())
    assert (positions.diff() > 0).all()


@given(st.sampled_from([0.0, 0.5, 0.9, 1.0]), st.integers(1, 40), st.integers(1, 20), st.floats(0, 1))
def test_a_return_is_extended_past_the_steps_given(discount, horizon, given_steps, hazard):
    rewards, hazards = (
        torch.full((given_steps,), 2.0),
        torch.full((given_steps,), hazard, dtype=torch.float64),
    )
    expected = sum(2 * (discount * (1 - hazard)) ** step for step in range(horizon))
    assert compute_expected_return(rewards, hazards, Objective(discount, horizon)).item() == pytest.approx(
        expected
    )


@given(st.lists(st.lists(st.floats(-3, 3), min_size=1, max_size=7), min_size=1, max_size=5))
def test_weights_of_ragged_episodes_equal_those_of_a_padded_table(episodes):
    times = compute_episode_times(
        torch.tensor([step == 0 for episode in episodes for step in range(len(episode))])
    )
    padded = np.exp([[*np.cumsum(episode), *[-np.inf] * (7 - len(episode))] for episode in episodes])
    expected = (padded / padded.sum(0).clip(1e-300))[padded > 0]
    assert compute_normalised_weights(torch.tensor(np.concatenate(episodes)), times).numpy() == pytest.approx(
        expected
    )


def test_muon_keeps_the_singular_vectors_and_evens_the_values():
    generator = torch.Generator().manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(2, 8, 8, generator=generator)).Q
    core = left.T @ orthogonalize_matrices((left * torch.logspace(-1, 0, 8) @ right.T)[None])[0] @ right
    assert (core - core.diag().diag()).abs().max() < 1e-4
    assert 0.6 < core.diag().min() < core.diag().max() < 1.25


def test_intervals_and_shortlist_follow_the_draws():
    # The first two policies swap ranks, and the third is always last.
    returns, order = torch.tensor([[10.0, 8, 0], [8, 10, 0]]).repeat(50, 1), torch.arange(3)
    assert compute_rank_intervals(returns, order, 0.9).tolist() == [[1, 2], [1, 2], [3, 3]]
    assert select_credible_set(compute_best_probabilities(returns), 0.95).tolist() == [0, 1]
