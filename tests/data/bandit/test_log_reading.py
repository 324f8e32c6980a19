"""The actions, rewards, propensities and context that are read from a log."""

import io

import numpy as np
import pandas as pd
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from opecast import Always, InputError
from opecast.data.bandit.columns import Columns
from opecast.data.bandit.log_parts import share_labels, take_rows
from opecast.data.bandit.obp_feedback import read_bandit_feedback
from opecast.data.bandit.tables import read_bandit_log, read_pool, read_unlabelled_rows
from opecast.data.bandit.timeline import read_timeline
from opecast.workflows.settings import ModelSettings

RNG = np.random.default_rng(0)
ROW_COUNT = 600
LOG = pd.DataFrame(
    {"x": RNG.normal(size=ROW_COUNT), "arm": RNG.integers(2, size=ROW_COUNT), "y": RNG.normal(size=ROW_COUNT)}
)


def read_csv_log(frame, context=("x",), sep=",", **columns):
    return read_bandit_log(
        io.StringIO(frame.to_csv(index=False, sep=sep)), Columns(context, "arm", "y", **columns)
    )


@pytest.mark.parametrize("labels", [("1.1", "1.10"), ("007", "7"), ("aB3x", "Ab3X"), ("1,5", "2,5")])
def test_similar_actions_stay_distinct(labels):
    frame = LOG.assign(arm=np.take(labels, LOG.arm), new=labels[1])
    log = read_csv_log(frame, sep=";", targets={"first": Always(labels[0]), "second": "new"})
    np.testing.assert_array_equal(log.targets["first"].at_logged, LOG.arm == 0)
    np.testing.assert_array_equal(log.targets["second"].at_logged, LOG.arm == 1)
    assert sorted(share_labels([log, log])[1].labels) == sorted(labels)


def test_spellings_with_different_rewards_are_refused_until_declared_categorical():
    frame = LOG.assign(arm=np.take(["ab", "AB"], LOG.arm))
    assert len(read_csv_log(frame).labels) == 1
    frame["y"] += LOG.arm
    with pytest.raises(InputError, match=r"'ab' and 'AB' look like one action.*--categorical"):
        read_csv_log(frame)
    log = read_csv_log(frame, categorical="arm", targets={"new": Always("AB")})
    np.testing.assert_array_equal(log.targets["new"].at_logged, LOG.arm)


def test_a_reward_of_labels_needs_success():
    frame = LOG.assign(y=np.where(LOG.y > 0, "won", "lost"))
    with pytest.raises(InputError, match=r"'lost', 'won'.*--success"):
        read_csv_log(frame)
    np.testing.assert_array_equal(read_csv_log(frame, success="Won").rewards, LOG.y > 0)


@pytest.mark.parametrize("treated_probability", [1 / (1 + np.exp(-LOG.x)), np.full(ROW_COUNT, 0.3)])
def test_the_probability_of_one_arm_is_not_a_propensity(treated_probability):
    is_treated = np.random.default_rng(1).random(ROW_COUNT) < treated_probability
    frame = LOG.assign(arm=np.where(is_treated, "drug", "placebo"), score=treated_probability)
    with pytest.raises(InputError, match="column 'score' looks like the probability of 'drug' on every row"):
        read_csv_log(frame, propensity="score")
    frame["score"] = np.where(is_treated, frame.score, 1 - frame.score)
    np.testing.assert_array_equal(read_csv_log(frame, propensity="score").propensities, frame.score)


def test_integers_are_codes_only_if_their_effect_is_not_smooth():
    level = np.arange(ROW_COUNT) % 40
    effects = {True: RNG.normal(size=40)[level], False: np.sin(level / 6) + 3 * (level > 20)}
    for is_code, effect in effects.items():
        frame = LOG.assign(branch=level, y=LOG.y + effect)
        assert (read_csv_log(frame, ["branch"]).features.branch.dtype == "category") == is_code
    assert read_csv_log(frame, ["branch"], categorical=["branch"]).features.branch.dtype == "category"


@pytest.mark.parametrize("context", [(), ["*"]])
def test_a_log_may_have_no_context(context):
    assert read_csv_log(LOG[["arm", "y"]], context).features.shape == (ROW_COUNT, 0)


def test_auxiliary_columns_hold_ids_and_dates_and_do_not_change_the_fingerprint():
    days = pd.date_range("2024-01-01", periods=ROW_COUNT).to_numpy("datetime64[us]")
    frame = LOG.assign(
        user=[f"u{row // 6}" for row in range(ROW_COUNT)], shop=LOG.index % 7, day=days, other=LOG.x
    )
    frame = frame.assign(created_at=days.astype(np.int64) // 10**6, bad_date=["13/13/2024", "1/2/2024"] * 300)
    for log in (read_csv_log(frame), read_bandit_log(frame.set_index("day"), Columns(["x"], "arm", "y"))):
        assert log.fingerprint == read_csv_log(LOG).fingerprint
        assert set(log.auxiliary) == {"user", "shop", "day", "created_at", "bad_date"}
        assert set(log.date_columns) == {"day", "created_at"}
        assert log.auxiliary.user.nunique() == 100
        np.testing.assert_array_equal(
            take_rows(log, np.arange(50, 99), "part").get_dates("created_at"), days[50:99]
        )
    named = read_csv_log(frame[["x", "arm", "y", "user", "day"]], ["*"], cluster="USER", time="day")
    assert (list(named.features), named.cluster, len(set(named.cluster_codes))) == (
        ["x", "user"],
        "user",
        100,
    )
    np.testing.assert_array_equal(named.times, days)


def test_pool_has_the_columns_of_the_log():
    frame = LOG.assign(
        embedding=list(RNG.normal(size=(ROW_COUNT, 2))), area=np.take(["01234", "10115"], LOG.arm)
    )
    columns = Columns(
        ["embedding", "area"], "arm", "y", targets={"new": lambda rows: (rows.area == "10115") * 1}
    )
    log, rows = read_bandit_log(frame, columns), frame[["area", "embedding"]]
    for pool in (
        read_pool(rows, columns, log),
        read_unlabelled_rows(rows, list(log.features), columns.targets, log.labels),
    ):
        pd.testing.assert_frame_equal(pool.features, log.features)
        np.testing.assert_array_equal(pool.targets["new"].actions[:, 0], LOG.arm)


def test_obp_feedback_with_continuous_actions():
    feedback = {
        "context": LOG[["x"]].to_numpy(),
        "action": LOG.x + 1,
        "reward": LOG.y,
        "pscore": np.full(ROW_COUNT, 2.0),
    }
    log = read_bandit_feedback(feedback, {"new": LOG.x.to_numpy()}, continuous=True)
    assert log.labels is None and log.propensities[0] == 2
    np.testing.assert_array_equal(log.actions - 1 - log.targets["new"].actions[:, 0] < 1e-9, True)


@pytest.mark.parametrize("convert", [lambda times: times, lambda times: times.astype(str)])
@pytest.mark.parametrize(
    ("end", "row_count"),
    [
        ("2024-01-03", 72),
        ("2024-01-03 09:00", 58),
        ("2024-01-03T09:00+09:00", 58),
        ("2024-01-03T00:00Z", 58),
        (pd.Timestamp("2024-01-03 09:00", tz="Asia/Tokyo"), 58),
        (pd.Timestamp("2024-01-03"), 72),
    ],
)
def test_snapshots_use_local_time(convert, end, row_count):
    times = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="h", tz="Asia/Tokyo")
    columns = Columns(["x"], "arm", "y", targets={"logged": LOG.arm[::-1]})
    log = read_timeline(LOG.assign(time=convert(times)), columns, "time", [end], {}).log
    assert len(log) == row_count and log.targets["logged"].at_logged.all()


def test_a_reward_model_with_a_lambda_has_stable_settings():
    def build_model(power):
        return make_pipeline(FunctionTransformer(lambda inputs: inputs**power))

    models = [
        build_model(2),
        build_model(2),
        build_model(3),
        make_pipeline(FunctionTransformer(lambda x: -x)),
    ]
    names = [ModelSettings(reward_model=model).settings()["reward_model"] for model in models]
    assert names[0] == names[1] and len(set(names)) == 3
