import json

import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main
from opecast.lightning_modules import TransitionEnsemble
from opecast.utilities.errors import InputError
from tests.small_episodes import ROLES, compute_treated_value, simulate_episodes

ARGUMENTS = ROLES | {"targets": {"B": opecast.Always("B")}, "max_steps": 40}


def test_command_reports_returns_in_the_shape_of_one_step_summaries(tmp_path, assess):
    table = simulate_episodes(500).assign(ward=lambda rows: (rows["id"] % 3).map({0: "east", 1: "west"}))
    table.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False)
    flags = (
        "--context x,ward --action arm --reward y --episode id --step t --discount 0.9 --horizon 3 --always B"
    )
    flags += " --baseline A --lower-is-better --level 0.99 --max-steps 40"
    main(["assess", str(tmp_path / "log.csv"), *flags.split(), "--out", str(tmp_path / "out")])
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    low, high = summary["targets"]["B"]["versus_baseline"]["interval"]
    assert 0 < low < compute_treated_value(3, discount=0.9) < high
    assert (summary["episodes"], summary["horizon"], summary["propensities"]) == (500, 3, "fitted")
    assert (summary["decision"]["recommendation"], summary["best"]["target"]) == ("keep", "A")
    rows = pd.read_parquet(tmp_path / "out/rows.parquet").query("target == 'B'")
    assert rows["term"].sum() / 500 == pytest.approx(summary["targets"]["B"]["estimators"]["dr"]["value"])
    assert "per episode" in (tmp_path / "out/report.html").read_text()

    one_step = assess(table).summary
    assert set(one_step) <= set(summary)
    assert set(one_step["targets"]["new"]) == set(summary["targets"]["A"])
    assert "--episode id" in one_step["targets"]["new"]["reasons"][0]


def test_interrupted_run_resumes_to_the_same_result(tmp_path, monkeypatch):
    table = simulate_episodes(100)
    expected, training_step = opecast.assess(table, **ARGUMENTS).summary, TransitionEnsemble.training_step

    def interrupt_training(module, *arguments):
        if module.global_step == 30:
            raise KeyboardInterrupt
        return training_step(module, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TransitionEnsemble, "training_step", interrupt_training)
        opecast.assess(table, **ARGUMENTS, out=tmp_path)
    assert torch.load(tmp_path / "checkpoints/transitions/last.ckpt")["global_step"] < 40
    assert opecast.assess(table, **ARGUMENTS, out=tmp_path).summary == expected
    with pytest.raises(InputError, match="discount"):
        opecast.assess(table, **ARGUMENTS, discount=0.5, out=tmp_path)


@pytest.mark.parametrize("option", [{"members": 10}, {"pool": "pool.csv"}, {"cost": {"B": 1}}])
def test_one_step_option_is_refused_by_name(option):
    with pytest.raises(InputError, match=next(iter(option))):
        opecast.assess(simulate_episodes(30), **ARGUMENTS, **option)
