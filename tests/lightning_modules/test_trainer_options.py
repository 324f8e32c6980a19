"""The modules learn under stock Trainer options and callbacks."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, Trainer, callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from opecast.callbacks.ranking_quality import RankingQuality
from opecast.callbacks.uncertainty import UncertaintyDecomposition
from opecast.data.bandit.encoding import build_tensor_spec
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.data.bandit.targets import Always
from opecast.datamodules.logged import LoggedDataModule
from opecast.datamodules.policy_pairs import PolicyPairDataModule
from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.lightning_modules import ensemble
from opecast.lightning_modules.model_based import ModelBased
from opecast.lightning_modules.ranker import PolicyRanker
from opecast.lightning_modules.reward_ensemble import RewardEnsemble
from opecast.utilities.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
TRAINER_OPTIONS = {
    "default": lambda: {"logger": CSVLogger("logs"), "enable_checkpointing": True, "num_sanity_val_steps": 2},
    "accumulation": lambda: {"accumulate_grad_batches": 2, "limit_val_batches": 1},
    "norm_clipping": lambda: {"gradient_clip_val": 0.5, "precision": "bf16-mixed"},
    "value_clipping": lambda: {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
    "loss_scaling": lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 128))},
    "step_validation": lambda: {"val_check_interval": 25, "check_val_every_n_epoch": None},
    "epochs": lambda: {"max_steps": -1, "max_epochs": 4, "limit_train_batches": 12},
}


@pytest.fixture(autouse=True)
def isolate_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def build_trainer(*callbacks, **options):
    defaults = {"max_steps": 45, "logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return Trainer(accelerator="cpu", callbacks=list(callbacks), **quiet, **defaults | options)


def build_data(slope=1.0, **settings):
    """The mean reward is `slope` times x, and the noise has standard deviation 0.2."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=500)
    frame = pd.DataFrame({"x": x, "arm": rng.choice(["A", "B"], 500), "y": rng.normal(slope * x, 0.2)})
    log = read_bandit_log(
        frame.set_axis(range(1000, 1500)), Columns(["x"], "arm", "y", targets={"new": Always("A")})
    )
    return LoggedDataModule(log, batch_size=32, **settings)


def build_ensemble(data, cls=RewardEnsemble, **settings):
    return cls(
        data.spec, **{"members": 5, "hidden": (16,), "components": 1, "learning_rate": 0.03} | settings
    )


def measure_slope(module):
    return module.predict(pd.DataFrame({"x": [-0.5, 0.5]}), "A")["mean"].diff().iloc[1]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", TRAINER_OPTIONS)
def test_ensemble_learns(name, chunked, monkeypatch):
    monkeypatch.setattr(ensemble, "CPU_CHUNK_FLOAT_COUNT", 2000 if chunked else 10**9)
    module = build_ensemble(data := build_data())
    trainer = build_trainer(UncertaintyDecomposition(), **TRAINER_OPTIONS[name]())
    trainer.fit(module, data)
    assert measure_slope(module) == pytest.approx(1, abs=0.2)
    assert trainer.callback_metrics["squared_error"] < 0.25


@pytest.mark.parametrize("name", ["default", "accumulation", "norm_clipping", "loss_scaling", "epochs"])
@pytest.mark.parametrize("module_class", [ModelBased, PolicyRanker])
def test_ranking_module_learns(module_class, name, example):
    settings = {"truth": example.returns, "steps_per_epoch": 15}
    if module_class is ModelBased:
        data = TrajectoryDataModule(*example[:2], batch_size=64, policy_actions=False, **settings)
        module = ModelBased(data.spec, seeds=1, width=8, depth=2, rollouts=1, teams=1, batch_parts=1)
    else:
        data = PolicyPairDataModule(*example[:2], deployed=example.returns, states=8, **settings)
        module = PolicyRanker(data.spec, width=8, layers=1, learning_rate=0.03)
    trainer = build_trainer(quality := RankingQuality(), **{"limit_val_batches": 0} | TRAINER_OPTIONS[name]())
    trainer.fit(module, data)
    trainer.test(module, data, verbose=False)
    assert quality.results["spearman"] > 0.8


@pytest.mark.parametrize(
    "options", [{"fast_dev_run": True}, {"limit_val_batches": 1}, {"overfit_batches": 1}]
)
def test_uncertainty_covers_only_the_rows_seen(options):
    data, callback = build_data(), UncertaintyDecomposition()
    build_trainer(callback, max_steps=15, **options).fit(build_ensemble(data), data)
    assert callback.rows.tolist() == sorted(data.folds.get_rows(0)[:80])
    assert callback.result.aleatoric.shape == (80, 2) and (callback.result.aleatoric > 0).all()


def test_validation_and_test_are_disjoint_and_predictions_are_labelled():
    data, callback = build_data(), UncertaintyDecomposition()
    trainer, module = build_trainer(callback, max_steps=150), build_ensemble(data)
    trainer.fit(module, data)
    validation_rows = callback.rows.tolist()
    (metrics,) = trainer.test(module, data, verbose=False)
    assert sorted(validation_rows + callback.rows.tolist()) == list(range(500))
    assert metrics["log_likelihood"] == pytest.approx(-0.5 * np.log(2 * np.pi * np.e * 0.04), abs=0.2)
    trainer.predict(module, data)
    frame, logged_a = callback.frame(), data.log.actions == data.log.labels.index("A")
    assert frame["row"].tolist() == list(range(1000, 1500))
    assert frame["mean_new"][logged_a].tolist() == pytest.approx(frame["mean"][logged_a].tolist(), abs=1e-5)
    assert "LoggedDataModule" in str(build_data())


def test_stop_within_the_first_epoch_keeps_the_trained_weights():
    class StopAtStep(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 44

    module = build_ensemble(data := build_data(steps_per_epoch=1000))
    build_trainer(StopAtStep(), limit_val_batches=0).fit(module, data)
    assert measure_slope(module) == pytest.approx(1, abs=0.2)


def test_step_checkpoint_holds_the_final_weights():
    module, checkpoint = (
        build_ensemble(data := build_data()),
        callbacks.ModelCheckpoint(every_n_train_steps=45),
    )
    build_trainer(checkpoint, enable_checkpointing=True).fit(module, data)
    assert measure_slope(RewardEnsemble.load_from_checkpoint(checkpoint.best_model_path)) == measure_slope(
        module
    )


def test_fitted_ensemble_learns_new_data():
    module = build_ensemble(data := build_data(), patience=1)
    (trainer := build_trainer(max_steps=1000, limit_val_batches=0)).fit(module, data)
    assert trainer.global_step < 1000
    module.patience = 3
    build_trainer(max_steps=300, limit_val_batches=0).fit(module, new_data := build_data(slope=-1))
    assert measure_slope(module) == pytest.approx(-1, abs=0.2)
    assert module.hparams.spec["rows"] == new_data.digest()


def test_scheduler_of_a_subclass_is_stepped():
    class Scheduled(RewardEnsemble):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    (trainer := build_trainer()).fit(build_ensemble(data := build_data(), Scheduled), data)
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.03 / 8)


@pytest.mark.parametrize("chunked", [False, True])
def test_accumulation_averages_distinct_batches_and_clipping_is_per_member(chunked, monkeypatch):
    monkeypatch.setattr(ensemble, "CPU_CHUNK_FLOAT_COUNT", 2000 if chunked else 10**9)
    module, gradients = build_ensemble(data := build_data()), []

    def flatten(tensors):
        return torch.cat([tensor.flatten(1) for tensor in tensors], 1)

    def record_gradient(trainer, module, batch, index):
        loss = module.member_losses(batch, slice(None)).sum()
        gradients.append(flatten(torch.autograd.grad(loss, list(module.net.parameters()))))

    recorder = callbacks.LambdaCallback(on_train_batch_start=record_gradient)
    options = {"max_steps": 1, "accumulate_grad_batches": 4, "limit_val_batches": 0}
    monkeypatch.setattr(
        module, "on_train_end", lambda: gradients.append(flatten(p.grad for p in module.net.parameters()))
    )
    build_trainer(recorder, gradient_clip_val=0.01, **options).fit(module, data)
    *batches, clipped = gradients
    mean = torch.stack(batches).mean(0)
    assert len(torch.stack(batches).unique(dim=0)) == 4
    torch.testing.assert_close(clipped, 0.01 * mean / mean.norm(dim=1, keepdim=True))


def test_learning_rate_finder_sweeps_and_restores():
    module = build_ensemble(data := build_data(), patience=1)
    trainer = build_trainer(max_steps=150)
    finder = Tuner(trainer).lr_find(module, datamodule=data, early_stop_threshold=None)
    losses = np.array(finder.results["loss"])
    assert len(losses) == 100 and losses.min() < losses[10] - 0.5
    assert module.learning_rate == finder.suggestion() < 0.5 and module.best_losses.isinf().all()


def test_process_without_members_has_gradients_for_the_scaler(monkeypatch):
    monkeypatch.setattr(RewardEnsemble, "_assign_shard", lambda *_: slice(5, 5))
    module = build_ensemble(data := build_data(), weight_decay=0.0)
    initial = next(module.net.parameters()).clone()
    (trainer := build_trainer(max_steps=3, **TRAINER_OPTIONS["loss_scaling"]())).fit(module, data)
    assert trainer.global_step == 3 and next(module.net.parameters()).equal(initial)


class Backbone(nn.Sequential):
    def __init__(self, input_size, output_size):
        super().__init__(
            nn.Linear(input_size, 16), nn.BatchNorm1d(16), nn.Dropout(0.05), nn.Linear(16, output_size)
        )


def test_backbone_learns_from_a_plain_dataloader_and_is_never_imported_by_name():
    contexts, actions = torch.randn(640, 2), torch.randint(2, (640,))
    means = contexts[:, 0] + actions
    loader = DataLoader(TensorDataset(contexts, actions, means + 0.2 * torch.randn(640)), 32)
    module = RewardEnsemble(
        build_tensor_spec(2, 2), members=3, components=1, learning_rate=0.03, backbone=Backbone
    )
    trainer = build_trainer(callback := UncertaintyDecomposition(), max_steps=60)
    trainer.fit(module, loader, loader)
    trainer.save_checkpoint("model.ckpt")
    with pytest.raises(InputError, match="never imported"):
        RewardEnsemble.load_from_checkpoint("model.ckpt", weights_only=True)
    restored = RewardEnsemble.load_from_checkpoint("model.ckpt", weights_only=True, backbone=Backbone)
    trainer.predict(restored, DataLoader(TensorDataset(contexts, actions), 100))
    assert (callback.result.mean[:, 0] - means).square().mean() < 0.03
