"""Recommendations, relative lifts and the advice on sample size."""

import numpy as np
import pytest
from scipy import stats

from opecast.data.bandit.objective import Objective
from opecast.estimation.decision import Lift, build_decision, compute_relative_lift
from opecast.estimation.results import Interval, ValueEstimate, Verdict


def build_estimate(value, margin):
    return ValueEstimate(value, Interval(value - margin, value + margin))


def decide(value, margin, lower_is_better=False, **details):
    defaults = {"baseline_value": build_estimate(2.0, 0.1), "changed_fraction": 0.5, "sample_size": 1000}
    lift = Lift(target="new", estimate=build_estimate(value, margin), unit="spend", **defaults | details)
    return build_decision(lift, Objective(lower_is_better))


@pytest.mark.parametrize(
    ("value", "options", "opening"),
    [
        (0.3, {}, "Switch to 'new'"),
        (
            -0.3,
            {},
            "Keep the logging policy: against it 'new' lowers the spend by 0.3 (95% interval 0.2 to 0.4)",
        ),
        (-0.3, {"lower_is_better": True}, "Switch to 'new'"),
        (0.3, {"lower_is_better": True}, "Keep"),
        (0.0, {}, "Cannot tell"),
        (0.3, {"verdict": Verdict.UNCERTAIN}, "Probably switch"),
        (0.3, {"verdict": Verdict.UNSUPPORTED, "is_eligible": False}, "Cannot tell"),
        (0.0, {"changed_fraction": 0.0}, "Keep the logging policy: 'new' makes the same decisions"),
    ],
)
def test_recommendation_follows_interval_direction_and_verdict(value, options, opening):
    assert decide(value, 0.1, **options).sentence.startswith(opening)


def test_advised_rows_give_stated_power():
    decision = decide(0.05, 0.1)
    error = 0.1 / 1.96 * np.sqrt(1000 / (1000 + decision.more_rows))
    assert stats.norm.sf(1.96 - 0.05 / error) == pytest.approx(0.8, abs=0.01)
    assert f"{decision.more_rows:,} more rows" in decision.details[0]


def test_no_rows_are_advised_if_bounds_exceed_lift():
    assert decide(0.05, 0.1, allowances=(0.06, 0.0)).more_rows is None


@pytest.mark.parametrize("baseline", [3.0, -3.0])
def test_relative_interval_covers_with_noisy_correlated_baseline(baseline):
    draws = np.random.default_rng(0).multivariate_normal([2, baseline], [[0.25, -0.2], [-0.2, 0.25]], 3000)
    ratios = [compute_relative_lift(*(build_estimate(each, 0.98) for each in draw), -0.8) for draw in draws]
    assert np.mean([each.interval.low < 2 / 3 < each.interval.high for each in ratios]) == pytest.approx(
        0.95, abs=0.012
    )


def test_relative_lift_is_omitted_if_baseline_could_be_zero():
    assert decide(0.3, 0.1, baseline_value=build_estimate(0.05, 0.1)).relative_lift is None
