"""Command lines and assertions that the tests of runs, callbacks and the CLI share."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch

from opecast.cli import main

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
TIMEOUT_SECONDS = 300


def make_fit_arguments(directory, *flags):
    """Return the command line of a small `fit`: four epochs of five steps, unless `flags` change that."""
    model = "--model.members=10 --model.hidden=[8] --data.steps_per_epoch=5 --trainer.max_steps=20"
    config = f"--config={CONFIGS}/datacope/diabetes.yaml"
    return ["fit", config, *model.split(), f"--trainer.default_root_dir={directory}", *flags]


def make_callback_flag(name, **init_args):
    return f"--trainer.callbacks+={json.dumps({'class_path': name, 'init_args': init_args})}"


def read_last_checkpoint(directory):
    return torch.load(directory / "checkpoints/last.ckpt")


def read_metrics(directory):
    return pd.read_csv(directory / "metrics.csv")


def get_error_message(argv, capsys, status=2):
    capsys.readouterr()
    with pytest.raises(SystemExit) as exit_info:
        main(argv)
    assert exit_info.value.code == status
    return capsys.readouterr().err


def list_leaves(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in list_leaves(item)]
    return [value]


def assert_same_run(expected, actual, tolerance=0.0):
    tolerances = {"rtol": tolerance, "atol": tolerance}
    checkpoints = sorted(path.relative_to(expected) for path in expected.rglob("last.ckpt"))
    assert checkpoints
    for name in checkpoints:
        states = (torch.load(directory / name)["state_dict"] for directory in (actual, expected))
        torch.testing.assert_close(*states, **tolerances)
    pd.testing.assert_frame_equal(read_metrics(actual), read_metrics(expected), **tolerances)
    for path in expected.glob("*.parquet"):
        pd.testing.assert_frame_equal(
            pd.read_parquet(actual / path.name), pd.read_parquet(path), **tolerances
        )
    if (expected / "summary.json").exists():
        actual_leaves, expected_leaves = (
            list_leaves(json.loads((directory / "summary.json").read_text()))
            for directory in (actual, expected)
        )
        assert actual_leaves == [
            pytest.approx(leaf, rel=tolerance, abs=tolerance) if isinstance(leaf, float) else leaf
            for leaf in expected_leaves
        ]
