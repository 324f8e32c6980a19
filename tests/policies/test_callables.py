"""How a user's function is interpreted, and which functions are refused."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from opecast import InputError
from opecast.policies.loading import load_policies

STATES = torch.randn(200, 3, generator=torch.Generator().manual_seed(0))


def wrap_policy(function, action_size=3, discrete=False):
    return load_policies({"mine": function}, 3, action_size, discrete)["mine"]


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.half, torch.Tensor.bfloat16, lambda p: p.round(decimals=3), lambda p: p.numpy().round(2)],
)
def test_rounded_probabilities_are_still_probabilities(convert):
    policy = wrap_policy(lambda states: convert(states.softmax(1)), discrete=True)
    probabilities = torch.stack(
        [policy.log_prob(STATES, action.expand(200, 3)) for action in torch.eye(3)], 1
    ).exp()
    torch.testing.assert_close(probabilities, STATES.softmax(1), atol=0.015, rtol=0)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(200), atol=2e-4, rtol=0)


def test_scores_stay_scores_on_a_batch_that_sums_to_one():
    policy = wrap_policy(lambda states: states, discrete=True)
    assert policy.act(torch.tensor([[0.3, 0.4, 0.3]] * 200), STATES)[:, 1].all()


def test_probabilities_that_later_stop_summing_to_one_are_refused():
    policy = wrap_policy(lambda states: states.softmax(1) * (1 + (states[:, :1] > 50)), discrete=True)
    with pytest.raises(InputError, match=r"'mine'.*sum to 1"):
        policy.act(STATES + 100, STATES)


class Stateful:
    def __init__(self, update, noise=lambda states: 0):
        self.update, self.noise, self.memory = update, noise, 0

    def __call__(self, states):
        action, self.memory = self.update(states + self.noise(states), self.memory)
        return action


class Recurrent(nn.Module):
    def __init__(self, cell, select):
        super().__init__()
        self.cell, self.select = cell, select

    def forward(self, states):
        return self.select(self.cell(states))


def draw_noise(states, random=np.random.default_rng(0)):  # noqa: B008
    return torch.from_numpy(random.normal(size=states.shape))


@pytest.mark.parametrize(
    "function",
    [
        Stateful(lambda states, total: (total + states,) * 2),
        Stateful(lambda states, previous: (states - previous, states)),
        Stateful(lambda states, mean: (0.8 * mean + 0.2 * states,) * 2, torch.randn_like),
        Stateful(lambda states, mean: (0.8 * mean + 0.2 * states,) * 2, draw_noise),
        Stateful(lambda states, count: (states * (-1) ** count, count + 1)),
        Recurrent(nn.GRU(3, 3), lambda output: output[0]),
        Recurrent(nn.GRUCell(3, 3), lambda hidden: (hidden, hidden)),
        lambda states, hidden=0: (states + hidden, states),
        lambda states: states - states.mean(0),
    ],
)
def test_policy_with_memory_is_refused(function):
    with pytest.raises(InputError, match="Recurrent and stateful policies are not supported"):
        wrap_policy(function)


def test_step_counter_is_refused_once_it_changes_the_action():
    counter = itertools.count()
    policy = wrap_policy(lambda states: states + (next(counter) > 40))
    with pytest.raises(InputError, match=r"'mine'.*earlier calls"):
        for _ in range(64):
            policy.act(STATES, STATES)


@pytest.mark.parametrize(
    "function",
    [
        lambda states: states + draw_noise(states),
        lambda states: states * (draw_noise(states) > -2),
        lambda states: (states, states.sum(1)),
        lambda states: torch.distributions.Beta(states.exp(), 2.0),
    ],
)
def test_memoryless_policy_is_accepted(function):
    assert wrap_policy(function).act(STATES, STATES).shape == (200, 3)
