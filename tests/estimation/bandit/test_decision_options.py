"""Baselines, direction, levels, costs, weights, segments and missing rewards, on simulated logs with linear models."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit

from benchmarks.checks.worlds import Problem
from opecast import Always
from opecast.utilities.errors import InputError

TARGETS = {"new": Always(1), "old": Always(0), "rule": "rule"}


def simulate_log(seed=0, row_count=3000):
    """A randomised log. Action 1 adds 1 in the north and subtracts 0.4 in the south, so "new" is worth 2.3."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x0": rng.normal(size=row_count), "a": rng.integers(2, size=row_count), "p": 0.5})
    frame["x_region"] = rng.choice(["north", "south"], row_count)
    frame["rule"] = (frame.x_region == "north") * 1
    frame["y"] = 2 + frame.x0 + frame.a * (1.4 * frame.rule - 0.4) + rng.normal(size=row_count)
    return frame


@pytest.fixture
def assess(summarize):
    return lambda frame, **options: summarize(Problem(frame, 0), **{"targets": TARGETS} | options)


def contains(estimate, value):
    return estimate["interval"][0] < value < estimate["interval"][1]


def test_decision_compares_best_target_with_named_baseline(assess):
    frame = simulate_log()
    summary = assess(frame, baseline="old")
    decision = summary["decision"]
    assert (decision["recommendation"], decision["target"], decision["baseline"]) == ("switch", "rule", "old")
    assert contains(decision["lift"], 0.5) and contains(decision["relative_lift"], 0.25)
    assert decision["lift"] == summary["targets"]["rule"]["versus_baseline"]
    assert decision["changed_fraction"] == pytest.approx(frame.rule.mean())
    assert summary["best"]["beats_baseline"] and "sensitivity" not in decision

    summary = assess(frame, baseline="rule")
    assert (summary["decision"]["recommendation"], summary["decision"]["target"]) == ("keep", "new")
    assert summary["best"]["target"] == "rule" and not summary["best"]["beats_baseline"]


@pytest.mark.parametrize("baseline", [0, "0", Always(0), "rule"])
def test_baseline_can_be_action_or_column(assess, baseline):
    decision = assess(simulate_log(), targets={"new": Always(1)}, baseline=baseline)["decision"]
    assert contains(decision["lift"], -0.2 if baseline == "rule" else 0.3)


def test_lower_is_better_mirrors_negated_reward(assess):
    frame, options = simulate_log(), {"cost": {1: 0.1}, "by": "x_region"}
    gains, losses = (
        assess(frame, **options),
        assess(frame.assign(y=-frame.y), lower_is_better=True, **options),
    )
    assert losses["recommendations"] == gains["recommendations"]
    assert losses["best"]["target"] == "rule" and losses["best"]["beats_baseline"]
    assert losses["best"]["value"] == pytest.approx(-gains["best"]["value"], abs=1e-3)
    assert [pair["first"] for pair in losses["differences"]] == [
        pair["first"] for pair in gains["differences"]
    ]
    assert losses["decision"]["lift"]["interval"] == pytest.approx(
        [-end for end in gains["decision"]["lift"]["interval"][::-1]], abs=1e-3
    )
    assert [each["targets"]["new"]["recommendation"] for each in losses["segments"]] == ["switch", "keep"]
    assert "lowers the mean y per decision after costs" in losses["decision"]["sentence"]


def test_cost_shifts_every_estimate_and_can_reverse_decision(assess):
    frame, targets = simulate_log(), {"new": Always(1)}
    free, costly = assess(frame, targets=targets), assess(frame, targets=targets, cost=["1=0.75"])
    assert [each["decision"]["recommendation"] for each in (free, costly)] == ["switch", "keep"]
    assert costly["logging_policy"]["value"] == pytest.approx((frame.y - 0.75 * frame.a).mean())
    before, after = free["targets"]["new"], costly["targets"]["new"]
    pairs = [(before, after), (before["per_changed_decision"], after["per_changed_decision"])]
    for gross, net in [
        *pairs,
        *zip(before["estimators"].values(), after["estimators"].values(), strict=True),
    ]:
        assert [net["value"], *net["interval"]] == pytest.approx(
            np.array([gross["value"], *gross["interval"]]) - 0.75
        )


def test_level_scales_every_interval(assess):
    def list_widths(summary):
        target, segment = summary["targets"]["new"], summary["segments"][0]["targets"]["new"]["lift"]
        parts = target, target["versus_logging"], target["per_changed_decision"], target["estimators"]["dr"]
        parts += summary["logging_policy"], summary["best"], summary["decision"]["relative_lift"], segment
        return np.array([np.ptp(part["interval"]) for part in parts])

    usual, narrow = (
        assess(simulate_log(), targets={"new": Always(1)}, by="p", level=each) for each in (0.95, 0.8)
    )
    assert list_widths(narrow) / list_widths(usual) == pytest.approx(stats.norm.ppf(0.9) / 1.96, rel=0.02)
    assert "80% interval" in narrow["decision"]["sentence"]


def test_weights_undo_sampling_by_context_action_and_reward(assess):
    frame = simulate_log(row_count=20_000)
    frame["w"] = 1 + 3 * (frame.y < 2.5) + 2 * (frame.rule & frame.a)
    sample = frame[np.random.default_rng(1).random(len(frame)) < 1 / frame.w]
    summary = assess(sample, weights="w", context=["*"], by="x_region")
    target = summary["targets"]["new"]
    assert summary["context"] == ["x0", "x_region"] and all(check["passed"] for check in summary["checks"])
    assert summary["logging_policy"]["value"] == pytest.approx(np.average(sample.y, weights=sample.w))
    assert summary["segments"][0]["share"] == pytest.approx(np.average(sample.rule, weights=sample.w))
    assert target["changed_fraction"] == pytest.approx(np.average(sample.a == 0, weights=sample.w))
    assert target["estimators"]["snipw"]["value"] == pytest.approx(
        np.average(sample.y, weights=sample.w * sample.a)
    )
    assert target["estimators"]["ipw"]["value"] == pytest.approx(
        np.average(2 * sample.a * sample.y, weights=sample.w)
    )
    assert contains(target, 2.3) and contains(target["per_changed_decision"], 0.3)
    assert all(contains(target["estimators"][name], 2.3) for name in ("dr", "sndr", "replay"))


def test_segment_intervals_are_joint_and_small_segments_have_no_estimate(assess):
    frame = simulate_log().assign(group=lambda frame: frame.x_region.mask(frame.index < 5))
    segments = assess(frame, targets={"new": Always(1)}, by="group")["segments"]
    assert [(each["segment"], bool(each["targets"])) for each in segments] == [
        *[("north", True), ("south", True), ("(missing)", False)]
    ]
    assert contains(segments[0]["targets"]["new"]["lift"], 0.5)
    assert contains(segments[1]["targets"]["new"]["lift"], -0.2)
    alone = stats.ttest_1samp(frame.y[frame.group == "north"], 0).confidence_interval()
    assert 1.1 < np.ptp(segments[0]["logging_policy"]["interval"]) / np.ptp(alone) < 1.3


@pytest.mark.parametrize("propensity", ["p", None])
def test_column_that_action_changed_gives_no_segments(assess, propensity):
    frame = simulate_log()
    frame["clicked"] = np.random.default_rng(1).random(len(frame)) < 0.3 + 0.3 * frame.a
    summary = assess(frame, by="clicked", propensity=propensity)
    assert "segments" not in summary
    assert "No values are given by 'clicked'" in " ".join(summary["decision"]["details"])


@pytest.mark.parametrize(("trend", "verdict"), [(0, "reliable"), (2, "unsupported")])
def test_pending_rewards_are_represented_by_earlier_rows_unless_rewards_change(assess, trend, verdict):
    frame = simulate_log(row_count=1000).assign(x_day=pd.date_range("2020-01-01", periods=1000))
    summary = assess(frame.assign(y=(frame.y + trend * frame.index / 1000)[:750]), cluster="none")
    assert summary["targets"]["new"]["verdict"] == verdict
    assert contains(summary["targets"]["new"], 2.3 + trend / 2)


def test_quantity_is_segmented_at_quartiles(assess):
    frame = simulate_log(row_count=400).assign(age=np.arange(400) // 4)
    segments = assess(frame, by="age")["segments"]
    assert [each["segment"] for each in segments] == [
        "up to 24",
        "over 24, up to 49",
        "over 49, up to 74",
        "over 74",
    ]
    assert [each["rows"] for each in segments] == [100] * 4


def test_missing_rewards_are_reweighted_and_reported(assess):
    frame = simulate_log(row_count=6000)
    frame["y"] = frame.y.where(np.random.default_rng(1).random(len(frame)) < expit(1 - frame.x0))
    summary = assess(frame)
    check = next(check for check in summary["checks"] if check["name"] == "missing_rewards")
    assert frame.y.mean() < 1.95 and contains(summary["logging_policy"], 2.15)
    assert contains(summary["targets"]["new"], 2.3) and contains(summary["decision"]["lift"], 0.35)
    assert summary["targets"]["new"]["changed_fraction"] == pytest.approx(1 - frame.a.mean())
    assert f"missing in {frame.y.isna().sum():,}" in check["detail"] and "'x0'" in check["detail"]
    assert summary["rows"] == 6000 and summary["targets"]["new"]["verdict"] == "reliable"


def test_rewards_that_are_never_observed_after_an_action_give_no_recommendation(assess):
    frame = simulate_log()
    summary = assess(frame.assign(y=frame.y.mask(frame.a + frame.rule == 2)), targets={"new": Always(1)})
    assert summary["targets"]["new"]["verdict"] == "unsupported" and contains(summary["targets"]["new"], 2.3)
    assert summary["decision"]["recommendation"] == "cannot tell" and summary["decision"]["more_rows"] is None


def test_sensitivity_matches_closed_form_and_names_strongest_confounder(assess):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(2, size=(8000, 3)), columns=["x_confounder", "x_outcome", "x_action"])
    propensities = 0.2 + 0.4 * frame.x_confounder + 0.2 * frame.x_action
    frame["a"] = (rng.random(len(frame)) < propensities) * 1
    frame["y"] = 0.5 * frame.a + frame.x_confounder + 3 * frame.x_outcome + rng.normal(size=len(frame))
    sensitivity = assess(frame, targets={"new": Always(1)}, baseline=0)["decision"]["sensitivity"]

    def solve_strength(square):
        return (np.sqrt(square**2 + 4 * square) - square) / 2

    representer = np.mean(1 / (propensities * (1 - propensities)))
    assert sensitivity["robustness_value"] == pytest.approx(solve_strength(0.25 / representer), rel=0.1)
    assert 0 < sensitivity["interval_robustness_value"] < sensitivity["robustness_value"]
    # Without the confounder the propensities are 0.4 and 0.6, and the residual variance is 0.207 higher.
    assert sensitivity["strongest_column"] == "x_confounder"
    assert sensitivity["strongest_strength"] == pytest.approx(
        solve_strength(0.207 * (representer * 0.24 - 1)), rel=0.15
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "older"}, "'older', which is not among the targets"),
        ({"baseline": "new", "targets": {"new": Always(1)}}, "the only target"),
        ({"level": 95}, "level must be from 0.5 to 0.9999, not 95"),
        ({"lower_is_better": "no"}, "give True or False"),
        ({"cost": {2: 1}}, "cost names '2', which is not among the actions"),
        ({"cost": ["1=free"]}, "a finite number"),
        ({"cost": ["1=1", "1=2"]}, "given twice"),
        ({"cost": {1: 1}, "continuous": True}, "--cost .* does not apply to continuous"),
        ({"weights": "x0"}, "column 'x0', rows .* is negative"),
        ({"by": "y"}, "known before the decision"),
        ({"by": "name"}, "200 different values; the limit is 100"),
        ({"reward": "purchase"}, "If a blank means 0, write 0"),
        ({"reward": "rare"}, "leaves 5 known rewards"),
    ],
)
def test_invalid_option_is_refused_by_name(assess, options, message):
    frame = simulate_log(row_count=200).assign(name=[f"user {index}" for index in range(200)])
    frame = frame.assign(purchase=frame.rule.replace(0, np.nan), rare=frame.y[:5])
    with pytest.raises(InputError, match=message):
        assess(frame, **options)
