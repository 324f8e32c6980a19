import numpy as np
import pytest
import torch

from opecast.functional import slates

ROW_COUNT, SLOT_COUNT = 50, 3


@pytest.fixture
def logged():
    rng = np.random.default_rng(0)
    rewards, propensities, probabilities = rng.uniform(0.1, 0.9, (3, ROW_COUNT, SLOT_COUNT))
    return (
        rewards,
        propensities,
        probabilities,
        torch.tensor(rewards),
        torch.tensor(probabilities / propensities),
    )


@pytest.mark.parametrize(
    ("estimator", "name", "reduce"),
    [
        (slates.independent, "SlateIndependentIPS", np.asarray),
        (slates.cascade, "SlateRewardInteractionIPS", lambda values: values.cumprod(1)),
        (slates.slate_ipw, "SlateStandardIPS", lambda values: values.prod(1).repeat(SLOT_COUNT)),
    ],
)
def test_estimators_equal_obp(logged, estimator, name, reduce):
    rewards, propensities, probabilities, *tensors = logged
    expected = getattr(pytest.importorskip("obp.ope"), name)(SLOT_COUNT).estimate_policy_value(
        np.arange(ROW_COUNT).repeat(SLOT_COUNT),
        rewards.ravel(),
        np.tile(np.arange(SLOT_COUNT), ROW_COUNT),
        reduce(propensities).ravel(),
        reduce(probabilities).ravel(),
    )
    assert float(estimator(*tensors).value) == pytest.approx(expected)


def test_pseudo_inverse_equals_vw_estimators(logged):
    rewards, propensities, probabilities, *tensors = logged
    oracle = pytest.importorskip("estimators.slates.pseudo_inverse").Estimator()
    for example in zip(propensities.tolist(), rewards.sum(1), probabilities.tolist(), strict=True):
        oracle.add_example(*example)
    assert float(slates.pseudo_inverse(*tensors).value) == pytest.approx(oracle.get())


def test_pseudo_inverse_is_exact_over_all_slates_of_an_additive_reward():
    slots = torch.cartesian_prod(*[torch.arange(4)] * SLOT_COUNT)
    effects, target = (
        torch.rand(SLOT_COUNT, 4, generator=torch.Generator().manual_seed(0)),
        torch.tensor([2, 0, 3]),
    )
    rewards = effects[torch.arange(SLOT_COUNT), slots].sum(1, keepdim=True)
    expected = float(effects[torch.arange(SLOT_COUNT), target].sum())
    assert float(slates.pseudo_inverse(rewards, 4.0 * (slots == target)).value) == pytest.approx(
        expected, rel=1e-5
    )
