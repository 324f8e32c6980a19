import json
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import opecast
from opecast.cli import main
from opecast.data import demo_task


@pytest.fixture
def low_effort_ranking(monkeypatch):
    monkeypatch.setattr("opecast.workflows.rank.api.rank", partial(opecast.rank, effort=0.02))


def test_the_built_in_task_is_small_and_its_policies_are_well_spread():
    assert sum(path.stat().st_size for path in demo_task.DIRECTORY.rglob("*.*")) < 2_000_000
    returns = pd.read_csv(demo_task.RETURNS).sort_values("return")
    assert set(returns["policy"]) == {path.stem for path in demo_task.POLICIES.iterdir()}
    assert (returns["return"].diff() > 2 * returns["stderr"]).iloc[1:].all()


def test_foreign_summary_is_not_overwritten(tmp_path):
    (path := tmp_path / "summary.json").write_text('{"mine": 1}')
    with pytest.raises(opecast.InputError, match="not an output of this command"):
        opecast.demo(out=tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == '{"mine": 1}'


def test_the_demo_runs_without_mujoco_and_then_again_with_it(
    tmp_path, monkeypatch, capsys, low_effort_ranking
):
    stored = pd.read_csv(demo_task.RETURNS, index_col="policy")["return"]
    with monkeypatch.context() as patch:
        patch.setattr("opecast.workflows.demo.api.find_spec", lambda _: None)
        patch.setattr(tempfile, "tempdir", str(tmp_path))
        main(["demo"])
    (out,) = tmp_path.glob("opecast-demo-*")
    printed, first = capsys.readouterr().out, json.loads((out / "summary.json").read_text())
    assert "are stored ones" in printed and "inside the interval" in printed
    for part in ("assess", "rank"):
        assert f"{out}/{part}/report.html" in printed and Path(out, part, "report.html").is_file()
    assert {row["policy"]: row["true_return"] for row in first["rank"]["ranking"]} == pytest.approx(
        dict(stored)
    )

    pytest.importorskip("mujoco")
    monkeypatch.setattr("opecast.workflows.demo.api.EPISODE_COUNT", 10)
    again = opecast.demo(out=out)
    assert again.summary["assess"] == first["assess"] and "measured in MuJoCo" in again._repr_html_()
    ranking = pd.DataFrame(again.summary["rank"]["ranking"]).set_index("policy")
    assert ranking["score"].tolist() == [row["score"] for row in first["rank"]["ranking"]]
    assert ranking["true_return"].corr(stored) > 0.95
