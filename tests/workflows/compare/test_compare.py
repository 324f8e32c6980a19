import json

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.cli import main
from opecast.data.bandit.log_parts import share_labels
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.data.tables.source_names import name_sources

COLUMNS = {
    "context": ["x", "town"],
    "action": "arm",
    "reward": "y",
    "propensity": "p",
    "targets": {"call": opecast.Always("call")},
}


def simulate_log(seed, calls, low=-2.0, high=2.0, rows=800):
    """Calling is worth sin(2x), which averages 0 over the full range of x."""
    random = np.random.default_rng(seed)
    x, called = random.uniform(low, high, rows), random.random(rows) < calls
    return pd.DataFrame(
        {
            "x": x,
            "town": random.choice(["Bern", "Graz"], rows),
            "arm": np.where(called, "call", "wait"),
            "p": np.where(called, calls, 1 - calls),
            "y": called * np.sin(2 * x) + random.normal(0, 0.5, rows),
        }
    )


def test_command_ranks_logs_in_different_formats(tmp_path, capsys):
    simulate_log(0, 0.0).to_csv(tmp_path / "never.csv", index=False)
    simulate_log(1, 0.03).to_parquet(tmp_path / "rarely.parquet")
    often = simulate_log(2, 0.6).replace({"call": "CALL", "Bern": "bern"}).rename(columns=str.upper)
    often.iloc[:, ::-1].to_csv(tmp_path / "<b>often.csv", sep=";", decimal=",", index=False)
    flags = "--context * --action arm --reward y --propensity p --always call --members 10"
    main(
        [
            "compare",
            *map(str, sorted(tmp_path.iterdir(), reverse=True)),
            *flags.split(),
            "--out",
            str(tmp_path / "out"),
        ]
    )
    ranking = json.loads((tmp_path / "out/summary.json").read_text())["targets"]["call"]["ranking"]
    assert [entry["log"] for entry in ranking] == ["<b>often", "rarely", "never"]
    assert (ranking[0]["verdict"], ranking[-1]["verdict"]) == ("reliable", "unsupported")
    assert ranking[0]["interval"][0] < 0 < ranking[0]["interval"][1]
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    failures = {check["name"]: check["detail"] for check in summary["checks"] if not check["passed"]}
    assert failures["support"].count("In never: ") == 1 and summary["best"]["target"] == "call"
    assert "Use <b>often" in capsys.readouterr().out
    assert "<b>often" not in (tmp_path / "out/report.html").read_text()


def test_ranking_depends_on_shared_contexts():
    logs = {"narrow": simulate_log(0, 0.9, high=-1), "wide": simulate_log(1, 0.3)}

    def ranking(**options):
        return opecast.compare(logs, **COLUMNS, **options).summary["targets"]["call"]["ranking"]

    wide, narrow = ranking()
    assert (wide["log"], wide["own_error"] > narrow["own_error"]) == ("wide", True)
    assert narrow["verdict"] == "uncertain"
    assert ranking(pool=simulate_log(2, 0.5, high=-1)[["x", "town"]])[0]["log"] == "narrow"


def test_log_that_covers_the_pool_in_other_proportions_is_biased():
    """The density of x is tripled on (0, 2), where a call is worth 0.41 on average, against -0.41 elsewhere."""
    tilted = pd.concat([simulate_log(0, 0.9, high=0, rows=200), simulate_log(1, 0.9, low=0, rows=600)])
    logs = {"tilted": tilted.reset_index(drop=True), "representative": simulate_log(2, 0.3)}
    pool = simulate_log(3, 0.5, rows=3000)[["x", "town"]]
    summary = opecast.compare(logs, pool=pool, members=10, **COLUMNS).summary
    first, second = summary["targets"]["call"]["ranking"]
    assert (first["log"], first["reach_error"], second["verdict"]) == ("representative", 0, "uncertain")
    assert second["own_error"] < first["own_error"]
    assert second["population_shift"] == pytest.approx(0.21, abs=0.06)


def test_action_codes_are_shared_between_logs():
    frames = [simulate_log(0, 0.5).replace("wait", other) for other in ("wait", "ask")]
    for frame, log in zip(
        frames, share_labels([read_bandit_log(frame, Columns(**COLUMNS)) for frame in frames]), strict=True
    ):
        assert log.labels == ("call", "wait", "ask")
        assert np.array(log.labels)[log.actions].tolist() == frame.arm.tolist()
        assert not log.targets["call"].actions.any()


def test_files_with_one_stem_are_named_by_their_paths():
    assert list(name_sources(["a/log.csv", "b/log.csv", "c/new.csv.gz"], "log", 2, 9)) == [
        "a/log.csv",
        "b/log.csv",
        "new",
    ]


@pytest.mark.parametrize(
    ("logs", "cause"),
    [
        ([simulate_log(0, 0.5)], "Give from 2 to 50 logs, not 1"),
        (["a.csv", "a.csv"], "a.csv is given twice"),
        (
            {"a": simulate_log(0, 0.5), "b": simulate_log(0, 0.5).assign(extra=1)},
            "'extra' is a context in only one of a and b",
        ),
        ({"a": simulate_log(0, 0.5), "b": simulate_log(0, 0.5).assign(p=0)}, "b, column 'p'"),
        ({"a": simulate_log(0, 0.5), "b": simulate_log(0, 0.5).drop(columns="y")}, "b has no column 'y'"),
    ],
)
def test_invalid_input_reports_cause(logs, cause):
    with pytest.raises(opecast.InputError, match=f"^.*{cause}"):
        opecast.compare(logs, **{**COLUMNS, "context": ["*"]})


def test_log_that_contradicts_the_others_ranks_last():
    logs = {"first": simulate_log(0, 0.4), "second": simulate_log(1, 0.4), "miscoded": simulate_log(2, 0.6)}
    logs["miscoded"]["y"] += 0.6
    pool = simulate_log(3, 0.5)[["x", "town"]]
    ranking = opecast.compare(logs, pool=pool, members=10, **COLUMNS).summary["targets"]["call"]["ranking"]
    last = ranking[-1]
    assert (last["log"], last["verdict"]) == ("miscoded", "uncertain")
    assert "standard errors from the other logs" in last["reasons"][0]
    assert last["own_error"] < ranking[0]["own_error"]
    expected = last["disagreement_factor"] * np.hypot(last["own_error"], last["reach_error"])
    assert last["expected_error"] == pytest.approx(expected)
