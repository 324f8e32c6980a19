import numpy as np
import pandas as pd
import pytest
import torch

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit import collection
from opecast.functional.experimental_design import (
    compute_kernel,
    compute_posterior_factors,
    select_observations,
)


def plan_rows(
    logged_contexts, logged_actions, contexts, mass, variances=1.0, max_count=40, labels=("a", "b")
):
    rewards = np.linspace(0, 1, len(logged_actions))
    log = BanditLog("log", pd.DataFrame({"x": logged_contexts}), logged_actions, rewards, labels)
    target = Target(np.tile([0, 1], (len(contexts), 1)), np.tile(mass, (len(contexts), 1)), None)
    features, variances = pd.DataFrame({"x": contexts}), np.broadcast_to(variances, len(contexts))
    return collection.plan_collection(
        log, BanditEncoding.fit([log]), features, target, variances, 0, max_count
    )


def test_gains_equal_the_exact_posterior_variance_reductions():
    inputs = 2 * torch.randn(30, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weights, kernel = torch.linspace(0, 1, 30, dtype=torch.float64), compute_kernel(inputs, inputs)

    def compute_variance(rows):
        cross, noise = kernel[rows] @ weights, 0.5 * torch.eye(len(rows))
        return float(
            weights @ kernel @ weights - cross @ torch.linalg.solve(kernel[rows][:, rows] + noise, cross)
        )

    observed = list(range(10))
    factors = compute_posterior_factors(inputs, inputs, inputs[observed], 0.5, torch.ones(10))
    indices, gains = select_observations(*factors, weights, 0.5, torch.arange(30), 5)
    for step, (index, gain) in enumerate(zip(indices.tolist(), gains.tolist(), strict=True)):
        remaining = {
            row: compute_variance([*observed, row]) for row in set(range(30)) - set(indices[:step].tolist())
        }
        assert index == min(remaining, key=remaining.get)
        assert gain == pytest.approx(compute_variance(observed) - remaining[index], rel=0.01)
        observed.append(index)


def test_batch_covers_both_unlogged_regions_and_skips_an_outlier():
    contexts = np.r_[np.linspace(-3, 3, 299), 50]
    plan = plan_rows(np.linspace(-1, 1, 400), np.zeros(400, int), contexts, [1.0, 0.0], max_count=10)
    first = contexts[plan.order[:10]]
    assert min((first < -1).sum(), (first > 1).sum()) >= 4 and first.max() < 50
    assert sorted(plan.order) == list(range(300)) and not plan.actions.any()
    assert np.isfinite(plan.gains).sum() == 10


@pytest.mark.parametrize("labels", [("a", "b"), None])
@pytest.mark.parametrize("max_candidates", [4000, 100])
def test_stochastic_target_gets_the_action_that_the_log_lacks(labels, max_candidates, monkeypatch):
    monkeypatch.setattr(collection, "MAX_CANDIDATES", max_candidates)
    contexts, actions = np.linspace(-1, 1, 200), (np.arange(200) % 50 == 0).astype(int)
    plan = plan_rows(contexts, actions, contexts, [0.7, 0.3], max_count=20, labels=labels)
    assert plan.actions[plan.order[:20]].mean() > 0.9 and len(set(plan.order)) == 200


def test_noisier_contexts_get_more_rows_in_any_reward_unit():
    contexts = np.linspace(-3, 3, 200)
    plans = [
        plan_rows(
            contexts[::10], np.zeros(20, int), contexts, [1.0, 0.0], unit * np.where(contexts > 0, 25.0, 1.0)
        )
        for unit in (1.0, 2.0**100)
    ]
    assert (contexts[plans[0].order[:40]] > 0).mean() > 0.7
    np.testing.assert_allclose(plans[1].gains, 2.0**100 * plans[0].gains, rtol=1e-4)
