import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution, Uniform

from opecast import InputError
from opecast.policies.batch import PolicyBatch
from opecast.policies.loading import load_policies
from opecast.policies.network import NetworkPolicy, network_policy


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def create_network(seed, width=8, output="tanh_gaussian", **scalers):
    layers = [(randn(width, 3, seed=seed), randn(width)), (randn(4, width, seed=seed) / 5, randn(4) / 5)]
    return network_policy(layers, "relu", output, **scalers)


def wrap_policy(function, action_size=2, discrete=False):
    return load_policies({"mine": function}, 3, action_size, discrete)["mine"]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.booleans(), st.booleans())
def test_batch_matches_individual_policies(kinds, shared_states, shared_noise):
    factories = [
        create_network,
        lambda seed: create_network(seed, 5),
        lambda seed: create_network(seed, action_scale=2.0),
    ]
    factories.append(lambda seed: wrap_policy(lambda states: states[:, :2] * seed))
    policies = [factories[kind](seed) for seed, kind in enumerate(kinds)]
    states, noise = (
        randn(1 if shared_states else len(kinds), 7, 3),
        randn(1 if shared_noise else len(kinds), 7, 2),
    )
    batch = PolicyBatch(policies).to("cpu")
    actions, log_probs = batch.act(states, noise), batch.log_prob(states, noise.tanh())
    for index, policy in enumerate(policies):
        own_states, own_noise = states[index % len(states)], noise[index % len(noise)]
        torch.testing.assert_close(actions[index], policy.act(own_states, own_noise))
        individual = policy.log_prob(own_states, own_noise.tanh())
        individual = torch.full((7,), torch.nan) if individual is None else individual
        torch.testing.assert_close(log_probs[index], individual, equal_nan=True, rtol=1e-4, atol=1e-4)


def test_bf16_resolves_states_near_1000():
    layers = [(torch.ones(1, 1), torch.tensor([-1000.0])), (torch.ones(1, 1), torch.zeros(1))]
    batch, states = (
        PolicyBatch([network_policy(layers, "relu", "linear")]),
        torch.tensor([[[1000.25], [1000.5]]]),
    )
    with torch.autocast("cpu", torch.bfloat16):
        actions = batch.act(states, torch.zeros(1, 2, 1))
    assert actions.dtype == torch.float32
    assert actions.flatten().tolist() == [0.25, 0.5]


@pytest.mark.parametrize("output", ["tanh_gaussian", "gaussian"])
def test_density_matches_samples(output):
    clip = {"action_low": 0.0, "action_high": 2.5} if output == "gaussian" else {}
    layers = [(torch.zeros(2, 1), torch.tensor([0.3, -0.5]))]
    policy = network_policy(layers, "none", output, action_scale=2.0, action_shift=1.0, **clip)
    samples = policy.act(torch.zeros(200_000, 1), randn(200_000, 1))
    grid = torch.linspace(0.5, 2.0, 1000)
    mass = torch.trapezoid(policy.log_prob(torch.zeros(1000, 1), grid[:, None]).exp(), grid)
    assert mass.item() == pytest.approx(((samples > 0.5) & (samples < 2)).float().mean().item(), abs=0.004)
    for bound in clip.values():
        mass = policy.log_prob(torch.zeros(1), torch.tensor([bound])).exp()
        assert mass.item() == pytest.approx((samples == bound).float().mean().item(), abs=0.004)


def test_actions_of_exactly_one_have_a_finite_density():
    assert create_network(0).log_prob(randn(2, 3), torch.tensor([[1.0, -1.0], [-1.0, 1.0]])).isfinite().all()


PROBABILITIES = torch.tensor([0.1, 0.6, 0.3, 0.0])


@pytest.mark.parametrize(
    "source",
    [
        network_policy([(torch.zeros(4, 3), (PROBABILITIES + 1e-30).log())], "none", "categorical"),
        lambda states: PROBABILITIES.expand(len(states), 4),
        lambda states: Categorical(PROBABILITIES.expand(len(states), 4)),
    ],
)
def test_discrete_policies_sample_their_probabilities(source):
    policy = wrap_policy(source, 4, discrete=True)
    torch.testing.assert_close(
        policy.act(randn(50_000, 3), randn(50_000, 4)).mean(0), PROBABILITIES, atol=0.01, rtol=0
    )
    torch.testing.assert_close(policy.log_prob(randn(4, 3), torch.eye(4)).exp(), PROBABILITIES)


@pytest.mark.parametrize(
    "function",
    [lambda s: s[:, 0] > 0, lambda s: (s[:, :1] > 0).numpy(), lambda s: s[:, :1] * torch.tensor([-1, 1])],
)
def test_discrete_callable_may_return_indices_or_scores(function):
    states = torch.tensor([[-1.0, 0, 0], [2, 0, 0]])
    assert wrap_policy(function, discrete=True).act(states, 5 * randn(2, 2)).tolist() == [[1, 0], [0, 1]]


def test_returned_distribution_gives_the_density():
    actions = torch.tensor([[0.5, 0.5], [0.5, 3.0]])
    normal = wrap_policy(lambda states: Normal(states[:, :2], 1.0)).log_prob(torch.zeros(2, 3), actions)
    torch.testing.assert_close(normal, -math.log(2 * math.pi) - actions.square().sum(1) / 2)
    uniform = wrap_policy(lambda states: Uniform(states[:, :2], states[:, :2] + 2)).log_prob(
        torch.zeros(2, 3), actions
    )
    assert uniform.exp().tolist() == pytest.approx([0.25, 0])


@pytest.mark.parametrize("function", [lambda s: torch.randn(len(s), 2), lambda s: np.random.rand(len(s), 2)])
def test_stochastic_callable_is_repeatable_and_restores_global_generator(function):
    policy, state = wrap_policy(function), torch.get_rng_state()
    first, again, other = (policy.act(randn(4, 3), randn(4, 2, seed=seed)) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_module_runs_in_eval_mode_and_is_not_modified():
    module, states = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.5)).double(), randn(5, 3)
    torch.testing.assert_close(
        wrap_policy(module).act(states, randn(5, 2)), module[0](states.double()).float()
    )
    assert module.training


@pytest.mark.parametrize(
    ("activation", "batched"),
    [(nn.ReLU(), True), (nn.GELU(), True), (nn.LeakyReLU(0.5), False), (nn.GELU("tanh"), False)],
)
def test_sequential_is_converted_only_when_equivalent(activation, batched):
    module, states = nn.Sequential(nn.Linear(3, 8), activation, nn.Linear(8, 2), nn.Tanh()), randn(5, 3)
    assert isinstance(wrap_policy(module), NetworkPolicy) == batched
    torch.testing.assert_close(wrap_policy(module).act(states, randn(5, 2)), module(states))


def test_callable_cannot_change_the_callers_observations():
    states = torch.ones(2, 3)
    wrap_policy(lambda rows: rows.mul_(2)[:, :2]).act(states, torch.zeros(2, 2))
    assert (states == 1).all()


def test_digest_is_stable_and_distinguishes_policies():
    def compute_digests():
        scaled = [wrap_policy(lambda states, gain=gain: gain * states[:, :2]) for gain in (1, 2)]
        return [
            policy.digest()
            for policy in (*scaled, create_network(0), create_network(1), create_network(1, action_scale=2.0))
        ]

    assert compute_digests() == compute_digests() and len(set(compute_digests())) == 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(11, 2), "observations of size 11.*observations of size 3"),
        (nn.Linear(3, 5), "actions of size 5.*actions of size 2"),
        (nn.Sequential(nn.Linear(11, 2), nn.Dropout()), "size 3.*takes 11"),
        (lambda states: states, r"\(1005, 3\).*size 2"),
        (lambda state: state[:2], r"\(2, 3\) for 1005 observations"),
        (create_network(0, output="argmax"), "4 discrete actions.*continuous actions of size 2"),
        (lambda states: None, "NoneType"),
        (7, "not a file"),
    ],
)
def test_size_mismatch_error_reports_both_sizes(source, message):
    with pytest.raises(InputError, match=f"'mine'.*{message}"):
        wrap_policy(source)


def test_rarely_random_callable_is_classified_as_stochastic():
    policy = wrap_policy(lambda states: torch.rand(len(states)) < 1e-6, discrete=True)
    assert policy.log_prob(randn(1, 3), torch.tensor([[0.0, 1.0]])) is None


def test_zero_noise_gives_a_distributions_central_action():
    policy = wrap_policy(
        lambda states: TransformedDistribution(Normal(states[:, :2], 1.0), [TanhTransform()])
    )
    torch.testing.assert_close(policy.act(randn(5, 3), torch.zeros(5, 2)), randn(5, 3)[:, :2].tanh())
    assert policy.log_prob(randn(2, 3), torch.tensor([[0.5, 0.5], [1, 2]])).isfinite().tolist() == [
        True,
        False,
    ]


def test_model_acts_through_its_predict_method():
    states = randn(20, 3)
    model = LinearRegression().fit(states.numpy(), 2 * states[:, :2].numpy())
    torch.testing.assert_close(wrap_policy(model).act(states, randn(20, 2)), 2 * states[:, :2])
