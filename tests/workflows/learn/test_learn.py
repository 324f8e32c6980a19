import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import opecast
from opecast.cli import main
from opecast.data.bandit.columns import Columns
from opecast.data.bandit.policy_actions import read_action_values, select_candidates, select_control
from opecast.data.bandit.tables import build_bandit_log, read_log_table
from opecast.runs.policy_header import HEADER_KEY, read_header

ROLES = {"context": ["age", "region", "score"], "action": "arm", "reward": "y"}
FAST = {"members": 10, "max_steps": 60}


def compute_effects(frame):
    return np.where(frame["age"] > 50, 1.0, -1.0) + 0.5 * (frame["region"] == "north")


def simulate_log(row_count=1200, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, row_count),
            "region": rng.choice(["north", "south", "west"], row_count),
            "score": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
            "arm": rng.choice(["email", "none"], row_count),
            "user": [f"person{index}@example.org" for index in rng.integers(40, size=row_count)],
        }
    )
    return frame.assign(y=compute_effects(frame) * (frame["arm"] == "email") + rng.normal(0, 0.7, row_count))


def compute_value(policy):
    population = simulate_log(10_000, seed=99)
    return np.mean(compute_effects(population) * (policy(population) == "email"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("learn")


@pytest.fixture(scope="module")
def result(directory):
    options = {**ROLES, "context": [*ROLES["context"], "user"], "cluster": "user", **FAST}
    return opecast.learn(simulate_log(), **options, out=directory)


def test_policy_is_nearly_optimal_and_its_interval_covers_its_value(result):
    target, value = result.summary["targets"]["learned"], compute_value(result.policy)
    assert value > 0.95 * np.maximum(compute_effects(simulate_log(10_000, seed=99)), 0).mean()
    assert target["interval"][0] < value < target["interval"][1]
    assert result.summary["best"]["target"] == "learned" and result.summary["best"]["beats_baseline"]
    assert result.summary["policy"]["rules"][0]["rule"].startswith("age")


def test_policy_keeps_the_index_and_reads_unfamiliar_rows(result):
    rows = pd.DataFrame({"SCORE": np.nan, "region": ["mars", None], "age": [75, 25]}, index=["b", "a"])
    assert result.policy(rows).to_dict() == {"b": "email", "a": "none"}
    assert result.policy(rows.iloc[:1]).tolist() == ["email"] and result.policy(rows.iloc[:0]).empty
    with pytest.raises(opecast.InputError, match="age"):
        result.policy(rows.drop(columns="age"))


def test_saved_policy_acts_alike_and_holds_no_person(result, directory):
    path, rows = directory / "policy.safetensors", simulate_log(seed=1).drop(columns="user")
    pd.testing.assert_series_equal(opecast.load_policy(path)(rows), result.policy(rows))
    (users,) = [part for part in result.models.encoding.contexts.parts if part.column == "user"]
    assert not any(text in read_header(path) for text in ["example.org", *map(str, users.hashes[0])])


@pytest.mark.parametrize(
    ("change", "message"), [({"format": 99}, "newer opecast"), ({"encoder": {}}, "damaged")]
)
def test_unreadable_policy_is_refused(result, directory, tmp_path, change, message):
    path = directory / "policy.safetensors"
    header = json.dumps(json.loads(read_header(path)) | change)
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(path), tmp_path / "p.safetensors", {HEADER_KEY: header}
    )
    with pytest.raises(opecast.InputError, match=message):
        opecast.load_policy(tmp_path / "p.safetensors")


def test_budgeted_tree_from_the_command_line_is_a_target_on_a_later_log(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed in (0, 1):
        simulate_log(seed=seed).drop(columns="user").to_csv(f"{seed}.csv", index=False)
    flags = "--context * --action arm --reward y --propensity 0.5 --members 10 --max-steps 60"
    main(f"learn 0.csv {flags} --depth 2 --budget 0.3 --out first".split())
    assert "These rules are the whole policy" in capsys.readouterr().out
    assert "What each budget buys" in (tmp_path / "first/report.html").read_text()
    summary, policy = (
        json.loads((tmp_path / "first/summary.json").read_text()),
        opecast.load_policy("first/policy.safetensors"),
    )
    assert (policy(simulate_log(10_000, seed=2)) == "email").mean() == pytest.approx(0.3, abs=0.03)
    assert compute_value(policy) > 0.35 and summary["decision"]["baseline"] == "always none"
    curve = {point["budget"]: point for point in summary["gain_curve"]}
    assert curve[0.3]["interval"][0] < compute_value(policy) < curve[0.3]["interval"][1]
    assert (
        curve[0.05]["value"] < curve[0.3]["value"] < curve[1.0]["value"]
        and curve[1.0]["treated_fraction"] < 0.7
    )

    main(f"assess 1.csv {flags} --target first/policy.safetensors --out later".split())
    (later,) = json.loads((tmp_path / "later/summary.json").read_text())["targets"].values()
    assert later["interval"][0] < compute_value(policy) < later["interval"][1]


def test_losses_costs_and_missing_rewards_shape_the_policy():
    log = simulate_log()
    log["y"] = -log["y"].mask(np.arange(len(log)) % 10 == 0)
    policy = opecast.learn(
        log, **ROLES, **FAST, propensity=0.5, lower_is_better=True, cost={"email": 1.25}
    ).policy
    assert np.mean((policy(log) == "email") == (compute_effects(log) > 1.25)) > 0.85


def test_policy_keeps_to_the_logger_without_evidence():
    """The e-mail has no effect in the north, helps in the west, and is never sent in the south."""
    log, rng = simulate_log(2000), np.random.default_rng(1)
    rates = np.select([log["region"] == "south", log["region"] == "west"], [0.0, 0.1], 0.5)
    log["arm"] = np.where(rng.random(len(log)) < rates, "email", "none")
    log["y"] = (log["arm"] == "email") + rng.normal(size=len(log))
    result = opecast.learn(log, **ROLES, **FAST)
    assert np.mean((result.policy(log) == "none") == (log["region"] == "south")) > 0.97
    assert result.summary["policy"]["fallback_fraction"] == pytest.approx(1 / 3, abs=0.05)


def read_log(actions, **options):
    frame = pd.DataFrame({"arm": actions, "y": np.arange(len(actions)) % 3})
    table, columns = read_log_table(
        frame, Columns(action="arm", reward="y", targets={"logged": "arm"}, **options)
    )
    return table, build_bandit_log(table, columns)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([True, False]),
        pd.Series([3, 7], dtype="int8"),
        pd.Series([0.5, 1.0]),
        pd.Series([1, 2], dtype="Int64"),
        pd.Series(["007", "Bond"]),
        pd.Series(pd.Categorical(["low", "high"], ["low", "high", "unused"], ordered=True)),
    ],
    ids=lambda values: str(values.dtype),
)
def test_actions_keep_their_values_and_dtype(values):
    actions = values.repeat(12).reset_index(drop=True)
    table, log = read_log(actions)
    stored = read_action_values(table, "arm", log, select_candidates(log))
    restored = type(stored)(*json.loads(json.dumps(stored)))
    pd.testing.assert_series_equal(restored.build_series(log.actions, actions.index), actions)


@pytest.mark.parametrize(
    ("actions", "options", "expected"),
    [
        (["Mens E-Mail", "No E-Mail", "Normal"], {}, "No E-Mail"),
        ([True, False], {}, "False"),
        (["a", "none"], {"baseline": "a"}, "a"),
        (["a", "b"], {"cost": {"a": 1}}, "b"),
        (["a", "b", "b"], {}, "b"),
    ],
)
def test_control_is_inferred(actions, options, expected):
    log = read_log(actions * 12, **options)[1]
    assert log.labels[select_control(log, select_candidates(log), None)] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 0}, "depth must be"),
        ({"budget": 20}, "budget must be"),
        ({"budget": 0.2, "action": "region", "context": ["age"]}, "--control"),
        ({"budget": 0.2, "control": "sms"}, "control is 'sms'"),
        ({"control": "none"}, "without --budget"),
        ({"continuous": True}, "--continuous"),
        ({"action": "constant"}, "two such actions"),
        ({"targets": {"learned": "arm"}}, "other than 'learned'"),
        ({"targets": {"old": "absent.safetensors"}}, "no such file"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises(opecast.InputError, match=message):
        opecast.learn(simulate_log().assign(constant="a"), **ROLES | options)
