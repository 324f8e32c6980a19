import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

import opecast
from opecast.cli import main
from opecast.data.bandit.obp_feedback import read_bandit_feedback
from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.data.supervised import BUILT_IN, supervised_to_bandit
from opecast.estimation.bandit.subgroups import find_subgroups

ROLES = ["--context", "x", "--action", "arm", "--reward", "y", "--max-steps", "30", "--members", "10"]


def test_command_writes_every_output(uniform_log, tmp_path, capsys):
    uniform_log().assign(new="b", p_A=0.25, p_B=0.75).to_csv(tmp_path / "log.csv", index=False)
    targets = ["--target", "new", "--target-probs", "p_", "--always", "A", "--always", "B"]
    main(
        [
            "assess",
            str(tmp_path / "log.csv"),
            *ROLES,
            "--propensity",
            "1/2",
            "--reward-range",
            "-1,1",
            *targets,
            "--out",
            str(tmp_path / "out"),
        ]
    )
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    for name, truth in {"new": 0.8, "p_": 0.7, "A": 0.4, "B": 0.8}.items():
        low, high = summary["targets"][name]["interval"]
        assert low < truth < high and summary["targets"][name]["verdict"] == "reliable"
    assert len(summary["targets"]["A"]["estimators"]) == 10
    assert summary["targets"]["B"]["versus_logging"]["interval"][0] > 0.1
    same = next(pair for pair in summary["differences"] if {pair["first"], pair["second"]} == {"new", "B"})
    assert same["interval"] == pytest.approx([0, 0], abs=1e-6)
    rows = pd.read_parquet(tmp_path / "out/rows.parquet")
    assert len(rows) == 4 * 600 and rows["row"].iloc[0] == 2 and rows["epistemic"].gt(0).all()
    printed = capsys.readouterr()
    assert "reliable" in printed.out and printed.err == ""

    main(["assess", "--config", str(tmp_path / "out/config.yaml"), "--out", str(tmp_path / "again")])
    assert json.loads((tmp_path / "again/summary.json").read_text()) == summary


def test_unknown_column_fails_before_torch_is_imported(uniform_log, tmp_path):
    uniform_log().to_csv(tmp_path / "log.csv", index=False)
    command = [
        "-X",
        "importtime",
        "-m",
        "opecast",
        "assess",
        "log.csv",
        *ROLES,
        "--target",
        "armm",
        "--out",
        "out",
    ]
    done = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True)
    message = [line for line in done.stderr.splitlines() if not line.startswith("import time")]
    assert done.returncode == 2 and len(message) == 1
    assert "log.csv" in message[0] and "'armm'" in message[0] and "'arm'" in message[0]
    assert " torch\n" not in done.stderr and " sklearn\n" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_target_forms_give_same_policy(uniform_log):
    log = uniform_log().assign(new=lambda frame: np.where(frame["x"] > 0, "B", "A"))
    log.index = np.random.default_rng(0).permutation(len(log))
    tree = DecisionTreeClassifier().fit(log[["x"]], log["new"])
    specs = {
        "column": "new",
        "probabilities": pd.get_dummies(log["new"], dtype=float)[["B", "A"]].sample(frac=1, random_state=0),
        "model": tree,
        "method": tree.predict_proba,
        "callable": lambda contexts: np.where(contexts["x"] > 0, "b", "a"),
    }
    for target in read_bandit_log(log, Columns(["x"], "arm", "y", targets=specs)).targets.values():
        np.testing.assert_array_equal(target.at_logged, log["new"] == log["arm"])
        np.testing.assert_array_equal((target.actions * target.mass).sum(1), log["x"] > 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"context": ["x", "y"]}, "'y'.*two roles"),
        ({"targets": {}}, "policy to evaluate"),
        ({"targets": {"new": 3}}, "type int"),
        ({"targets": {"new": ["A"]}}, "1 rows"),
        ({"targets": {"new": lambda contexts: contexts["y"]}}, "context columns"),
        ({"reward_range": (0, 0.5)}, "outside the reward range"),
        ({"action": "x", "context": ["arm"]}, "--continuous"),
        ({"propensity": 33.3}, "percentages"),
        ({"members": 7}, "multiple of 5"),
    ],
)
def test_invalid_settings_report_cause(uniform_log, assess, arguments, message):
    with pytest.raises(opecast.InputError, match=message):
        assess(uniform_log(), **arguments)


def test_mistyped_action_gets_suggestion(uniform_log, assess):
    with pytest.raises(opecast.InputError, match="Did you mean 'No E-Mail'"):
        assess(uniform_log().replace({"A": "No E-Mail"}), opecast.Always("no email"))


def test_context_glob_excludes_columns_with_roles(uniform_log):
    log = read_bandit_log(uniform_log().assign(new="A"), Columns(["*"], "arm", "y", "p", {"new": "new"}))
    assert list(log.features) == ["x"]


def test_result_is_equivariant_to_labels_and_reward_unit(uniform_log, assess):
    log = uniform_log().assign(y=lambda frame: frame["y"] + frame["x"])
    plain = assess(log).summary["targets"]["new"]
    other = log.replace({"A": "control", "B": "treated"}).assign(y=1000 * log["y"] + 5)
    changed = assess(other, opecast.Always("treated")).summary["targets"]["new"]
    expected = 1000 * np.array([plain["value"], *plain["interval"]]) + 5
    assert [changed["value"], *changed["interval"]] == pytest.approx(expected, rel=1e-3)


def test_fitted_propensities_remove_confounding(assess):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    treated = rng.random(4000) < 1 / (1 + np.exp(-x))
    log = pd.DataFrame({"x": x, "arm": np.where(treated, "B", "A"), "y": rng.normal(x + treated)})
    log["group"] = rng.choice(["north", "south", None], 4000)
    target = assess(log, propensity=None, context=["x", "group"], max_steps=200).summary["targets"]["new"]
    assert log["y"][treated].mean() > 1.3 and target["interval"][0] < 1 < target["interval"][1] < 1.2
    assert "fitted" in target["reasons"][-1]


def test_custom_reward_model_replaces_blend(uniform_log, assess):
    result = assess(uniform_log(2000), reward_model=LogisticRegression(), max_steps=1)
    assert result.summary["targets"]["new"]["estimators"]["dm"]["value"] == pytest.approx(0.8, abs=0.03)


def test_pool_lists_out_of_distribution_contexts_first(uniform_log, assess):
    pool = pd.DataFrame({"x": [0.0, 0.1, 30.0, -0.1]}, index=list("abcd"))
    result = assess(uniform_log().assign(y=lambda frame: frame["x"] + frame["y"]), pool=pool)
    assert result.summary["targets"]["new"]["collect_next"][0]["row"] == "c"
    assert result.pool["action"].tolist() == ["B"] * 4 and result.pool["gain"].is_monotonic_decreasing
    assert len(result.pool) == 4 and "<table" in result._repr_html_()


def test_obp_feedback_with_positions_agrees_with_obp():
    from obp.ope import InverseProbabilityWeighting

    rng = np.random.default_rng(0)
    feedback = {
        "context": rng.normal(size=(400, 3)),
        "action": rng.integers(4, size=400),
        "reward": rng.integers(2, size=400),
        "position": rng.integers(3, size=400),
        "pscore": np.full(400, 0.25),
        "n_actions": 4,
        "action_context": rng.normal(size=(4, 2)),
    }
    dist = rng.dirichlet(np.ones(4), (400, 3)).transpose(0, 2, 1)
    actual = opecast.assess(feedback, dist, max_steps=15).summary["targets"]["action_dist"]["estimators"][
        "ipw"
    ]
    arguments = {key: feedback[key] for key in ("reward", "action", "position", "pscore")}
    expected = InverseProbabilityWeighting().estimate_policy_value(**arguments, action_dist=dist)
    assert actual["value"] == pytest.approx(expected, abs=1e-6)
    with pytest.raises(opecast.InputError, match="shape"):
        read_bandit_feedback(feedback, {"new": dist[:, :, :2]})


def test_open_bandit_sample_loads_with_item_features():
    import obp

    directory = f"{obp.__path__[0]}/dataset/obd/random/men"
    roles = {"action": "item_id", "reward": "click", "propensity": "propensity_score", "max_steps": 20}
    result = opecast.assess(
        directory, context=["user_feature_*", "position"], targets={"new": opecast.Always(3)}, **roles
    )
    log = pd.read_csv(f"{directory}/men.csv")
    ipw = (log["click"] * (log["item_id"] == 3) / log["propensity_score"]).mean()
    assert result.summary["targets"]["new"]["estimators"]["ipw"]["value"] == pytest.approx(ipw, abs=1e-9)
    low, high = result.summary["targets"]["new"]["interval"]
    assert low < ipw < high
    assert len(result.models.ensemble.encoding.action_features) == 34


@pytest.mark.parametrize("name", BUILT_IN)
def test_simulated_logs_have_true_propensities(name):
    simulated = supervised_to_bandit(name, noise=0.5)
    frame = simulated.frame
    assert simulated.continuous == (name == "diabetes")
    assert simulated.true_value > frame["reward"].mean()
    if not simulated.continuous:
        weights = (frame["action"] == frame["target"]) / frame["propensity"]
        assert weights.mean() == pytest.approx(1, abs=4 * weights.sem())


def test_quantile_bias_lowers_logger_reward():
    x = np.linspace(-2, 2, 400)
    table = pd.DataFrame({"x": x, "price": np.abs(x - 1) - 2 * np.maximum(x, 0)})
    plain, biased = (
        supervised_to_bandit(table, "price", 0.01, bias_feature=name).frame for name in (None, "x")
    )
    assert biased["reward"][x > 0].mean() < plain["reward"][x > 0].mean()


def test_subgroup_search_recovers_rule_without_false_positives():
    rng = np.random.default_rng(0)
    features = pd.DataFrame(rng.normal(size=(4000, 5))).add_prefix("x")
    features["recency"], features["channel"] = (
        rng.integers(1, 13, 4000) * 1.0,
        pd.Categorical(rng.choice(["Phone", "Web"], 4000)),
    )
    score = rng.exponential(size=4000)
    assert find_subgroups(features, score) == []
    planted = (features["recency"] > 9) & (features["channel"] == "Phone")
    (found,) = find_subgroups(features, score * (1 + 2 * planted.to_numpy()))
    assert set(found.rule.split(" and ")) == {"recency > 9", "channel = Phone"}
    assert found.ratio == pytest.approx(3 / 1.25, rel=0.15)
