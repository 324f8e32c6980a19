import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from opecast.callbacks.uncertainty import UncertaintyDecomposition
from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.datamodules.logged import LoggedDataModule
from opecast.functional import likelihoods
from opecast.lightning_modules import ensemble
from opecast.lightning_modules.reward_ensemble import RewardEnsemble


@pytest.fixture
def data(uniform_log):
    log = uniform_log(203).assign(x=np.arange(203.0), y=np.random.default_rng(0).normal(size=203))
    return LoggedDataModule(read_bandit_log(log, Columns(["x"], "arm", "y")))


def fit_module(module, data, callback, steps=1):
    trainer = Trainer(
        accelerator="cpu", max_steps=steps, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    trainer.fit(module, datamodule=data)
    return trainer


def extract_member(net, member):
    layers = []
    for weight, bias in zip(net.weights, net.biases, strict=True):
        linear = nn.Linear(*reversed(weight.shape[1:]))
        linear.load_state_dict({"weight": weight[member], "bias": bias[member, :, 0]})
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("cached_floats", [10**9, 4 * 64 * 128], ids=["whole", "chunked"])
def test_one_step_equals_a_loop_over_members_in_outputs_and_gradients(data, cached_floats, monkeypatch):
    monkeypatch.setattr(ensemble, "CPU_CHUNK_FLOAT_COUNT", cached_floats)
    module = RewardEnsemble(data.spec, members=10, hidden=(64, 64), plain=True)
    singles = [extract_member(module.net, member) for member in range(10)]
    seen = {}

    class Recorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen["rows"], seen["inputs"] = batch.train, torch.cat(batch.train[:2], -1)
            seen["outputs"] = module.net(seen["inputs"]).detach()

        def on_before_optimizer_step(self, trainer, module, optimizer):
            seen["gradients"] = {parameter: parameter.grad.clone() for parameter in module.net.parameters()}

    fit_module(module, data, Recorder())
    for member, single in enumerate(singles):
        outputs = single(seen["inputs"][member])
        torch.testing.assert_close(seen["outputs"][member], outputs)
        logits, means, spreads = outputs.chunk(3, -1)
        parts = torch.distributions.Normal(means, nn.functional.softplus(spreads) + likelihoods.MIN_SIGMA)
        mixture = torch.distributions.MixtureSameFamily(torch.distributions.Categorical(logits=logits), parts)
        (-mixture.log_prob(seen["rows"].rewards[member]).mean()).backward()
        for layer, weight, bias in zip(single[::2], module.net.weights, module.net.biases, strict=True):
            torch.testing.assert_close(seen["gradients"][weight][member], layer.weight.grad)
            torch.testing.assert_close(seen["gradients"][bias][member, :, 0], layer.bias.grad)


def test_no_member_trains_or_stops_on_the_rows_that_it_predicts(data):
    trained, held_out = [set() for _ in range(10)], []

    class Recorder(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            held_out[:] = [set(rows.flatten().tolist()) for rows in batch.held_out.contexts]
            for rows, seen in zip(batch.train.contexts, trained, strict=True):
                seen.update(rows.flatten().tolist())

    fit_module(RewardEnsemble(data.spec, members=10), data, Recorder(), steps=15)
    predicted_rows = []
    for batch in data.predict_dataloader():
        predicted_rows += batch.rows.tolist()
        assert len(trained[batch.members]) == 10 // FOLD_COUNT
        for seen, stopped_on in zip(trained[batch.members], held_out[batch.members], strict=True):
            assert len(seen) > 130 and not seen & stopped_on
            assert not (seen | stopped_on) & set(batch.contexts.flatten().tolist())
    assert sorted(predicted_rows) == list(range(203))


def test_training_stops_early_on_noise_and_the_callback_reports(data):
    callback = UncertaintyDecomposition()
    trainer = fit_module(RewardEnsemble(data.spec, members=10), data, callback, steps=3000)
    assert trainer.global_step < 400
    assert callback.result.aleatoric.shape == (163, 1)
    assert float(callback.result.aleatoric.mean()) == pytest.approx(data.log.rewards.var(), rel=0.25)
