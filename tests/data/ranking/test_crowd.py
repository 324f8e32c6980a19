import pytest
import torch

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.crowd import Crowd
from opecast.data.ranking.task import RankingTask, choose_objective
from opecast.data.sequential.trajectories import from_arrays
from opecast.policies.loading import load_policies


def test_workers_with_full_reach_outweigh_a_majority_with_low_reach():
    right = torch.tensor([0.0, 1, 2]).double()
    values, reach = torch.stack([right] * 3 + [-right] * 12), torch.tensor([1.0] * 3 + [0.2] * 12)
    names = [f"{kind}/{seed}" for kind in "abcde" for seed in range(3)]
    converged = torch.ones(15, dtype=torch.bool)
    crowd = Crowd.from_estimates(
        Estimates(names, values, 0 * values, reach[:, None].expand(15, 3), converged, ~converged, {}),
        backup_count=50,
    )
    for soft, expected in ((True, 3 / 3.48), (False, 3 / 15)):
        labels, weights = crowd.compute_labels(torch.arange(3), soft)
        assert (labels * weights).sum(0)[2, 0].item() == pytest.approx(expected)


def test_soft_label_is_the_normal_probability_of_the_gap():
    crowd = Crowd(["w"], torch.tensor([[0.0, 5]]), torch.tensor([[3.0, 4]]), torch.ones(1, 2))
    assert crowd.compute_labels(torch.arange(2))[0][0, 1, 0].item() == pytest.approx(0.8413, abs=1e-4)


def test_the_pool_derives_distinct_policies_and_leaves_the_candidates_alone(example):
    log, four = from_arrays(example.trajectories), dict(list(example.policies.items())[:4])
    pool = RankingTask(log, four, choose_objective(log, None, None), derived=12).pool
    states, noise = torch.tensor(log.observations), torch.randn(len(log), pool.noise_size)
    actions = pool.act(states[None], noise)
    assert len(actions.flatten(1).unique(dim=0)) == 16 and actions.abs().max() <= 1
    torch.testing.assert_close(actions[2], four["gain_0.2"].act(states, noise[:, :1]))
    torch.testing.assert_close(
        torch.cat([part.act(states.expand(len(part), -1, -1), noise) for part in pool.split(5)]), actions
    )
    logging_mean = (-0.4 * states[:, :1] - 0.5 * states[:, 1:]).tanh()
    assert torch.corrcoef(torch.cat([actions[4], logging_mean], dim=1).T)[0, 1] > 0.9
    assert pool.log_prob(states, actions[0]).isnan().all(1).tolist() == [False] * 4 + [True] * 12


def test_derived_discrete_policies_mix_by_probability(mdp):
    log = from_arrays(mdp.log(50))
    policies = load_policies(mdp.policies(), 3, 2, True)
    pool = RankingTask(log, policies, choose_objective(log, None, None), derived=7).pool
    noise = torch.randn(20_000, pool.noise_size, generator=torch.Generator().manual_seed(0))
    actions = pool.act(torch.eye(3)[0].expand(1, 20_000, 3), noise)
    assert (actions.sum(-1) == 1).all() and (actions.amax(-1) == 1).all()
    probabilities = actions[..., 1].mean(1).tolist()
    for probability, (first, second, share, random) in zip(probabilities, pool.mixtures, strict=True):
        assert probability == pytest.approx(
            (1 - share - random) * probabilities[first] + share * probabilities[second] + random / 2,
            abs=0.015,
        )
