import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn.linear_model import LinearRegression, LogisticRegression

from opecast.optim.glm import Outcomes, WeightedDesign
from opecast.optim.ramps import MIN_SIDE_ROWS, STEP, RampDictionary
from opecast.optim.stepwise import select_stepwise
from opecast.optim.term_fitting import fit_member_terms


def fit_terms(inputs, values, is_categorical=False, members_per_fold=1, weights=None):
    values = np.atleast_2d(values).astype(np.float32)
    outcomes = Outcomes(
        values, np.ones(len(inputs), np.float32) if weights is None else weights, is_categorical
    )
    fold_ids = np.arange(len(inputs)) % 5
    return fit_member_terms(inputs.astype(np.float32), outcomes, fold_ids, members_per_fold, 0, (64, 3), 0)


def predict_terms(fit, inputs):
    columns, origins, slopes = fit.ramps
    return fit.coefficients @ ((inputs[:, columns] - origins) * slopes).clip(0, 1).prod(2).T


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.floats(1, 20))
def test_no_single_addition_or_removal_improves_the_stepwise_selection(seed, penalty):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(60, 6)) + rng.normal(size=(60, 1))
    response = design @ (rng.normal(size=6) * rng.integers(0, 2, 6)) + rng.normal(size=60)
    table = np.column_stack([design, response])
    mask = select_stepwise(table.T @ table, np.full(6, penalty), 2, 6, None)

    def compute_cost(mask):
        residuals = response - design[:, mask] @ np.linalg.lstsq(design[:, mask], response)[0]
        return residuals @ residuals + penalty * mask.sum()

    assert all(compute_cost(mask ^ flip) >= compute_cost(mask) - 1e-5 for flip in np.eye(6, dtype=bool))


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_newton_iterations_converge_to_the_weighted_fit_of_scikit_learn(class_count):
    rng = np.random.default_rng(0)
    inputs, weights = rng.random((3000, 2)), rng.exponential(size=3000)
    logits = inputs @ rng.normal(0, 2, (2, max(class_count, 1))) + rng.gumbel(
        size=(3000, max(class_count, 1))
    )
    labels = logits.argmax(1) if class_count else logits[:, 0]
    values = np.eye(3)[labels].T if class_count == 3 else labels[None]
    outcomes, features = Outcomes(values, weights, class_count > 0), np.vstack([np.ones(3000), inputs.T])
    predictor = outcomes.predict_constant()
    for _ in range(30):
        residuals, row_weights = outcomes.linearize(predictor)
        predictor = WeightedDesign(features, row_weights).solve(predictor + residuals) @ features
    if class_count:
        expected = (
            LogisticRegression(C=1e6).fit(inputs, labels, weights).predict_proba(inputs).T[-len(values) :]
        )
        actual = expit(predictor) if class_count == 2 else softmax(predictor, 0)
    else:
        expected, actual = LinearRegression().fit(inputs, labels, weights).predict(inputs)[None], predictor
    np.testing.assert_allclose(actual, expected, atol=3e-3)


def test_search_recovers_a_sparse_function_among_irrelevant_columns():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(4000, 30))
    means = 2 * (inputs[:, 0] > 0.5) * inputs[:, 1] + np.abs(inputs[:, 2]) - inputs[:, 3]
    fit = next(fit_terms(inputs[:3000], means[:3000] + rng.normal(0, 0.5, 3000)))
    assert np.std(predict_terms(fit, inputs[3000:])[0] - means[3000:]) < 0.15 * means.std()


def test_search_selects_few_terms_on_noise_and_none_for_an_outlier():
    rng = np.random.default_rng(0)
    inputs, values = rng.normal(size=(1000, 10)), rng.normal(size=1000)
    values[1] = 25
    fit = next(fit_terms(inputs, values))
    assert len(fit.coefficients[0]) <= 3
    assert abs(predict_terms(fit, inputs[1:2])[0, 0]) < 1


def test_separable_classes_give_finite_and_sharp_probabilities():
    inputs = np.random.default_rng(0).normal(size=(2000, 3))
    probabilities = expit(predict_terms(next(fit_terms(inputs, inputs[:, 0] > 0, True)), inputs)[0])
    assert np.median(np.abs(probabilities - (inputs[:, 0] > 0))) < 0.01


def test_terms_ignore_their_own_fold_and_rows_without_weight():
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(500, 3))
    values, weights = inputs[:, 0] + rng.normal(size=500), (np.arange(500) % 7 > 0).astype(np.float32)
    changed = np.where((np.arange(500) % 5 == 0) | (weights == 0), 100.0, values)
    first, second = (next(fit_terms(inputs, each, weights=weights)) for each in (values, changed))
    np.testing.assert_array_equal(first.coefficients, second.coefficients)


def test_perturbations_cancel_within_a_fold_and_have_the_variance_of_a_mean():
    values = np.random.default_rng(0).normal(size=500)
    fits = list(fit_terms(np.zeros((500, 1)), values, members_per_fold=100))
    errors = np.array([fit.perturbations[0, 0] for fit in fits]).reshape(5, 100)
    np.testing.assert_allclose(errors.sum(1), 0, atol=1e-5)
    assert errors.var() == pytest.approx(values.var() / 400, rel=0.2)


def test_no_step_separates_fewer_rows_than_the_minimum():
    inputs = np.column_stack([np.random.default_rng(0).lognormal(size=300), np.arange(300) < 3]).astype(
        np.float32
    )
    dictionary = RampDictionary(inputs)
    steps = np.flatnonzero(dictionary.kinds == STEP)[1:]
    counts = dictionary.evaluate_terms(steps[:, None], inputs.T.copy()).sum(1)
    assert counts.min() == pytest.approx(MIN_SIDE_ROWS)
    assert 1 not in dictionary.ramps.columns
