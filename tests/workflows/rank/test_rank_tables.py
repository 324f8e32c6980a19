import json

import numpy as np
import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main
from opecast.data.bandit.columns import Always, Columns
from opecast.workflows.rank.tables import read_episode_table

COLUMNS = {
    "episode": "patient",
    "step": "day",
    "context": ["s0", "s1", "s2"],
    "action": "dose",
    "reward": "gain",
}


@pytest.fixture(scope="module")
def table(mdp):
    log = mdp.log(300, length=6)
    patients = np.cumsum(np.roll(log["terminals"] | log["timeouts"], 1))
    frame = pd.DataFrame(log["observations"], columns=COLUMNS["context"])
    frame = frame.assign(
        patient=patients, dose=np.array(["high", "low"])[log["actions"]], gain=log["rewards"]
    )
    return frame.assign(day=frame.groupby("patient").cumcount()).sample(frac=1, random_state=0)


def test_policies_are_ranked_and_valued_from_a_shuffled_table(table, mdp):
    summary = opecast.rank(table, mdp.policies(), **COLUMNS, propensity=0.5, effort=0.25).summary
    assert [row["policy"] for row in summary["ranking"]] == ["bold", "timid"]
    assert {"marginal", "table", "model"} <= summary["workers"].keys() and summary["horizon"] == 6
    for row, expected in zip(summary["ranking"], mdp.returns(1.0, 6)[::-1], strict=True):
        assert row["interval"][0] < expected < row["interval"][1]
    assert summary["logging_policy"]["value"] == pytest.approx(table["gain"].sum() / 300)


def test_logged_targets_are_ranked_from_the_command_line(table, tmp_path):
    table.assign(copy="low").to_csv(tmp_path / "log.csv", index=False)
    flags = "--episode patient --step day --context s0,s1,s2 --action dose --reward gain --propensity 0.5"
    main(
        [
            "rank",
            str(tmp_path / "log.csv"),
            *f"{flags} --always high --always low --target copy --out {tmp_path}/out".split(),
        ]
    )
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert "high" in summary["ranking"][-1]["policy"] and list(summary["workers"]) == ["marginal"]
    assert summary["tied"] == [summary["shortlist"]] and "copy" in summary["shortlist"]
    assert [row["probability_of_best"] for row in summary["ranking"]] == pytest.approx(
        [0.5, 0.5, 0], abs=0.01
    )


def test_vector_policies_mix_with_targets_and_functions_of_a_frame(table, mdp):
    policies = mdp.policies() | {
        "rule": lambda frame: np.where(frame["s0"] > 0, "low", "high"),
        "low": Always("low"),
    }
    result = read_episode_table(table, Columns(**COLUMNS), policies)
    decisions = result.episodes.decisions
    is_low = np.array(decisions.labels)[decisions.actions] == "low"
    assert result.trajectories is None and set(result.names) == set(policies)
    assert decisions.targets["bold"].at_logged == pytest.approx(np.where(is_low, 0.75, 0.25))


def test_bad_table_input_is_refused(table):
    with pytest.raises(opecast.InputError, match="'s0': it holds categories"):
        opecast.rank(table.assign(s0=table["dose"] + "!"), [torch.nn.Linear(3, 2)], **COLUMNS)
    with pytest.raises(opecast.InputError, match="--episode"):
        opecast.rank(table, [torch.nn.Linear(3, 2)], action="dose")
    with pytest.raises(opecast.InputError, match="No policies"):
        opecast.rank(table, **COLUMNS)
