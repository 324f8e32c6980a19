import json

import numpy as np
import pandas as pd
import pytest

import opecast
from benchmarks.checks.worlds import draw_drift
from benchmarks.monitor import run_trial, simulate_log
from opecast.cli import main
from opecast.data.bandit.subgroup_rules import Rule
from opecast.data.bandit.tables import Columns
from opecast.data.bandit.timeline import read_timeline
from opecast.data.tables import read_table

COLUMNS = {
    "context": ["*"],
    "action": "action",
    "reward": "reward",
    "propensity": "p",
    "targets": {"call": opecast.Always("call")},
}
LOG = simulate_log(1500, None, False, seed=0)


def test_planted_subgroup_is_recovered():
    assert run_trial("age > 60", 3000, True, seed=100) == {"false groups": 0, "recovered": True}


def test_randomised_log_has_no_weak_subgroup():
    assert run_trial(None, 3000, False, seed=101)["false groups"] == 0


def test_command_tracks_action_introduced_later(tmp_path, capsys):
    log = LOG[(LOG.action != "call") | (LOG.day > "2024-03-31")].replace("north", "<i>north")
    log.to_csv(tmp_path / "log.csv", index=False, date_format="%d.%m.%Y")
    flags = "--context * --action action --reward reward --always call --members 10"
    flags += " --time day --at 2024-12-31,2024-03-31"
    flags += " --level 0.99 --by region --lower-is-better --cost call=0.001"
    main(
        [
            "monitor",
            str(tmp_path / "log.csv"),
            *flags.split(),
            "--subgroup",
            "region = <i>North",
            "--out",
            str(tmp_path / "out"),
        ]
    )
    printed = capsys.readouterr().out
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    target, decision = summary["targets"]["call"], summary["decision"]
    assert printed.startswith(decision["sentence"]) and "after costs" in decision["sentence"]
    assert decision["lower_is_better"] and "95%" not in printed and "99% interval" in printed
    assert sum(segment["rows"] for segment in summary["segments"]) == len(log)
    assert str(tmp_path) not in (tmp_path / "out/report.html").read_text()
    early, late = target["snapshots"]
    assert (early["rows"], late["rows"]) == ((log.day <= "2024-03-31").sum(), len(log))
    assert (early["verdict"], early["coverage"]) == ("unsupported", 0)
    assert late["interval"][0] < log.reward[log.action == "call"].mean() < late["interval"][1]
    north = target["subgroups"][-1]["snapshots"][-1]
    assert north["rows"] == (log.region == "<i>north").sum()
    assert (
        north["interval"][0]
        < log.reward[(log.action == "call") & (log.region == "<i>north")].mean()
        < north["interval"][1]
    )
    assert "<i>" not in (tmp_path / "out/report.html").read_text()
    main(["monitor", "--config", str(tmp_path / "out/config.yaml")])
    assert capsys.readouterr().out == printed


def test_snapshot_includes_whole_day_and_subgroup_columns_stay_in_context():
    log = LOG.assign(day=LOG.day + pd.Timedelta(hours=15))
    timeline = read_timeline(log, Columns(**COLUMNS), "day", ["30 Jun 2024"], {"old": "age > 60"})
    assert len(timeline.log) == (LOG.day <= "2024-06-30").sum()
    assert list(timeline.log.features) == ["age", "income", "score", "region"]


def test_time_can_be_numeric():
    timeline = read_timeline(
        LOG.assign(day=np.arange(1500) // 100), Columns(**COLUMNS), "day", ["10", "2"], {}
    )
    assert {at: rows.sum() for at, rows in timeline.snapshots.items()} == {"2": 300, "10": 1100}


@pytest.mark.parametrize(
    ("rule", "rows"),
    [
        ("age>=40", [1, 2]),
        ("Age != 40", [0, 2]),
        ("land = 'Trinidad and Tobago' and age < 50", [0]),
        ("land != peru", [0, 2]),
        ("age is missing", [3]),
        ("joined > 2024-02-01", [2, 3]),
    ],
)
def test_rule_selects_expected_rows(rule, rows):
    lands = ["Trinidad and Tobago", "Peru", "trinidad and tobago", None]
    table = read_table(
        pd.DataFrame(
            {"age": [30, 40, 50, None], "land": lands, "joined": pd.date_range("2024", periods=4, freq="MS")}
        )
    )
    assert np.flatnonzero(Rule.parse(rule).mask(table)).tolist() == rows


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"at": ["2023-01-01"]}, "up to 2023-01-01 has 0 rows"),
        ({"at": ["03/04/2024"]}, "could be day/month or month/day"),
        ({"at": ["soon"]}, "'soon' is not a date"),
        ({"time": "region"}, "column 'region', rows .* is not a date"),
        ({"subgroups": ["the old"]}, "is not a rule like"),
        ({"subgroups": ["region = nrth"]}, "one of the labels in 'region'"),
        ({"subgroups": ["age > old"]}, "compares the numbers"),
        ({"subgroups": ["age > 500"]}, "no row in the subgroup"),
        ({"subgroups": ["reward > 0"]}, "known before the decision"),
        ({"targets": {}}, "Name a policy"),
    ],
)
def test_invalid_input_reports_cause(options, cause):
    with pytest.raises(opecast.InputError, match=cause):
        opecast.monitor(LOG, **{**COLUMNS, "time": "day", "at": ["2024-12-31"], **options})


def test_drift_is_reported_with_periods_and_leak_is_dropped():
    problem = draw_drift(np.random.default_rng(0), lambda times: 1 - 2 * times)
    log = problem.frame.assign(x_revenue=problem.frame["y"] * 3)
    result = opecast.monitor(
        log, time="day", at=["2024-01-01"], **problem.build_arguments(), max_steps=15, members=10
    )
    target = result.summary["targets"]["new"]
    assert target["snapshots"][-1]["verdict"] == "uncertain" and target["periods"][-1]["value"] < -0.5
    assert result.summary["context"] == ["x0", "x1", "x2"]
    assert "drifts" in result.remarks()[0] and target["periods"][-1]["start"] in result.render_html()
