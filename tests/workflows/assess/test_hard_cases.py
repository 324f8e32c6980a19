"""Inputs on which other libraries give a wrong answer, or none."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils._python_dispatch import TorchDispatchMode

import opecast
from benchmarks.checks.worlds import draw_rollout


def get_target(result):
    json.dumps(result.summary, allow_nan=False)
    return result.summary["targets"]["new"]


def covers(target, truth):
    return target["interval"][0] <= truth <= target["interval"][1]


@pytest.mark.parametrize("propensity", [1.0, None])
def test_target_without_overlap_is_unsupported(uniform_log, assess, propensity):
    target = get_target(assess(uniform_log().query("arm == 'A'"), propensity=propensity))
    assert (target["verdict"], target["unsupported_mass"]) == ("unsupported", 1)
    assert target["interval"] == [0, 1]
    assert target["estimators"]["snipw"]["value"] is None


def test_mass_on_unlogged_action_gets_worst_case_bounds(uniform_log, assess):
    log = uniform_log(2000)
    target = get_target(assess(log, pd.DataFrame({"A": [0.5] * 2000, "C": 0.5})))
    known_half = log.query("arm == 'A'")["y"].mean() / 2
    assert covers(target, known_half - 0.01) and covers(target, known_half + 0.51)
    assert target["interval"][1] - target["interval"][0] < 0.56
    assert target["verdict"] == "unsupported" and "'C'" in target["reasons"][0]


@pytest.mark.parametrize("known", [True, False])
def test_action_absent_from_some_contexts_is_detected(uniform_log, assess, known):
    log = uniform_log(3000)
    is_excluded = log["x"] > 0.25
    log.loc[is_excluded, ["arm", "p"]] = ["A", 1.0]
    target = get_target(assess(log, propensity="p" if known else None, max_steps=300))
    assert target["verdict"] == "unsupported"
    assert target["unsupported_mass"] == pytest.approx(0.4, abs=0.06)
    rule = target["overlap_gaps"][0]["rule"]
    assert float(rule.removeprefix("x > ")) == pytest.approx(0.25, abs=0.1) and rule in target["advice"][0]
    assert covers(target, 0.6 * 0.8) and covers(target, 0.6 * 0.8 + 0.4)


@pytest.mark.parametrize("value", [0, -0.2, np.nan, 1.5])
def test_invalid_propensity_error_reports_location(uniform_log, assess, value):
    log = uniform_log()
    log.loc[17, "p"] = value
    with pytest.raises(opecast.InputError, match=r"column 'p', row 17"):
        assess(log)


@pytest.mark.parametrize(("value", "hint"), [(50, "percentages"), (-0.69, "log-probabilities")])
def test_propensities_in_another_unit_get_a_hint(uniform_log, assess, value, hint):
    with pytest.raises(opecast.InputError, match=hint):
        assess(uniform_log().assign(p=value))


def test_tiny_propensity_is_reported_and_clipped(uniform_log, assess):
    log = uniform_log()
    log.loc[17, ["arm", "y", "p"]] = ["B", 0.0, 1e-9]
    target = get_target(assess(log))
    assert target["value"] == pytest.approx(0.8, abs=0.07) and covers(target, 0.8)
    assert target["interval"][1] - target["interval"][0] < 0.25
    assert any("Row 17" in reason for reason in target["reasons"])
    assert target["estimators"]["dr"]["out_of_range"] and target["estimators"]["dr"]["value"] < 0


def test_wrong_constant_propensity_is_not_reliable(uniform_log, assess):
    target = get_target(assess(uniform_log(), propensity=0.2))
    assert target["verdict"] == "uncertain" and "do not fit" in " ".join(target["reasons"])


@pytest.mark.parametrize(("row", "cause"), [([1.2, -0.2], "negative"), ([0.5, 0.4], "sum to 0.9")])
def test_invalid_target_probabilities_error_reports_row(uniform_log, assess, row, cause):
    probabilities = pd.DataFrame({"A": [0.333] * 600, "B": 0.666})
    probabilities.loc[41] = row
    with pytest.raises(opecast.InputError, match=f"row 41.*{cause}"):
        assess(uniform_log(), probabilities)


def test_infinite_rewards_are_refused_with_their_rows(uniform_log, assess):
    log = uniform_log()
    log.loc[[3, 9], "y"] = np.inf
    with pytest.raises(opecast.InputError, match="column 'y', rows 3, 9"):
        assess(log)


@pytest.mark.parametrize("rows", [0, 5])
def test_too_few_rows_are_refused(uniform_log, assess, rows):
    with pytest.raises(opecast.InputError, match="At least 20"):
        assess(uniform_log().head(rows))


def test_minimum_size_log_is_not_reliable(uniform_log, assess):
    assert get_target(assess(uniform_log(20), propensity=None))["verdict"] != "reliable"


def test_ordinal_rewards_use_mixture_likelihood(uniform_log, assess):
    log = uniform_log(2000)
    log["y"] = 1 + np.random.default_rng(1).binomial(4, np.where(log["arm"] == "B", 0.75, 0.25))
    result = assess(log, max_steps=200)
    assert result.summary["likelihood"] == "mixture" and covers(get_target(result), 4)
    assert result.models.uncertainty.mean[:, 1].mean() == pytest.approx(4, abs=0.1)


@pytest.mark.parametrize("constant", [0.0, 1.0, 0.1])
def test_constant_reward_is_recovered(uniform_log, assess, constant):
    target = get_target(assess(uniform_log().assign(y=constant)))
    assert target["value"] == pytest.approx(constant, abs=1e-9) and covers(target, constant)
    assert (target["interval"][1] > target["interval"][0]) == (constant in (0, 1))


def test_rare_positives_use_bernoulli_likelihood(uniform_log, assess):
    log = uniform_log(20_000).assign(y=1.0 * (np.random.default_rng(1).random(20_000) < 0.004))
    result = assess(log)
    assert result.summary["likelihood"] == "bernoulli" and covers(get_target(result), 0.004)
    assert get_target(result)["estimators"]["dm"]["value"] == pytest.approx(0.004, rel=0.3)


def test_whole_number_doses_stay_continuous(assess):
    rng = np.random.default_rng(0)
    dose, x = rng.integers(0, 11, 3000), rng.permutation(np.linspace(-1, 1, 3000))
    log = pd.DataFrame({"x": x, "arm": dose, "y": 0.3 * dose + x, "p": 1 / 11})
    targets = {"new": opecast.Always(4.5), "edge": opecast.Always(10), "beyond": opecast.Always(25)}
    found = assess(log, continuous=True, targets=targets, max_steps=150).summary["targets"]
    assert found["new"]["verdict"] == found["edge"]["verdict"] == "reliable"
    assert covers(found["new"], 1.35) and covers(found["edge"], 3)
    assert found["beyond"]["verdict"] == "unsupported"


def test_no_rows_by_actions_by_members_array_is_built(assess):
    rows, count, largest = 40_000, 80, []
    rng = np.random.default_rng(0)
    arm = rng.integers(count, size=rows)
    log = pd.DataFrame({"x": rng.normal(size=rows), "arm": arm, "y": 1.0 * (arm < 40), "p": 1 / count})
    probabilities = np.tile(np.where(np.arange(count) < 40, 0.7, 0.3) / 40, (rows, 1))

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **(kwargs or {}))
            largest.append(
                result.nbytes if isinstance(result, torch.Tensor) and result.is_floating_point() else 0
            )
            return result

    with Sizes():
        target = get_target(assess(log, probabilities, max_steps=5))
    assert max(largest) < 4 * rows * count * 10 / 4
    assert covers(target, 0.7)


def test_screened_run_resumes_and_ranks_pool_without_time(assess, tmp_path, capsys):
    """The log has no context, its clusters and time are detected, and the reward model holds a lambda."""
    log = draw_rollout(
        np.random.default_rng(0), lambda times: 0.1 + 0.8 * times, lambda times: 2 * times
    ).frame
    log = log.rename(columns={"a": "arm"}).assign(user=np.arange(2500) // 25)
    log["y"] += np.random.default_rng(1).normal(size=100)[log["user"]]
    options = {
        "context": [],
        "propensity": None,
        "pool": log[["x0"]].head(3),
        "out": tmp_path,
        "max_steps": 15,
    }
    first, second = (
        assess(
            log,
            opecast.Always(1),
            reward_model=make_pipeline(FunctionTransformer(lambda x: x), Ridge()),
            **options,
        )
        for _ in range(2)
    )
    assert (first.summary["context"], first.summary["cluster"], len(first.pool)) == (["day"], "user", 3)
    assert second.summary == first.summary and "already finished" in capsys.readouterr().err
