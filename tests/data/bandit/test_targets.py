"""Every way to state "arm 1 where x > 0" gives that policy."""

import io

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

from opecast import InputError
from opecast.data.bandit.columns import Columns, Probabilities
from opecast.data.bandit.tables import read_bandit_log, read_target

RNG = np.random.default_rng(0)
LOG = pd.DataFrame(
    {
        "x": RNG.choice([-2.5, -1, 1, 2.5], 200),
        "z": RNG.normal(size=200),
        "arm": RNG.integers(2, size=200),
        "y": 1.0,
    }
)
RULE = (LOG.x > 0) * 1


def read_spec(source, spec, context=("x", "z")):
    return read_bandit_log(source, Columns(context, "arm", "y", targets={"new": spec})).targets["new"]


def assert_follows_rule(frame, spec, source=None, **arguments):
    target = read_spec(frame if source is None else source, spec, **arguments)
    np.testing.assert_allclose(target.at_logged, (LOG.arm == RULE)[frame.index], atol=0.01)


@pytest.mark.parametrize(
    "frame", [LOG.sort_values("z"), LOG[LOG.z > 0], LOG.sample(300, replace=True, random_state=0)]
)
def test_pandas_objects_align_by_index(frame):
    for spec in (RULE, RULE[::-1], RULE.to_frame(), pd.get_dummies(RULE), lambda rows: RULE):
        assert_follows_rule(frame, spec)


def test_a_callable_may_return_a_new_index_or_another_order():
    frame = LOG.sort_values("z")
    assert_follows_rule(frame, lambda rows: pd.Series(np.where(rows.x > 0, 1, 0)))
    assert_follows_rule(frame, lambda rows: (rows.x > 0).sort_index())
    assert_follows_rule(frame, lambda rows: rows.sort_values("x").x > 0)


def test_indexes_that_cannot_be_aligned_are_refused():
    with pytest.raises(InputError, match="it has no row"):
        read_spec(LOG, RULE.set_axis(RULE.index + 1))
    with pytest.raises(InputError, match="unsorted index"):
        read_spec(io.StringIO(LOG.to_csv()), RULE[::-1])


@pytest.mark.parametrize("labels", [("control", "Treatment"), ("9", "10"), (9, 10), (True, False)])
def test_unlabelled_probabilities_are_in_the_order_of_scikit_learn(labels):
    frame = LOG.assign(arm=np.take(labels, LOG.arm))
    tree = DecisionTreeClassifier().fit(LOG[["x", "z"]], np.take(labels, RULE))
    probabilities = tree.predict_proba(LOG[["x", "z"]])
    for spec in (
        probabilities,
        pd.DataFrame(probabilities),
        tree.predict_proba,
        lambda rows: tree.predict_proba(rows),
    ):
        assert_follows_rule(frame, spec)


def test_unlabelled_probabilities_are_refused_if_categories_have_another_order():
    frame = LOG.assign(arm=pd.Categorical.from_codes(LOG.arm, ["low", "high"]))
    with pytest.raises(InputError, match="unlabelled columns"):
        read_spec(frame, np.eye(2)[RULE])


def test_models_get_the_values_dtypes_and_labels_of_the_user():
    context = pd.DataFrame(
        {" Member ": np.where(RULE, "yes", "no"), 7: RULE.astype("int8"), "kind": RULE.astype("category")}
    )
    frame = context.join(LOG[["arm", "y"]])

    def check_input(rows):
        pd.testing.assert_frame_equal(rows, context)
        rows.iloc[:, 1] = 0
        return rows[" Member "] == "yes"

    log = read_bandit_log(
        frame, Columns(["member", 7, "kind"], "arm", "y", targets={"a": check_input, "b": check_input})
    )
    np.testing.assert_array_equal(read_target(log, "c", check_input).at_logged, LOG.arm == RULE)
    assert frame[7].any()


def test_models_get_the_dtypes_of_read_csv_from_a_text_file():
    frame = LOG.assign(member=np.where(RULE, "yes", "no"), flag=LOG.z > 0, count=LOG.index, day="2024-01-31")
    content, context = frame.to_csv(index=False), ["member", "flag", "count", "day", "x"]
    encoder = make_column_transformer((OneHotEncoder(), ["member"]))
    model = make_pipeline(encoder, DecisionTreeClassifier()).fit(frame[context[::-1]], RULE)

    def check_input(rows):
        pd.testing.assert_frame_equal(rows.astype(object), frame[context].astype(object))
        assert [dtype.kind for dtype in rows.dtypes] == list("ObiOf")
        return RULE

    for spec in (model, check_input):
        assert_follows_rule(frame, spec, io.StringIO(content), context=context)


@pytest.mark.parametrize("objective", [{"objective": "binary"}, {"objective": "multiclass", "num_class": 2}])
def test_lightgbm_booster(objective):
    parameters = {"verbose": -1, "learning_rate": 1, "num_threads": 1, **objective}
    booster = lightgbm.train(parameters, lightgbm.Dataset(LOG[["x", "z"]], RULE), 10)
    for spec in (booster, lightgbm.Booster(model_str=booster.model_to_string()).predict):
        assert_follows_rule(LOG, spec, context=["z", "x"])


def test_scores_are_not_actions():
    with pytest.raises(InputError, match="look like probabilities or scores"):
        read_spec(LOG, 0.1 + 0.8 * RULE)


def test_probabilities_may_be_missing_for_unavailable_actions():
    table = pd.get_dummies(RULE).where(lambda cells: cells).astype(float)
    frame = LOG.join(table.add_prefix("p_"))
    for spec in (table, table.to_numpy(), Probabilities("p_")):
        assert_follows_rule(frame, spec)
    with pytest.raises(InputError, match=r"sum to 0\.5"):
        read_spec(LOG, table / 2)
