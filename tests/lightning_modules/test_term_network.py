"""The default ensembles' accuracy and calibration, on simulated logs with known means."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor

import opecast
from opecast.callbacks import UncertaintyDecomposition
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.datamodules import LoggedDataModule
from opecast.functional.likelihoods import compute_mixture_moments
from opecast.lightning_modules import BehaviourEnsemble, RewardEnsemble
from opecast.nn import TermNetwork


def fit_and_predict(module_class, frame):
    data = LoggedDataModule(read_bandit_log(frame, Columns(["x*"], "a", "y")))
    torch.manual_seed(0)
    module, callback = module_class(data.spec, members=10), UncertaintyDecomposition()
    trainer = Trainer(
        accelerator="cpu", max_steps=300, limit_val_batches=0, callbacks=[callback], logger=False,
        enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(module, data)
    trainer.predict(module, data)
    return trainer, [part[:, 0].numpy() for part in callback.result]


@pytest.fixture(scope="module")
def sparse_world():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(3000, 12))
    propensities = expit(2 * (inputs[:, 0] > 0) - 1 + inputs[:, 1])
    actions = rng.random(3000) < propensities
    means = np.abs(inputs[:, 0]) + (inputs[:, 1] > 0.3) * inputs[:, 2] + actions * (1 + inputs[:, 3])
    noise = np.where(inputs[:, 4] > 0, 0.6, 0.2)
    frame = pd.DataFrame(inputs).add_prefix("x").assign(a=actions.astype(int), y=rng.normal(means, noise))
    return frame, means, noise, np.where(actions, propensities, 1 - propensities)


@pytest.fixture(scope="module")
def fitted(sparse_world):
    return fit_and_predict(RewardEnsemble, sparse_world[0])


def test_error_on_unseen_rows_is_below_that_of_boosted_trees(sparse_world, fitted):
    (frame, means, *_), (predicted, *_) = sparse_world, fitted[1]
    trees = HistGradientBoostingRegressor(max_iter=150, max_leaf_nodes=8).fit(
        frame.drop(columns="y")[600:], frame["y"][600:]
    )
    assert np.std((predicted - means)[:600]) < 0.7 * np.std(
        trees.predict(frame.drop(columns="y")[:600]) - means[:600]
    )


def test_epistemic_variance_matches_the_error_and_aleatoric_variance_the_noise(sparse_world, fitted):
    (_, means, noise, _), (predicted, epistemic, aleatoric) = sparse_world, fitted[1]
    assert 0.6 < epistemic.mean() / np.mean((predicted - means) ** 2) < 1.6
    assert aleatoric.mean() == pytest.approx(np.mean(noise**2), rel=0.1)
    assert aleatoric[noise == 0.6].mean() > 3 * aleatoric[noise == 0.2].mean()


def test_checkpoint_keeps_the_terms_and_the_calibration(sparse_world, fitted, tmp_path):
    trainer, rows = fitted[0], sparse_world[0][:20]
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    loaded = opecast.load_checkpoint(tmp_path / "model.ckpt")
    pd.testing.assert_frame_equal(loaded.predict(rows, 1), trainer.lightning_module.predict(rows, 1))
    assert (loaded.best.variance_scales != 1).all()


def test_behaviour_ensemble_learns_a_step_in_the_propensity(sparse_world):
    predicted = fit_and_predict(BehaviourEnsemble, sparse_world[0])[1][0]
    assert np.std(predicted - sparse_world[3]) < 0.25 * sparse_world[3].std()


def test_effect_on_a_mostly_zero_reward_equals_the_difference_of_means():
    rng = np.random.default_rng(0)
    actions = rng.integers(0, 2, 3000)
    rewards = (rng.random(3000) < 0.02 + 0.03 * actions) * rng.lognormal(4, 0.7, 3000)
    frame = pd.DataFrame({"x": rng.normal(size=3000), "a": actions, "y": rewards})
    predicted, _, aleatoric = fit_and_predict(RewardEnsemble, frame)[1]
    for action in (0, 1):
        assert predicted[actions == action].mean() == pytest.approx(
            rewards[actions == action].mean(), abs=0.25
        )
    assert aleatoric.mean() == pytest.approx(rewards.var(), rel=0.1)


def test_validation_metrics_exclude_rows_with_a_missing_reward():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=400), "a": rng.integers(0, 2, 400)})
    frame["y"] = (frame["x"] + rng.normal(0, 0.1, 400)).where(rng.random(400) < 0.7)
    trainer, _ = fit_and_predict(RewardEnsemble, frame)
    trainer.limit_val_batches = 1.0
    (metrics,) = trainer.validate(trainer.lightning_module, trainer.datamodule, verbose=False)
    assert metrics["squared_error"] == pytest.approx(0.01, rel=0.5)
    assert metrics["log_likelihood"] > 0.5


def test_mixture_has_the_location_as_its_mean_and_sends_it_no_gradient():
    net = TermNetwork(3, 4, 2, (8,), components=3)
    outputs = net(torch.randn(3, 5, 4)).mT
    torch.testing.assert_close(compute_mixture_moments(outputs[:, :9])[0], outputs[:, 9])
    outputs[:, :9].sum().backward()
    assert not any(parameter.grad.any() for parameter in net.parts[0].parameters())


def test_lightning_loads_a_released_checkpoint_with_the_plain_architecture():
    path = Path(__file__).parents[1] / "runs" / "released" / "reward-format-1.ckpt"
    module = RewardEnsemble.load_from_checkpoint(path, weights_only=True)
    assert module.hparams["plain"]
    torch.testing.assert_close(module.state_dict(), opecast.load_checkpoint(path).state_dict())


def test_epistemic_variance_includes_the_error_of_level_means():
    rng = np.random.default_rng(0)
    levels = rng.integers(300, size=3000)
    means = rng.normal(0, 0.8, 300)[levels]
    frame = pd.DataFrame(
        {
            "x_store": [f"store {level}" for level in levels],
            "a": rng.integers(0, 2, 3000),
            "y": rng.normal(means),
        }
    )
    predicted, epistemic, _ = fit_and_predict(RewardEnsemble, frame)[1]
    assert 0.6 < epistemic.mean() / np.mean((predicted - means) ** 2) < 1.6
