"""The contract of a CUDA graph, on the CPU: a replay repeats tensor operations on the same memory, and no Python."""

import gc
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opecast.cli import main
from opecast.utilities import cuda_graphs

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL_MODELS = {
    "datacope/diabetes": "--model.members 5 --model.hidden [8]",
    "datacope/preferences": "--model.members 5 --data.count 200 --trainer.accumulate_grad_batches 2",
    "porank/fqe": "--model.seeds 1 --model.hidden [8] --trainer.gradient_clip_val 0.1",
    "porank/ranker": "--model.width 8 --model.layers 1 --data.states 4",
    "porank/model_based": "--model.seeds 1 --model.width 8 --model.rollouts 1 --data.batch_size 60",
}


class EmulatedGraph(TorchDispatchMode):
    replay_count = 0

    def __init__(self):
        super().__init__()
        self.operations, self.has_replayed = [], False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not gc.isenabled(), "collecting an older graph would invalidate the capture"
        assert operation.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "lift_fresh")
        outputs = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.operations.append((operation, args, kwargs or {}, outputs))
        return outputs

    def register_generator_state(self, generator):
        pass

    @torch.no_grad()
    def replay(self):
        # The emulated capture has executed the operations, which a real one leaves to the first replay.
        for operation, args, kwargs, outputs in self.operations if self.has_replayed else ():
            for old, new in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)
        self.has_replayed = True
        EmulatedGraph.replay_count += 1


@contextmanager
def capture_graph(graph, **_):
    with graph:
        yield


@pytest.mark.parametrize("config", SMALL_MODELS)
def test_replayed_training_equals_eager_training_across_validations(config, tmp_path, monkeypatch):
    def train(name):
        epochs = "--data.steps_per_epoch 6" if "preferences" not in config else ""
        flags = f"{SMALL_MODELS[config]} {epochs} --trainer.max_steps 15 --trainer.check_val_every_n_epoch 1"
        output = ["--trainer.accelerator", "cpu", "--trainer.default_root_dir", str(tmp_path / name)]
        main(["fit", "--config", str(CONFIGS / f"{config}.yaml"), *flags.split(), *output])
        checkpoint = torch.load(tmp_path / name / "checkpoints/last.ckpt")
        return checkpoint["state_dict"], checkpoint["callbacks"]["Keeper"]["rows"]

    eager = train("eager")
    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
    monkeypatch.setattr(torch.cuda, "graph", capture_graph)
    monkeypatch.setattr(EmulatedGraph, "replay_count", 0)
    torch.testing.assert_close(train("replayed"), eager, rtol=1e-5, atol=1e-5)
    assert EmulatedGraph.replay_count > (13 if "ranker" in config else 40) and gc.isenabled()
