"""Each check runs on the CPU, and on a GPU with `pytest -m gpu`."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from opecast.cli import main
from opecast.lightning_modules.base import Module

CONFIGS = Path(__file__).parents[2] / "configs"
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
ACCELERATORS = ["cpu", pytest.param("gpu", marks=[pytest.mark.gpu, NO_GPU])]
SYNCHRONIZING_OPERATIONS = {
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_unique2",
    "equal",
    "is_nonzero",
}


class SynchronizationRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        devices = {leaf.device for leaf in tree_leaves([args, result]) if torch.is_tensor(leaf) and leaf.ndim}
        if operation.overloadpacket.__name__ in SYNCHRONIZING_OPERATIONS or len(devices) > 1:
            self.operations.append(str(operation))
        return result


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_steps_do_not_synchronize_with_the_device(config, accelerator, tmp_path, monkeypatch):
    recorder, steps = SynchronizationRecorder(), []

    def toggle_recorder(module, *args):
        steps.append(module.global_step)
        if module.global_step == 2:
            recorder.__enter__()
        if module.global_step == 6:
            recorder.__exit__(None, None, None)

    monkeypatch.setattr(Module, "on_train_batch_start", toggle_recorder)
    flags = [
        "--trainer.max_steps=7",
        f"--trainer.accelerator={accelerator}",
        f"--trainer.default_root_dir={tmp_path}",
    ]
    main(["fit", "--config", str(config), *flags])
    assert len(steps) == 7 and recorder.operations == []


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_mixed_precision_agrees_and_keeps_weights_in_full_precision(
    accelerator, commands, reference, tmp_path
):
    main([*commands("assess", tmp_path), "--accelerator", accelerator, "--precision", "bf16-mixed"])
    mixed, full = (
        json.loads((run / "summary.json").read_text())["targets"]["1"]
        for run in (tmp_path, reference("assess"))
    )
    assert mixed["value"] != full["value"]
    assert mixed["value"] == pytest.approx(full["value"], abs=full["expected_error"])
    # bfloat16 has only 128 values between 2 and 4.
    assert pd.read_parquet(tmp_path / "rows.parquet")["weight"].nunique() > 150
