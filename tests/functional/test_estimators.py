import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from opecast.functional import estimators as e
from opecast.functional.slope import select_threshold


def tensor(*values):
    return torch.tensor(values, dtype=torch.float64)


def random_rows(seed, rows=200):
    rng = np.random.default_rng(seed)
    return [
        torch.tensor(part)
        for part in (rng.normal(size=rows), rng.exponential(size=rows), *rng.normal(size=(2, rows)))
    ]


def everything(rewards, weights, predicted, direct):
    logged, modelled = (rewards, weights), (rewards, weights, predicted, direct)
    return [
        e.dm(direct),
        e.snipw(*logged),
        e.dr(*modelled),
        e.sndr(*modelled),
        e.switch_dr(*modelled, 2.0),
        e.dros(*modelled, 2.0),
        e.ipw(*logged),
        e.clipped_ipw(*logged, 2.0),
        e.shrunk_ipw(*logged, 2.0),
    ]


@pytest.mark.parametrize("positions", [1, 3])
def test_estimators_agree_with_obp(positions):
    from obp import ope

    rng = np.random.default_rng(positions)
    rows, count = 500, 6
    dist = rng.dirichlet(np.ones(count), (rows, positions)).transpose(0, 2, 1)
    model = rng.random((rows, count, positions))
    action, position = rng.integers(count, size=rows), rng.integers(positions, size=rows)
    reward, pscore, every = rng.integers(2, size=rows), rng.uniform(0.05, 0.5, rows), np.arange(rows)
    given_to_obp = {
        "reward": reward,
        "action": action,
        "position": position,
        "pscore": pscore,
        "action_dist": dist,
        "estimated_rewards_by_reg_model": model,
    }
    ours = everything(
        torch.tensor(reward).double(),
        *e.discrete_inputs(
            *map(torch.tensor, (action, pscore, dist[every, :, position], model[every, :, position]))
        ),
    )
    theirs = [
        ope.DirectMethod(),
        ope.SelfNormalizedInverseProbabilityWeighting(),
        ope.DoublyRobust(),
        ope.SelfNormalizedDoublyRobust(),
        ope.SwitchDoublyRobust(tau=2.0),
        ope.DoublyRobustWithShrinkage(lambda_=2.0),
        ope.InverseProbabilityWeighting(),
    ]
    for estimate, oracle in zip(ours, theirs, strict=False):
        assert float(estimate.value) == pytest.approx(oracle.estimate_policy_value(**given_to_obp), abs=1e-6)
        np.testing.assert_allclose(estimate.terms, oracle._estimate_round_rewards(**given_to_obp), atol=1e-6)


def test_replay_agrees_with_obp_for_a_uniform_logger_and_a_deterministic_target():
    from obp.ope import ReplayMethod

    rng = np.random.default_rng(0)
    action, chosen, reward = rng.integers(4, size=300), rng.integers(4, size=300), rng.integers(2, size=300)
    oracle = ReplayMethod().estimate_policy_value(
        reward=reward, action=action, action_dist=np.eye(4)[chosen][..., None]
    )
    ours = e.replay(
        torch.tensor(reward).double(), torch.tensor(4.0 * (action == chosen)), torch.tensor(rng.random(300))
    )
    assert float(ours.value) == pytest.approx(oracle, abs=1e-6)


def test_replay_with_a_stochastic_target_samples_the_target():
    rng = np.random.default_rng(0)
    arm = rng.integers(2, size=50_000)
    weights = torch.tensor(np.where(arm, 0.7, 0.3) / 0.5)
    estimate = e.replay(torch.tensor(arm).double(), weights, torch.tensor(rng.random(len(arm))))
    assert float(estimate.value) == pytest.approx(0.7, abs=3 * float(estimate.standard_error))
    assert 0 < estimate.standard_error < 0.005


def test_hand_worked_values():
    rewards, weights = tensor(1, 0), tensor(1, 3)
    assert e.snipw(rewards, weights).value == 0.25
    assert e.clipped_ipw(tensor(1, 1), weights, 2).value == 1.5
    assert float(e.shrunk_ipw(tensor(1, 1), weights, 3).value) == pytest.approx((3 / 4 + 9 / 12) / 2)
    assert e.dr(tensor(0), tensor(10), tensor(0.5), tensor(0.5)).value == -4.5


@given(st.integers(0, 10**6))
def test_snipw_of_constant_rewards_is_that_constant_with_no_spread(seed):
    weights = random_rows(seed)[1]
    estimate = e.snipw(torch.ones_like(weights), weights)
    assert float(estimate.value) == pytest.approx(1, abs=1e-14)
    assert estimate.standard_error == 0


@given(st.integers(0, 10**6), st.floats(1e-3, 1e3))
def test_row_order_changes_nothing_and_a_new_unit_rescales(seed, unit):
    rewards, weights, predicted, direct = parts = random_rows(seed)
    order = torch.tensor(np.random.default_rng(seed).permutation(len(rewards)))
    shuffled = everything(*(part[order] for part in parts))
    rescaled = everything(unit * rewards, weights, unit * predicted, unit * direct)
    for plain, other, scaled in zip(everything(*parts), shuffled, rescaled, strict=True):
        torch.testing.assert_close(other.terms, plain.terms[order])
        torch.testing.assert_close(scaled.standard_error, unit * plain.standard_error)
        torch.testing.assert_close(scaled.value, unit * plain.value)


@pytest.mark.parametrize("target", [0.0, 0.3, 5.0])
def test_the_kernel_integrates_to_one_over_the_logged_range(target):
    area, _ = integrate.quad(
        lambda action: float(e.kernel_mass(tensor(action), tensor(target), 0.5, 0, 10)), 0, 10
    )
    assert area == pytest.approx(1, abs=1e-6)


def test_kernel_ipw_meets_its_closed_form():
    # With a reward of action², a Gaussian kernel at t gives t² + bandwidth².
    actions = torch.tensor(stats.norm.ppf((np.arange(100_000) + 0.5) / 100_000))
    weights = e.kernel_mass(actions, tensor(0.5), 0.3, -math.inf, math.inf) / torch.tensor(
        stats.norm.pdf(actions)
    )
    assert float(e.ipw(actions.square(), weights).value) == pytest.approx(0.25 + 0.09, abs=1e-4)


def test_slope_stops_before_the_bias_shows():
    def estimator(threshold):
        value, spread = {8: (1.0, 1.0), 4: (1.1, 0.3), 2: (1.2, 0.1), 1: (3.0, 0.05)}[threshold]
        return e.Estimate(tensor(value, value), tensor(-spread, spread))

    assert select_threshold(estimator, [8, 4, 2, 1]) == 2
