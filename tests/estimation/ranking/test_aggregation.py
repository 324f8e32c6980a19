import pytest
import torch

from opecast.estimation.ranking.aggregation import Coefficients, Evidence, aggregate_estimates, prepare_inputs
from opecast.estimation.ranking.worker_result import WorkerResult

RETURNS = torch.tensor([1.0, 2.0, 3.0, 4.0, 2.5]).double()


def aggregate(scale=1.0, shift=0.0, **overrides):
    values = {
        kind: RETURNS + 0.02 * index * RETURNS.sin() for index, kind in enumerate(("model", "kernel", "lstd"))
    }
    results = {
        kind: WorkerResult(scale * row + shift, 0.05 * scale * torch.eye(5).double(), 0 * RETURNS, 0.3)
        for kind, row in (values | overrides).items()
    }
    evidence = Evidence(results, 2.5 * scale + shift, 0.1 * scale, 1 - torch.eye(4).double())
    return aggregate_estimates(prepare_inputs(evidence), Coefficients.load())


def test_intervals_follow_a_change_of_the_rewards_unit():
    expected = 300 * aggregate().compute_intervals(0.95) - 70
    torch.testing.assert_close(aggregate(300, -70).compute_intervals(0.95), expected, rtol=1e-5, atol=1e-5)


def test_a_diverged_worker_does_not_change_the_order():
    posterior = aggregate(lstd=RETURNS * torch.tensor([1e9, 1, 1, -1e9, 1]))
    assert posterior.mean.argsort().tolist() == [0, 1, 2, 3]


def test_disagreement_widens_the_intervals():
    agreed, disputed = (each.compute_intervals(0.95) for each in (aggregate(), aggregate(model=5 - RETURNS)))
    assert (disputed[:, 2] - disputed[:, 1]).mean() > 2 * (agreed[:, 2] - agreed[:, 1]).mean()


def test_draws_agree_with_the_intervals_and_the_wins():
    posterior = aggregate(model=RETURNS.roll(1))
    draws, intervals = (
        posterior.draw_returns(20_000, torch.Generator().manual_seed(0)),
        posterior.compute_intervals(0.8),
    )
    assert ((intervals[:, 1] < draws) & (draws < intervals[:, 2])).double().mean(0).tolist() == pytest.approx(
        [0.8] * 4, abs=0.02
    )
    assert float((draws[:, 1] > draws[:, 0]).double().mean()) == pytest.approx(
        float(posterior.compute_wins()[1, 0]), abs=0.02
    )


def test_deployed_returns_are_kept_and_move_the_other_policies():
    posterior = aggregate()
    before = posterior.compute_intervals(0.95)
    after = posterior.condition(torch.tensor([2.0, torch.nan, torch.nan, 5.0]).double()).compute_intervals(
        0.95
    )
    assert after[[0, 3]].flatten().tolist() == pytest.approx([2] * 3 + [5] * 3, abs=1e-4)
    assert (after[1:3, 0] > before[1:3, 0]).all()


def test_a_worker_that_misses_the_loggers_return_loses_its_weight():
    assert aggregate().weights[0] > 0.25
    assert aggregate(model=RETURNS - 3).weights[0] < 0.05


def test_the_trusted_worker_is_not_overruled_by_two_that_miss_the_loggers_return():
    optimistic = torch.tensor([6.0, 5.0, 6.0, 7.0, 5.5]).double()
    posterior = aggregate(model=optimistic, lstd=optimistic, kernel=RETURNS.where(RETURNS > 1, -300.0))
    assert posterior.weights[1] > 0.8 and posterior.compute_intervals(0.95)[0, 0] < -50
