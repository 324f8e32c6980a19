"""Each check on a log that violates its assumption, and on a similar log that does not."""

import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks.checks import worlds
from benchmarks.checks.worlds import Problem
from opecast import Always
from opecast.data.bandit.folds import FOLD_COUNT, split_clusters
from opecast.estimation.bandit.checks.dependence import estimate_group_effect


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def get_failures(summary):
    return {check["name"]: check["detail"] for check in summary["checks"] if not check["passed"]}


def covers(estimate, value):
    return estimate["interval"][0] <= value <= estimate["interval"][1]


def get_width(estimate):
    return estimate["interval"][1] - estimate["interval"][0]


@pytest.mark.parametrize("options", [{}, {"fitted": True}, {"ramp": True}])
def test_clean_log_passes_every_check(summarize, rng, options):
    problem = worlds.draw_clean(rng, 1500, 2, "normal", **options)
    summary = summarize(problem)
    assert get_failures(summary) == {} and summary["cluster"] is None and summary["time"] == "day"
    assert summary["context"] == [column for column in problem.frame if column.startswith("x")]
    assert summary["best"]["target"] == "new" and summary["best"]["beats_baseline"]


@pytest.mark.parametrize("options", [{}, {"numeric": True, "fitted": True}, {"context": "*"}])
def test_clusters_are_detected_and_widen_interval(summarize, rng, options):
    problem = worlds.draw_clusters(rng, 80, worlds.draw_equal_sizes(20), assigned=True, **options)
    summary, independent = summarize(problem), summarize(problem, cluster="none", context=["x*"])
    assert "'unit'" in get_failures(summary)["clusters"] and "unit" not in summary["context"]
    means = problem.frame.query("a == 1").groupby("unit").y.mean()
    assert get_width(summary["targets"]["new"]) == pytest.approx(2 * 2.02 * stats.sem(means), rel=0.2)
    assert get_width(independent["logging_policy"]) < get_width(summary["logging_policy"]) / 2


def test_days_are_clusters_in_switchback(summarize, rng):
    assert summarize(worlds.draw_switchback(rng, 40))["cluster"] == "at"


def test_uncorrelated_named_cluster_costs_little_width(summarize, rng):
    problem = worlds.draw_clean(rng, 1500, 2, "normal")
    widths = [get_width(summarize(problem, cluster=name)["targets"]["new"]) for name in ("user", "none")]
    assert widths[0] == pytest.approx(widths[1], rel=0.1)


def test_few_or_crossed_clusters_are_uncertain(summarize, rng):
    few = summarize(worlds.draw_clusters(rng, 10, worlds.draw_equal_sizes(100), assigned=True))
    assert few["cluster"] == "unit" and few["targets"]["new"]["verdict"] != "reliable"
    single = worlds.draw_clusters(rng, 1, worlds.draw_equal_sizes(200), assigned=False)
    assert "1 effective clusters" in summarize(single, cluster="unit")["targets"]["new"]["reasons"][0]
    problem = worlds.draw_clusters(rng, 60, worlds.draw_equal_sizes(30), assigned=False)
    item = rng.integers(60, size=1800)
    problem.frame = problem.frame.assign(item=item, y=problem.frame.y + rng.normal(0, 0.6, 60)[item])
    assert "also correlated" in get_failures(summarize(problem))["clusters"]


def test_group_effect_matches_anova_with_equal_variances(rng):
    scores = stats.zscore(rng.normal(size=(30, 10)), axis=1) + rng.normal(0, 0.4, (30, 1))
    effect = estimate_group_effect(scores.ravel(), np.repeat(np.arange(30), 10))
    assert effect.p_value == pytest.approx(stats.f_oneway(*scores).pvalue)


def test_folds_keep_clusters_whole(rng):
    ids = rng.integers(37, size=500)
    folds = split_clusters(ids, seed=0)
    assert sorted(folds.order) == list(range(500))
    assert sum(len(set(ids[folds.get_rows(fold)])) for fold in range(FOLD_COUNT)) == 37
    assert np.diff(split_clusters(ids % 2, seed=0).edges).min() > 0


@pytest.mark.parametrize(
    ("kind", "fitted"), [("mediator", False), ("status", False), ("funnel", False), ("funnel", True)]
)
def test_leaked_columns_are_named_and_dropped(summarize, rng, kind, fitted):
    problem = worlds.draw_leak(rng, kind, fitted)
    summary = summarize(problem)
    assert summary["context"] == ["x0", "x1", "x2"] and "'x_" in get_failures(summary)["leaks"]
    assert summary["targets"]["new"]["value"] == pytest.approx(problem.value, rel=0.2)


def test_named_precondition_stays_in_context(summarize, rng):
    problem = worlds.draw_leak(rng, "funnel", fitted=True)
    summary = summarize(problem, context=["x0", "x_visit"])
    assert "x_visit" in summary["context"] and summary["targets"]["new"]["verdict"] == "uncertain"


@pytest.mark.parametrize(
    ("learner", "detail"),
    [(worlds.BOOSTED, "noise"), (LinearRegression, "regression"), (LogisticRegression, "out of fold")],
)
def test_target_fitted_on_log_is_not_reliable(summarize, rng, learner, detail):
    summary = summarize(worlds.draw_fitted_target(rng, learner, 10))
    assert detail in get_failures(summary)["fitted_targets"] and not summary["best"]["beats_baseline"]
    assert summary["targets"]["new"]["verdict"] == "uncertain"
    assert get_failures(summarize(worlds.draw_fitted_target(rng, learner, 10, independent=True))) == {}


def test_best_of_many_targets_allows_for_selection(summarize, rng):
    summary = summarize(worlds.draw_null_rules(rng, 8, binary=True))
    best, top = summary["best"], summary["targets"][summary["best"]["target"]]
    assert top["value"] == max(target["value"] for target in summary["targets"].values())
    assert best["value"] < top["value"] and not best["beats_baseline"]
    assert 1.2 < get_width(best) / get_width(top) < stats.norm.isf(0.025 / 8) / 1.96


@pytest.mark.parametrize("propensity", [None, 0.5])
def test_rollout_in_changing_season_gives_no_effect(summarize, rng, propensity):
    summary = summarize(worlds.draw_rollout(rng, lambda t: 0.1 + 0.8 * t, lambda t: 2 * t, propensity))
    assert "day" in summary["context"] and "time" in get_failures(summary)
    assert abs(summary["targets"]["new"]["versus_logging"]["value"]) < 0.08


def test_drift_is_first_reason_with_value_of_each_period(summarize, rng):
    target = summarize(worlds.draw_drift(rng, lambda t: 1 - 2 * t))["targets"]["new"]
    assert target["verdict"] == "uncertain" and "drifts" in target["reasons"][0]
    assert target["periods"][0]["value"] > 0.6 and target["periods"][-1]["versus_logging"]["interval"][1] < 0
    assert sum(period["rows"] for period in target["periods"]) == 3000


@pytest.mark.parametrize(
    ("rule", "context", "cause"),
    [
        ("x_tier == 'E'", "x*", "x_tier = E"),
        ("x1 > 1.8", "x*", "x1 > 1.7"),
        ("0 < x1 < 0.15", "x*", "and x1 < 0.15"),
        ("x1 > 1.3", "x0", "the propensity is 0.5"),
    ],
)
def test_impossible_action_is_not_reliable(summarize, rng, rule, context, cause):
    problem = worlds.draw_unavailable(rng, lambda frame: frame.eval(rule))
    summary = summarize(problem, context=[context], targets={"new": Always(2), "possible": Always(0)})
    target = summary["targets"]["new"]
    assert list(get_failures(summary)) == ["support"] and cause in target["reasons"][0]
    assert covers(target, problem.value) and "will not help" in target["advice"][0]
    assert target["verdict"] != "reliable" and summary["targets"]["possible"]["verdict"] == "reliable"


def test_short_log_is_advised_to_grow(summarize, rng):
    frame = worlds.draw_contexts(rng, 23).assign(
        a=[0, 2] * 11 + [3], p=[0.45] * 22 + [0.05], y=np.arange(23) % 3
    )
    target = summarize(Problem(frame, 1))["targets"]["new"]
    assert target["verdict"] == "unsupported" and "more rows would help" in target["advice"][0]


@pytest.mark.parametrize(("numeric", "context"), [(False, "x*"), (True, "x*"), (False, "x?")])
def test_confounder_with_many_levels_is_adjusted_for(summarize, rng, numeric, context):
    problem = worlds.draw_stores(rng, 200, 3000, numeric)
    summary = summarize(problem, context=[context])
    assert "x_store" in summary["context"] and problem.frame.query("a == 1").y.mean() > 0.2
    assert abs(summary["targets"]["new"]["versus_logging"]["value"]) < 0.07


def test_imbalance_after_weighting_is_reported(summarize, rng):
    # The action is uncorrelated with the column's value, so the linear behaviour model misses its dependence on it.
    frame = worlds.draw_contexts(rng, 4000).assign(x_hidden=rng.choice([-9, 0, 1], 4000, p=[0.05, 0.5, 0.45]))
    frame = frame.assign(
        a=worlds.draw_binary(rng, np.where(frame.x_hidden, 0.8, 0.2)), y=rng.normal(size=4000)
    )
    assert "'x_hidden'" in get_failures(summarize(Problem(frame, 0)))["balance"]


@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (lambda rng, count: rng.pareto(1.1, count), "heavy tail"),
        (lambda rng, count: np.where(np.arange(count) == 17, 1e12, rng.random(count)), "Row 17 "),
        (worlds.draw_purchases(0.01), "rare"),
        (lambda rng, count: np.zeros(count), "Every logged reward is 0"),
    ],
)
def test_heavy_tailed_or_rare_rewards_are_not_reliable(summarize, rng, draw, cause):
    summary = summarize(worlds.draw_rewards(rng, draw, 0))
    assert summary["targets"]["new"]["verdict"] == "uncertain" and cause in get_failures(summary)["tails"]


def test_kernel_bandwidth_adapts_to_peak(summarize, rng):
    summary = summarize(worlds.draw_doses(rng, lambda a: np.exp(-((a - 8) ** 2) / 2), 8.0, 0.1))
    assert "reduced" in get_failures(summary)["kernel_bias"] and covers(summary["targets"]["new"], 1)


def test_jump_at_target_action_is_not_reliable(summarize, rng):
    summary = summarize(worlds.draw_doses(rng, lambda a: 1.0 * (a < 10), 9.99, 0.3))
    assert (
        "jumps" in get_failures(summary)["kernel_bias"]
        and summary["targets"]["new"]["verdict"] == "uncertain"
    )
