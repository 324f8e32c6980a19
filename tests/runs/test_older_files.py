"""Format 1 files from before `ModelBased` gained its `ADDED_SETTINGS` still open. The task is simulated."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main

RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def saved_summary(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "ranking-format-1", tmp_path / "copy"))
    return json.loads(Path("rank/summary.json").read_text())


def get_column(summary, name):
    return {row["policy"]: row[name] for row in summary["ranking"]}


def test_reward_checkpoint_predicts_stored_values():
    ensemble = opecast.load_checkpoint(RELEASED / "reward-format-1.ckpt")
    predicted = ensemble.predict(pd.DataFrame({"recency": [3], "channel": ["Web"]}), "voucher")
    assert predicted.iloc[0].tolist() == pytest.approx([79.43094, 10.03621, 2709.438], rel=1e-4)


def test_rank_directory_gives_stored_scores(saved_summary):
    result = opecast.rank(
        "log.npz", "policies", effort=0.1, precision="32-true", accelerator="cpu", out="rank"
    )
    assert get_column(result.summary, "score") == pytest.approx(get_column(saved_summary, "score"), abs=1e-4)


def test_saved_ranker_gives_stored_order(saved_summary):
    result = opecast.rank("log.npz", "policies", ranker="rank", precision="32-true", accelerator="cpu")
    assert result.order == list(get_column(saved_summary, "score"))
    assert get_column(result.summary, "model_return") == pytest.approx(
        get_column(saved_summary, "model_return"), rel=1e-3
    )


def test_unfinished_rank_directory_keeps_stored_hyperparameters(saved_summary):
    path = "rank/checkpoints/model/last.ckpt"
    checkpoint = torch.load(path)
    checkpoint["callbacks"]["Keeper"]["finished"] = False
    torch.save(checkpoint, path)
    shutil.rmtree("rank/checkpoints/ranker")
    Path("rank/checkpoints/model-estimates.pt").unlink()
    result = opecast.rank(
        "log.npz", "policies", effort=0.1, precision="32-true", accelerator="cpu", out="rank"
    )
    assert result.order[-1] == saved_summary["ranking"][-1]["policy"]
    assert opecast.load_checkpoint(path).members == 9


def test_fit_directory_resumes_and_predicts(saved_summary):
    flags = ["--config", "fit/config.yaml", "--ckpt_path", "last"]
    main(["fit", *flags, "--trainer.max_steps=8"])
    assert pd.read_csv("fit/metrics.csv")["step"].tolist() == [5, 8]
    main(["predict", *flags])
    assert len(pd.read_parquet("fit/predictions.parquet")) == 5
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *flags, "--model.teams=2"])


def test_run_keeps_its_stored_encoding(uniform_log, tmp_path, monkeypatch):
    log = uniform_log(100).assign(shop=list("abcdefghij") * 10)
    settings = {"context": ["x", "shop"], "action": "arm", "reward": "y", "propensity": "p", "out": tmp_path}
    settings |= {"targets": {"new": opecast.Always("B")}, "members": 10, "max_steps": 5}
    with monkeypatch.context() as patch:
        # Format 1 gave even a rare level an input of its own.
        patch.setattr("opecast.data.tables.encoding.MIN_GROUP_ROWS", 1)
        stored = opecast.assess(log, **settings).summary
    assert opecast.assess(log, **settings).summary == stored
