from contextlib import nullcontext

import numpy as np
import pytest
import torch
from lightning.fabric.utilities import move_data_to_device

from opecast.data.point_mass import controller
from opecast.data.sequential.spec import find_terminal_bounds
from opecast.data.sequential.trajectories import from_arrays
from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.lightning_modules.doubly_robust import DoublyRobust
from opecast.lightning_modules.dual_dice import DualDice
from opecast.lightning_modules.fqe import FittedQ
from opecast.lightning_modules.importance_sampling import ImportanceSampling
from opecast.lightning_modules.model_based import ModelBased
from opecast.lightning_modules.rollouts import RolloutTrace
from opecast.nn.stacked import ALL

ZERO_POLICY = {"stay": lambda states: torch.zeros(len(states), 1)}


def build_cycle_log(rewards, episodes=20):
    """A cycle through len(rewards) states, cut by a timeout every 5 steps."""
    states = np.tile(np.arange(5), episodes) % len(rewards)
    return {
        "observations": states[:, None].astype(float),
        "next_observations": (states[:, None] + 1.0) % len(rewards),
        "actions": np.zeros((len(states), 1)),
        "rewards": np.array(rewards, float)[states],
        "terminals": np.zeros(len(states), bool),
        "timeouts": np.arange(len(states)) % 5 == 4,
    }


@pytest.fixture(scope="module")
def mdp_log(mdp):
    return mdp.log()


@pytest.mark.parametrize(("discount", "horizon"), [(0.8, None), (1.0, 6)])
@pytest.mark.parametrize(
    ("kind", "steps", "settings"),
    [
        (ModelBased, 200, {"width": 32, "depth": 2, "rollouts": 2000, "teams": 1, "batch_parts": 1}),
        (
            ModelBased,
            200,
            {"width": 16, "depth": 2, "rollouts": 2000, "teams": 2, "batch_parts": 2, "caution": 0.01},
        ),
        (DoublyRobust, 500, {}),
        (DualDice, 800, {}),
    ],
)
def test_each_worker_matches_dynamic_programming(
    estimate_returns, mdp, mdp_log, kind, steps, settings, discount, horizon
):
    estimates = estimate_returns(kind, mdp_log, mdp.policies(), steps, discount, horizon, seeds=2, **settings)
    # DualDICE has no clock, so it only approximates a finite horizon.
    exact = not (kind is DualDice and horizon)
    tolerance = 0.05 if exact else 0.1
    for worker, values in zip(estimates.workers, estimates.values, strict=True):
        assert values.numpy() == pytest.approx(mdp.returns(discount, horizon), rel=tolerance), worker
    assert not estimates.diverged.any()
    assert estimates.converged.all() or not exact


def test_fqe_with_a_network_per_policy_matches_dynamic_programming(estimate_returns, mdp, mdp_log):
    estimates = estimate_returns(
        FittedQ, mdp_log, mdp.policies(), 400, 0.8, seeds=2, shared=False, hidden=(32, 32)
    )
    assert estimates.values.numpy() == pytest.approx(np.tile(mdp.returns(0.8, None), (2, 1)), rel=0.05)


@pytest.mark.parametrize(
    ("discount", "horizon", "value"), [(0.9, None, 10), (0.9, 5, 4.0951), (0.99, None, 100)]
)
@pytest.mark.parametrize("kind", [DoublyRobust, DualDice, ModelBased])
def test_timeout_does_not_stop_bootstrapping(estimate_returns, kind, discount, horizon, value):
    estimates = estimate_returns(
        kind, build_cycle_log([1]), ZERO_POLICY, 10, discount, horizon, batch_size=16
    )
    assert estimates.values.numpy() == pytest.approx(value, rel=1e-3)


def test_fqe_reports_convergence_on_a_long_horizon(estimate_returns):
    # Constant rewards are solved before any training, so here the reward comes once and lasts.
    log = build_cycle_log([0, 1])
    log["observations"][:] = log["rewards"][:] = 1
    log["observations"][::5] = 0
    log["rewards"][::5] = -3
    log["next_observations"][:] = 1
    early, late = (
        estimate_returns(FittedQ, log, ZERO_POLICY, steps, 0.99, batch_size=64, seeds=1)
        for steps in (20, 2000)
    )
    assert early.values.item() < 90 and not early.converged.any()
    assert late.values.item() == pytest.approx(96, rel=0.02) and late.converged.all()


@pytest.mark.parametrize(
    ("discount", "horizon", "share"),
    [
        (1.0, 1000, 0.02),
        (1.0, 20, 1 / 3 + 0.02 * 2 / 3),
        (0.95, None, (1 - 0.95**20) / 3 + 0.02 * 2 / 3),
        (1.0, 2, 0.05 + 0.02 * 0.95),
    ],
    ids=["long", "short", "discounted", "too few steps to repeat so often"],
)
def test_short_returns_oversample_early_steps(discount, horizon, share):
    log = build_cycle_log([0], episodes=2000)
    times = np.arange(10_000) % 1000
    log |= {"observations": times[:, None] + 0.0, "next_observations": times[:, None] + 1.0}
    data = TrajectoryDataModule(log | {"timeouts": times == 999}, ZERO_POLICY, discount, horizon)
    assert (data.backups.steps.observations < 20).float().mean() == pytest.approx(share, abs=0.007)


@pytest.mark.parametrize("kind", [DualDice, ModelBased])
def test_untrained_worker_is_not_converged(estimate_returns, example, kind):
    settings = {"learning_rate": 1e-6} | ({"muon_rate": 0.0, "rollouts": 1} if kind is ModelBased else {})
    assert not estimate_returns(kind, example.trajectories, example.policies, 2, **settings).converged.any()


@pytest.mark.parametrize("kind", [FittedQ, DoublyRobust, DualDice, ModelBased])
def test_divergence_is_reported_per_seed(example, kind):
    data = TrajectoryDataModule(example.trajectories, example.policies, horizon=3)
    worker = kind(data.spec)
    with torch.no_grad():
        for parameter in worker.parameters():
            parameter[0] = torch.nan
        estimates = worker.estimate(data.evaluation_batch())
    assert estimates.diverged[-3:].tolist() == [True, False, False]
    assert estimates.scores.isfinite().all()


def test_importance_weights_do_not_overflow():
    steps = 3000
    log = {
        "observations": np.zeros((steps, 1)),
        "actions": np.zeros(steps, int),
        "rewards": np.ones(steps),
        "terminals": np.zeros(steps, bool),
        "timeouts": np.arange(steps) % 1000 == 999,
        "action_log_probs": np.full(steps, np.log(1 / 3)),
    }
    data = TrajectoryDataModule(log, {"first": lambda states: torch.zeros(len(states))}, 0.99, 1000)
    with torch.autocast("cpu", torch.bfloat16):
        values = ImportanceSampling(data.spec).estimate(data.evaluation_batch()).values
    assert values.numpy() == pytest.approx(99.996, abs=1e-3)


def test_importance_sampling_by_hand_on_episodes_of_lengths_1_3_and_7():
    lengths = [1, 3, 7]
    times = np.concatenate([np.arange(length) for length in lengths])
    log = {
        "observations": times[:, None].astype(float),
        "actions": np.repeat([0, 1, 0], lengths),
        "rewards": np.repeat([5.0, 2.0, 1.0], lengths),
        "terminals": np.isin(np.arange(11), [0, 3, 10]),
        "action_log_probs": np.full(11, np.log(0.5)),
    }
    policy = {"leaning": lambda states: torch.tensor([0.25, 0.75]).expand(len(states), 2)}
    data = TrajectoryDataModule(log, policy, horizon=3)
    # The ratios are 1/2, 3/2 and 1/2 a step. The first episode takes a fifth of the weight with it as it ends.
    expected = (0.5 * 5 + 1.5 * 2 + 0.5) / 2.5 + 0.8 * (9 * 2 + 1) / 10 + 0.8 * (27 * 2 + 1) / 28
    assert ImportanceSampling(data.spec).estimate(data.evaluation_batch()).values.numpy() == pytest.approx(
        expected
    )


def test_doubly_robust_corrects_an_untrained_critic(mdp, mdp_log):
    log = mdp_log | {"action_log_probs": np.full(len(mdp_log["rewards"]), np.log(0.5))}
    data = TrajectoryDataModule(log, mdp.policies(), horizon=4)
    with torch.no_grad():
        fqe, _, doubly_robust = (
            DoublyRobust(data.spec, seeds=1).estimate(data.evaluation_batch()).values.numpy()
        )
    assert fqe != pytest.approx(mdp.returns(1, 4), rel=0.3)
    assert doubly_robust == pytest.approx(mdp.returns(1, 4), rel=0.05)


def test_rollouts_reproduce_transition_noise(estimate_returns):
    # x' = x/2 + noise, and the reward is -x². Rollouts of the mean would stay at 0 and earn 0.
    random, states = np.random.default_rng(0), np.zeros((500, 21))
    for step in range(20):
        states[:, step + 1] = states[:, step] / 2 + random.normal(size=500)
    log = build_cycle_log([0], episodes=2000) | {
        "observations": states[:, :-1].reshape(-1, 1),
        "next_observations": states[:, 1:].reshape(-1, 1),
        "rewards": -(states[:, :-1].ravel() ** 2),
        "timeouts": np.arange(10_000) % 20 == 19,
    }
    expected = -sum((1 - 0.25**step) / 0.75 for step in range(20))
    assert estimate_returns(
        ModelBased, log, ZERO_POLICY, 400, batch_size=256, width=32, teams=1, batch_parts=1
    ).scores.item() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("shift", [0, -2])
def test_out_of_distribution_policy_is_penalised(estimate_returns, example, shift):
    log = example.trajectories | {"rewards": example.trajectories["rewards"] + shift}
    policies = {"near": controller(0.5), "far": lambda states: torch.full((len(states), 1), 3.0)}
    statistics = estimate_returns(
        ModelBased, log, policies, 150, width=32, seeds=1, teams=1, batch_parts=1
    ).diagnostics
    assert statistics["written_off"][0] < 0.02 < 0.2 < statistics["written_off"][1]
    assert statistics["epistemic"][1] > 10 * statistics["epistemic"][0]
    assert statistics["return"][1] < statistics["return"][0]


@pytest.mark.parametrize(
    ("disagreement", "distance", "rate"), [(0.5, 9, 0), (3, 0.5, 0.002), (3, 9, 0.202), (9, 2, 0.108)]
)
def test_truncation_rate_is_bounded_by_disagreement(example, disagreement, distance, rate):
    model = ModelBased(TrajectoryDataModule(*example[:2]).spec, seeds=1, distrust=0.001, caution=0.1)
    ones = torch.ones(1, 1, 1, 30)
    statistics = model.summarise_rollouts(
        RolloutTrace(0 * ones, 0 * ones, ones, ones, disagreement * ones, distance * ones)
    )
    assert statistics["written_off"].item() == pytest.approx(
        1 - np.exp(-rate * np.arange(30)).mean(), abs=1e-6
    )


@pytest.mark.parametrize("is_out_of_distribution", [False, True])
def test_fading_applies_only_if_median_policy_is_out_of_distribution(
    estimate_returns, example, is_out_of_distribution
):
    others = (lambda states: torch.full((len(states), 1), 3.0)) if is_out_of_distribution else controller(0.6)
    policies = {"near": controller(0.5), "second": others, "third": others}
    statistics = estimate_returns(
        ModelBased,
        example.trajectories,
        policies,
        150,
        width=32,
        seeds=1,
        teams=1,
        batch_parts=1,
        fading=0.02,
    ).diagnostics
    assert statistics["written_off"][0] == pytest.approx(
        is_out_of_distribution * (1 - np.exp(-0.02 * np.arange(30)).mean()), abs=0.02
    )


def test_each_member_learns_from_its_own_part_of_a_batch(example):
    data = TrajectoryDataModule(*example[:2], batch_size=30, policy_actions=False)
    batch, model = data.training_batch(torch.Generator()), ModelBased(data.spec, seeds=2, batch_parts=3)
    losses = model.member_losses(batch, slice(2, 6))
    model.batch_parts = 1
    alone = [model.member_losses(batch.take(10 * (m % 3) + torch.arange(10)), ALL)[m] for m in range(2, 6)]
    torch.testing.assert_close(losses, torch.stack(alone))


def test_stop_bounds_are_found_from_the_log_alone():
    random = np.random.default_rng(0)
    following = random.normal(size=(5000, 3))
    terminals = (following[:, 0] > 2) | (following[:, 2] < -1.5)
    arrays = {"observations": np.zeros((5000, 3)), "actions": np.zeros((5000, 1)), "rewards": np.zeros(5000)}
    bounds, unexplained = find_terminal_bounds(
        from_arrays(arrays | {"next_observations": following, "terminals": terminals, "timeouts": ~terminals})
    )
    assert np.array(bounds) == pytest.approx(np.array([(2, -1, -1.5), (0, 1, 2)]), abs=0.02)
    assert unexplained == 0


@pytest.mark.parametrize("kind", [ModelBased, DoublyRobust, DualDice])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_training_step_stays_on_the_device(example, mdp, kind, discrete, monkeypatch):
    # A meta tensor has no values, so reading one on the host raises, as does mixing it with a host tensor.
    data = TrajectoryDataModule(*((mdp.log(100), mdp.policies()) if discrete else example[:2]), horizon=10)
    batch = move_data_to_device(data.training_batch(torch.Generator()), "meta")
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    monkeypatch.setattr(torch, "autocast", lambda device, enabled: nullcontext())
    losses = kind(data.spec).to("meta").member_losses(batch, ALL)
    losses.sum().backward()
    assert losses.device.type == "meta"
