from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import cdist

from benchmarks.recommender import loggers, slates
from opecast.data.bandit.columns import Always, Columns
from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.tables import read_bandit_log
from opecast.data.recommender.loggers import read_logger_log
from opecast.data.recommender.slates import read_slate_log
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.bandit.screening import Screening
from opecast.estimation.recommender.assessors import create_assessor
from opecast.estimation.recommender.interactions import SlateModel
from opecast.estimation.recommender.slates import assess_slates, screen_slates
from opecast.estimation.results import serialize
from opecast.functional.uncertainty import Decomposition
from tests.estimation.bandit.conftest import predict_linearly


def get_check(summary, name):
    return next(check for check in summary["checks"] if check["name"] == name)


def assert_covers(target, truth, max_width=np.inf):
    low, high = target["interval"]
    assert low <= truth <= high and high - low <= max_width


def summarize_slates(problem, **options):
    arguments = problem.arguments | options
    roles = [arguments.pop(role) for role in ("action", "reward", "propensity")]
    log = read_slate_log(problem.frame, Columns(action="-", reward="-", **arguments), *roles)
    screening = screen_slates(log, (), seed=0)
    return serialize(assess_slates(log, screening, predict_linearly(screening), seed=0).summary)


@pytest.mark.parametrize(
    ("world", "finding"),
    [
        (slates.World("additive", False, is_binary=False), None),
        (slates.World("additive", True, is_binary=False, logger="ranking", action_count=5), None),
        (slates.World("cascade", True, action_count=3, row_count=3000), "cascade weights"),
        (slates.World("competition", True, slot_count=2, action_count=3, row_count=6000), "later slots"),
        (slates.World("pairs", False, is_binary=False, action_count=5), "do not add up"),
        (slates.World("additive", False, is_binary=False, logger="joint"), "depend on one another"),
    ],
)
def test_slate_intervals_cover_and_the_check_names_the_structure(world, finding):
    problem = slates.build_problem(world, seed=1)
    summary = summarize_slates(problem, level=0.99)
    for name, truth in problem.truths.items():
        assert_covers(summary["targets"][name], truth)
        assert summary["targets"][name]["unsupported_mass"] == 0
    check = get_check(summary, "slots")
    assert check["passed"] if finding is None else finding in check["detail"]
    assert summary["rows"] == world.row_count
    totals = problem.frame[problem.arguments["reward"]].sum(axis=1)
    assert summary["logging_policy"]["value"] == pytest.approx(totals.mean())


def test_a_repeat_is_unsupported_in_a_log_of_rankings():
    problem = slates.build_problem(slates.World("additive", False, logger="ranking", row_count=600), seed=0)
    summary = summarize_slates(problem, targets={"repeat": Always([0, 0, 1])})
    assert summary["targets"]["repeat"]["verdict"] == "unsupported"


def test_a_column_that_a_later_slot_causes_is_left_out():
    problem = slates.build_problem(slates.World("additive", True, action_count=3, row_count=1500), seed=0)
    problem.frame["dwell"] = (problem.frame["s2"] == 1) + 0.1 * problem.frame["x0"]
    summary = summarize_slates(problem, context=["x*", "dwell"])
    assert "dwell" not in summary["context"] and not get_check(summary, "leaks")["passed"]


def assess_one_step(frame, predict=predict_linearly, **arguments):
    options = {
        name: arguments.pop(name) for name in ("logger", "logger_probs", "available") if name in arguments
    }
    screening = Screening(read_logger_log(frame, Columns(**arguments), **options))
    assessor = create_assessor(screening, predict(screening), seed=0)
    return serialize(assessor.summary), assessor


def test_known_loggers_are_weighted_by_their_mixture():
    ope = pytest.importorskip("obp.ope")
    problem = loggers.build_problem(loggers.World((2.0, -3.0), (0.3, 0.7), True, row_count=1000), seed=0)
    frame, (summary, _) = problem.frame, assess_one_step(problem.frame, **problem.arguments)
    mixture = frame[["by_0", "by_1"]].to_numpy() @ np.bincount(frame["policy"]) / len(frame)
    expected = ope.InverseProbabilityWeighting().estimate_policy_value(
        reward=frame["reward"].to_numpy(),
        action=frame["action"].to_numpy(),
        position=np.zeros(len(frame), int),
        pscore=mixture,
        action_dist=problem.arguments["targets"]["greedy"].to_numpy()[..., None],
    )
    assert summary["targets"]["greedy"]["estimators"]["ipw"]["value"] == pytest.approx(expected)


@pytest.mark.parametrize("sharpness", [(2.0, -3.0), (np.inf, 0.0)])
def test_pooling_by_own_propensities_narrows_the_interval(sharpness):
    problem = loggers.build_problem(loggers.World(sharpness, (0.6, 0.4), False, action_count=4), seed=0)
    arguments = {key: value for key, value in problem.arguments.items() if key != "logger"}
    pooled, separate = (
        assess_one_step(problem.frame, **arguments, **more)[0] for more in ({}, {"logger": "none"})
    )
    assert get_check(pooled, "loggers")["passed"]
    assert_covers(
        pooled["targets"]["uniform"],
        problem.truths["uniform"],
        0.8 * np.ptp(separate["targets"]["uniform"]["interval"]),
    )


@pytest.mark.parametrize(
    ("column", "message"), [("x0", "different values of 'x0'"), ("reward", "different rewards")]
)
def test_loggers_that_differ_in_contexts_or_rewards_are_not_pooled(column, message):
    problem = loggers.build_problem(loggers.World((1.0, -1.0), (0.5, 0.5), True, row_count=1000), seed=0)
    problem.frame[column] += problem.frame["policy"]
    summary, assessor = assess_one_step(problem.frame, **problem.arguments)
    assert message in get_check(summary, "loggers")["detail"]
    assert assessor.rows.query("target == 'uniform'")["weight"].to_numpy() == pytest.approx(
        1 / 8 / problem.frame["propensity"]
    )


def test_an_unavailable_action_is_unsupported_mass(uniform_log):
    frame = uniform_log().assign(shown="A|B")
    frame.loc[frame.index[frame["arm"] == "A"][:12], "shown"] = "A"
    arguments = {"action": "arm", "reward": "y", "propensity": "p", "targets": {"B": Always("B")}}
    target = assess_one_step(frame, available="shown", **arguments)[0]["targets"]["B"]
    assert target["unsupported_mass"] == pytest.approx(12 / 600) and "not available" in target["reasons"][0]
    assert target["verdict"] == "uncertain"


def predict_mean(screening):
    """A reward model that has learned nothing, and knows it."""
    log = screening.log
    ones = torch.ones(
        len(log), 1 + sum(target.mass.shape[1] for target in log.targets.values()), dtype=torch.float64
    )
    uncertainty = Decomposition(log.rewards.mean() * ones, 0.25 * ones, ones)
    encoding = BanditEncoding.fit([replace(log, action_features=None)])
    return Predictions(encoding, uncertainty, torch.ones(3), None, uncertainty.mean, 0 * ones, {})


def build_catalogue(item_effect=0.0, row_count=6000):
    """Items 0 to 599 are logged uniformly, and are worth their category's index over 4. The last two are new."""
    rng, categories = np.random.default_rng(0), np.append(np.arange(601) % 5, 5)
    items = rng.integers(600, size=row_count)
    means = categories / 4 + item_effect * rng.normal(size=602)
    frame = pd.DataFrame(
        {"x": rng.normal(size=row_count), "item": items, "y": means[items] + rng.normal(size=row_count)}
    )
    features = pd.DataFrame({"item": np.arange(602), "category": [f"kind {code}" for code in categories]})
    features["title"] = [f"title {601 - item:03}" for item in range(602)]
    arguments = {
        "context": "x",
        "action": "item",
        "reward": "y",
        "propensity": 1 / 600,
        "action_features": features,
    }
    return frame, means, arguments | {"predict": predict_mean}


def test_feature_weights_give_rare_and_new_items_their_categorys_value():
    frame, means, arguments = build_catalogue()
    summary, _ = assess_one_step(frame, targets={item: Always(item) for item in (4, 600, 601)}, **arguments)
    for item in (4, 600):
        target = summary["targets"][str(item)]
        assert_covers(target, means[item], max_width=0.7)
        # With one categorical feature, MIPS is the mean reward of the item's category.
        expected = frame["y"][frame["item"] % 5 == item % 5].mean()
        assert target["estimators"]["mips"]["value"] == pytest.approx(expected, abs=0.06)
        assert target["verdict"] == "reliable" and target["changed_fraction"] > 0.99
    assert summary["targets"]["601"]["verdict"] == "unsupported"
    assert get_check(summary, "action_features")["passed"]


def test_effects_that_the_features_omit_are_found_and_covered():
    frame, means, arguments = build_catalogue(item_effect=0.5)
    best = np.argsort(means[:600])[-60:]
    summary, _ = assess_one_step(
        frame, targets={"best": np.resize(best, len(frame)), "new": Always(600)}, **arguments
    )
    assert "standard deviation of 0.5" in get_check(summary, "action_features")["detail"]
    assert_covers(summary["targets"]["best"], means[best].mean(), max_width=0.8)
    assert np.ptp(summary["targets"]["new"]["interval"]) > 3.9 * 0.5


def test_a_peak_of_the_reward_at_the_targets_features_is_covered():
    rng = np.random.default_rng(0)
    features, contexts = rng.normal(size=(600, 3)), rng.normal(size=(6000, 3))
    means = 2 * np.exp(-cdist(contexts, features, "sqeuclidean"))
    items = rng.integers(600, size=6000)
    frame = (
        pd.DataFrame(contexts).add_prefix("x").assign(item=items, y=rng.normal(means[np.arange(6000), items]))
    )
    summary, _ = assess_one_step(
        frame, context="x*", action="item", reward="y", propensity=1 / 600, targets={"nearest": means.argmax(1)},
        action_features=pd.DataFrame(features).add_prefix("f").assign(item=np.arange(600)), predict=predict_mean,
    )  # fmt: skip
    assert_covers(summary["targets"]["nearest"], means.max(1).mean(), max_width=1.5)


def test_a_category_that_some_contexts_never_get_is_unsupported():
    frame, _, arguments = build_catalogue()
    frame["item"] -= (frame["item"] % 5 == 4) & (frame["x"] > 0)
    assert (
        assess_one_step(frame, targets={"4": Always(4)}, **arguments)[0]["targets"]["4"]["verdict"]
        == "unsupported"
    )


def test_feature_weights_need_no_context_and_allow_for_sampling_weights():
    frame, means, arguments = build_catalogue(row_count=2000)
    frame = frame.assign(size=1 + 3 * (frame["x"] > 0), y=frame["y"] + (frame["x"] > 0))
    arguments |= {"context": (), "weights": "size", "targets": {"4": Always(4)}}
    assert_covers(assess_one_step(frame, **arguments)[0]["targets"]["4"], means[4] + 0.8, max_width=1.2)


def test_slates_take_fitted_propensities_clusters_and_action_features():
    problem = slates.build_problem(
        slates.World("additive", False, False, action_count=4, row_count=800), seed=0
    )
    problem.frame["user"] = problem.frame.index // 2
    features = pd.DataFrame({"item": range(4), "price": [3.5, 1.0, 2.0, 8.0]})
    summary = summarize_slates(problem, propensity=None, cluster="user", action_features=features)
    assert_covers(summary["targets"]["softmax"], problem.truths["softmax"])
    assert (summary["propensities"], summary["cluster"]) == ("fitted", "user")


def test_a_target_that_no_whole_slate_matches_keeps_the_default_weights():
    world = slates.World("additive", False, is_binary=False, slot_count=5, action_count=10, row_count=1000)
    problem = slates.build_problem(world, seed=0)
    target = summarize_slates(problem, targets={"fixed": Always(list(range(5)))})["targets"]["fixed"]
    assert target["estimators"]["slate_ipw"]["value"] == 0 and target["unsupported_mass"] == 0


def test_the_loggers_favourites_do_not_pass_for_an_effect_of_repeats():
    """The reward adds up over the slots, and the model is a constant, so it misses which actions are good."""
    rng, count = np.random.default_rng(0), 4000
    contexts = rng.integers(4, size=count)
    is_favourite = rng.random((count, 4)) < 0.55
    actions = (contexts[:, None] + np.where(is_favourite, 0, rng.integers(1, 4, (count, 4)))) % 4
    frame = pd.DataFrame({"x": contexts, "y": rng.normal(is_favourite.sum(1))}).loc[
        np.arange(count).repeat(4)
    ]
    frame = frame.reset_index(drop=True).assign(
        a=actions.ravel(), p=np.where(is_favourite, 0.55, 0.15).ravel()
    )
    log = replace(
        read_bandit_log(frame, Columns(["x"], "a", "y", "p")), cluster_codes=np.arange(count).repeat(4)
    )
    predicted = np.full(len(log), log.rewards.mean())
    assert SlateModel(log, predicted, np.ones(len(log)), 4, False).directions
    assert not SlateModel(log, predicted, log.propensities, 4, False).directions
