import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask
from opecast.data.sequential.trajectories import from_arrays
from opecast.estimation.ranking.kernel_model import estimate_by_kernel_model
from opecast.estimation.ranking.logger import clone_logger, estimate_logged_return
from opecast.estimation.ranking.markov import select_history
from opecast.estimation.ranking.model_free import (
    estimate_by_importance,
    estimate_by_least_squares,
    estimate_by_table,
)
from opecast.estimation.ranking.multi_step import measure_multi_step_error
from opecast.estimation.ranking.regression import CrossValidatedRidge
from opecast.estimation.ranking.sample import StepSample
from opecast.functional.returns import Objective

HORIZON = 40


def build_task(arrays, policies, objective):
    log = from_arrays(arrays)
    return RankingTask(log, log.load_policies(policies), objective, logger=clone_logger(log, 0))


def simulate_line(act, episode_count, delay=0.0, jump_rate=0.0):
    """A point on a line pays its squared distance. A share `delay` of each command acts a step late."""
    random = np.random.default_rng(0)
    position, previous, rows = random.normal(0, 0.5, (episode_count, 1)), 0, []
    for step in range(HORIZON):
        action = random.uniform(-1, 1, position.shape) if act is None else act(torch.tensor(position)).numpy()
        noise = random.normal(0, 0.1, position.shape) + 2 * (random.random(position.shape) < jump_rate)
        next_position = 0.8 * position + (1 - delay) * action + delay * previous + noise
        rows.append(
            (
                position,
                action,
                -(position**2),
                next_position,
                0 * position,
                0 * position + (step == HORIZON - 1),
            )
        )
        position, previous = next_position, action
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return {
        name: np.hstack(column).reshape(-1, 1)
        for name, column in zip(names, zip(*rows, strict=True), strict=True)
    }


@pytest.mark.parametrize(
    ("system", "history"), [({"delay": 0.75}, History(action_lags=1)), ({"jump_rate": 0.06}, History())]
)
def test_kernel_model_values_policies_under_delay_and_jumps(system, history):
    policies = {
        str(gain): lambda states, gain=gain: (-gain * states).clamp(-1, 1) for gain in (0.1, 0.5, 1.7)
    }
    expected = [simulate_line(act, 1000, **system)["rewards"].sum() / 1000 for act in policies.values()]
    task = build_task(simulate_line(None, 100, **system), policies, Objective(1.0, HORIZON))
    assert select_history(task).history == history
    result = estimate_by_kernel_model(StepSample.draw(task, history), effort=0.5)
    assert result.values[:-1].tolist() == pytest.approx(expected, rel=0.2)
    assert result.values[:-1].argsort().tolist() == np.argsort(expected).tolist()


def test_workers_match_dynamic_programming_with_honest_errors(mdp):
    task = build_task(mdp.log(250), mdp.policies(), Objective(0.9, 10))
    sample, expected = StepSample.draw(task, History()), torch.tensor(mdp.returns(0.9, 10))
    for result in (
        estimate_by_table(task, History()),
        estimate_by_least_squares(sample),
        estimate_by_importance(task),
    ):
        errors = result.deviations.norm(dim=0)[:-1]
        assert ((result.values[:-1] - expected).abs() < 3.5 * errors).all() and (
            errors < 0.15 * expected
        ).all()


def test_history_advances_as_it_is_built():
    observations, actions = torch.randn(2, 7, 2, generator=torch.Generator().manual_seed(0))
    history = History(action_lags=2, change_lags=3, clock_length=5)
    states = history.build_states(observations, actions, torch.arange(7))
    torch.testing.assert_close(
        history.advance_states(states[:-1], actions[:-1], observations[1:]), states[1:]
    )
    assert not history.build_states(observations, actions, torch.zeros(7))[:, 2:].any()


def test_ridge_residuals_equal_scikit_learn_out_of_fold():
    features, folds = torch.randn(64, 3, generator=torch.Generator().manual_seed(0)), torch.arange(64) % 8
    targets = features[:, :1] + features[:, 1:2].square()
    fit = CrossValidatedRidge(features, folds, torch.full((1, 3), 5.0).double()).fit(targets)
    oracle = Ridge(5.0, fit_intercept=False).fit(features[folds > 0].numpy(), targets[folds > 0, 0].numpy())
    expected = targets[folds == 0, 0].numpy() - oracle.predict(features[folds == 0].numpy())
    assert fit.residuals[folds == 0, 0].numpy() == pytest.approx(expected, abs=1e-4)


def test_logged_return_is_the_mean_of_whole_episodes_with_its_standard_error():
    arrays = simulate_line(None, 30)
    task = build_task(arrays, {"zero": lambda states: 0 * states}, Objective(1.0, HORIZON))
    returns = arrays["rewards"].reshape(30, -1).sum(1)
    assert estimate_logged_return(task) == pytest.approx(
        (returns.mean(), returns.std(ddof=1) / 30**0.5), rel=1e-4
    )
    assert task.return_range[1] == 0 and estimate_by_table(task, History()) is None


def test_table_counts_a_reward_at_the_last_step_that_has_no_next_state():
    actions = np.random.default_rng(0).integers(2, size=(400, 3))
    is_last = np.tile([False, False, True], 400)
    arrays = {
        "observations": np.zeros((1200, 1)),
        "actions": actions.ravel(),
        "rewards": actions.ravel() * is_last,
    }
    policies = {"always": lambda states: torch.ones(len(states))}
    task = build_task(arrays | {"terminals": 0 * is_last, "timeouts": is_last}, policies, Objective(1.0, 3))
    history = select_history(task).history
    assert history.clock_length == 3
    assert estimate_by_table(task, history).values.tolist() == pytest.approx([1, 0.5], abs=0.08)


def test_multi_step_error_of_the_true_model_is_that_of_the_accumulated_noise():
    task = build_task(simulate_line(None, 2000), {"zero": lambda states: 0 * states}, Objective(1.0, HORIZON))

    def measure_error(decay):
        return measure_multi_step_error(task, History(), lambda states, actions: decay * states + actions)

    # After k steps the noise has the variance 0.01·Σ 0.64^j. The change also has the actions' and the start's.
    decays = 0.8 ** np.arange(1, 17)
    sums = (1 - decays**2) / 0.36
    changes = (0.01 + 1 / 3) * sums + (1 - decays) ** 2 * task.log.observations.var()
    assert measure_error(0.8) == pytest.approx(np.sqrt(0.01 * sums).sum() / np.sqrt(changes).sum(), rel=0.1)
    assert measure_error(1.05) > 1
