import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.cli import main
from tests.runs.helpers import (
    CONFIGS,
    ROOT,
    get_error_message,
    make_callback_flag,
    make_fit_arguments,
    read_metrics,
)


@pytest.fixture(scope="module")
def fit_directory(tmp_path_factory):
    """A run whose ModelCheckpoint selects its worst epoch, so that the best and last checkpoints differ."""
    directory = tmp_path_factory.mktemp("fit")
    main(
        make_fit_arguments(
            directory,
            make_callback_flag("ModelCheckpoint", monitor="squared_error", mode="max"),
            "--model.learning_rate=0.05",
        )
    )
    return directory


@pytest.mark.parametrize("config", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_shipped_config_fits_evaluates_and_predicts(config, tmp_path, capsys):
    main(["fit", "--config", str(config), "--trainer.max_steps=3", f"--trainer.default_root_dir={tmp_path}"])
    assert pd.read_csv(tmp_path / "metrics.csv")["step"].tolist() == [3]
    assert opecast.load_checkpoint(tmp_path / "checkpoints/last.ckpt").hparams["spec"]
    capsys.readouterr()
    for command in ("validate", "test", "predict"):
        main([command, "--config", str(tmp_path / "config.yaml"), "--ckpt_path", "last"])
        printed = capsys.readouterr().out
        metrics = {"porank": ["spearman", "regret@1"], "datacope": ["log_likelihood"]}[config.parent.name]
        for name in metrics if command != "predict" else ():
            assert np.isfinite(float(re.search(f"{name}: (.*)", printed)[1]))
    predictions = pd.read_parquet(tmp_path / "predictions.parquet")
    assert predictions["score" if config.parent.name == "porank" else "mean"].nunique() >= 6


def test_best_checkpoint_is_selected_by_monitored_metric(fit_directory, capsys):
    errors = read_metrics(fit_directory)["squared_error"]
    assert errors.max() > 1.01 * errors.iloc[-1]
    for name, expected in {"best": errors.max(), "last": errors.iloc[-1]}.items():
        capsys.readouterr()
        main(["validate", f"--config={fit_directory}/config.yaml", "--ckpt_path", name])
        metrics = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
        assert float(metrics["squared_error"].replace(",", "")) == pytest.approx(expected, rel=1e-3)


def test_flag_that_contradicts_checkpoint_is_refused(fit_directory, tmp_path, capsys):
    for directory, checkpoint in [
        (fit_directory, "last"),
        (tmp_path, fit_directory / "checkpoints/last.ckpt"),
    ]:
        argv = make_fit_arguments(directory, f"--ckpt_path={checkpoint}", "--model.learning_rate=0.5")
        assert "learning_rate was 0.05" in get_error_message(argv, capsys)


def test_predict_replaces_only_its_own_file(fit_directory, capsys):
    argv = ["predict", f"--config={fit_directory}/config.yaml", "--ckpt_path=last"]
    path = fit_directory / "predictions.parquet"
    main(argv)
    main(argv)
    pd.read_parquet(path).assign(note="edited").to_parquet(path)
    assert "predictions.parquet exists" in get_error_message(argv, capsys)
    assert "note" in pd.read_parquet(path)


def test_edited_config_is_used_and_kept(tmp_path):
    main(make_fit_arguments(tmp_path, "--trainer.max_steps=5"))
    path = tmp_path / "config.yaml"
    edited = path.read_text().replace("max_steps: 5", "max_steps: 10  # longer")
    path.write_text(edited)
    main(["fit", f"--config={path}"])
    assert read_metrics(tmp_path)["step"].tolist() == [5, 10] and path.read_text() == edited


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--ckpt_path last", "holds no run"),
        (
            "--data TableDataModule --data.path log.csv --data.context [x] --data.action arm --data.reward yy",
            "'yy'",
        ),
        ("--trainer.accelerator abacus", "abacus"),
        ("--trainer.callbacks+ LearningRateMonitor", "no logger"),
        ("--wandb-group study", "--wandb PROJECT"),
    ],
)
def test_invalid_argument_gets_one_line(flags, expected, uniform_log, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    uniform_log().to_csv("log.csv", index=False)
    message = get_error_message(make_fit_arguments("out", *flags.split()), capsys)
    assert expected in message and message.count("\n") == 1


def test_bare_class_names_resolve_in_new_process():
    argv = [
        sys.executable,
        "train.py",
        "fit",
        "--model=RewardEnsemble",
        "--data=SupervisedDataModule",
        "--print_config",
    ]
    result = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True)
    assert result.stderr == "" and ".RewardEnsemble" in result.stdout and "source: diabetes" in result.stdout
