"""Files and live models against the `predict` of Stable-Baselines3 and sb3-contrib."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, flatten
from torch import nn

from opecast import InputError
from opecast.data.simulation.simulator import Simulator
from opecast.policies.loading import load_policies, load_policy

sb3, contrib = pytest.importorskip("stable_baselines3"), pytest.importorskip("sb3_contrib")
VECTOR, BOUNDS = Box(-3, 3, (3,)), Box(np.float32([0.5, -0.009]), np.float32([3, 0.009]))
PARTS = Dict({"a": VECTOR, "b": Discrete(3)})


class RandomTask(gymnasium.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


class ReluPolicy(sb3.common.policies.ActorCriticPolicy):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options, activation_fn=nn.ReLU)


def create_model(
    algorithm, observations=VECTOR, actions=BOUNDS, policy="MlpPolicy", normalize=None, **settings
):
    env = sb3.common.vec_env.DummyVecEnv([lambda: RandomTask(observations, actions)])
    if normalize is not None:
        env = sb3.common.vec_env.VecNormalize(env, clip_obs=1.0, **normalize)
    if issubclass(algorithm, sb3.common.off_policy_algorithm.OffPolicyAlgorithm):
        settings["buffer_size"] = 10
    if policy != "LinearPolicy":
        settings["policy_kwargs"] = {"net_arch": [8, 8]} | settings.get("policy_kwargs", {})
    model = algorithm(policy, env, seed=0, **settings)
    model.learn(8 if "buffer_size" in settings else 0)
    if normalize is not None:
        for _ in range(5):
            env.step(np.array([actions.sample()]))
    # Large weights and statistics, so that a wrong layer or a missed clip shows.
    for name, tensor in model.policy.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.001, 2) if name.endswith("var") else tensor.normal_(0, 0.5)
    return model


def assert_matches_predict(source, model, observations=VECTOR):
    task = Simulator(lambda: RandomTask(observations, model.action_space), horizon=1)
    observations.seed(0)
    samples = [observations.sample() for _ in range(40)]
    rows = np.float32([flatten(observations, sample) for sample in samples])
    layouts = {"observation_layout": task.observation_layout, "action_labels": task.action_labels}
    policy = load_policies(
        {"p": source}, task.observation_size, task.action_size, task.discrete, rows, **layouts
    )["p"]
    normalize = getattr(model.get_vec_normalize_env(), "normalize_obs", lambda sample: sample)
    expected = np.array([model.predict(normalize(sample), deterministic=True)[0] for sample in samples])
    actual = task.unflatten(policy.act(torch.from_numpy(rows), torch.zeros(task.action_size)).numpy())
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(actual, expected, atol=2e-4, rtol=0)
    return policy


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (contrib.CrossQ, {}),
        (contrib.CrossQ, {"policy_kwargs": {"batch_norm_eps": 0.3}, "use_sde": True}),
        (contrib.TQC, {}),
        (contrib.TRPO, {}),
        (contrib.ARS, {}),
        (contrib.ARS, {"policy": "LinearPolicy", "normalize": {}}),
        (contrib.QRDQN, {"actions": Discrete(4), "policy_kwargs": {"n_quantiles": 2, "net_arch": []}}),
        (sb3.DQN, {"actions": Discrete(4)}),
        (sb3.SAC, {"normalize": {}}),
        (sb3.DDPG, {"observations": Box(-1, 1, (3, 2))}),
        (sb3.PPO, {"normalize": {}}),
        (sb3.PPO, {"actions": MultiDiscrete([3, 2])}),
        (sb3.A2C, {"actions": MultiBinary(3), "observations": Discrete(9)}),
        (sb3.A2C, {"observations": Box(0, 255, (4, 3, 1), np.uint8)}),
        (
            sb3.A2C,
            {"observations": PARTS, "policy": "MultiInputPolicy", "normalize": {"norm_obs_keys": ["a"]}},
        ),
    ],
)
def test_file_and_live_model_match_predict_and_each_other(tmp_path, algorithm, settings):
    model, observations = create_model(algorithm, **settings), settings.get("observations", VECTOR)
    with np.printoptions(precision=2, suppress=True):
        model.save(tmp_path / "best_model.zip")
    sources = [tmp_path / "best_model.zip", model, model.predict, model.policy]
    if normalizer := model.get_vec_normalize_env():
        (tmp_path / "Task-v0").mkdir()
        (tmp_path / "Task-v0.zip").touch()
        normalizer.save(tmp_path / "Task-v0/vecnormalize.pkl")
        sources.pop()
    policies = [assert_matches_predict(source, model, observations) for source in sources]
    states = torch.rand(20, policies[0].observation_size)
    noise = torch.randn(20, policies[0].action_size)
    for policy in policies[1:]:
        torch.testing.assert_close(policy.act(states, noise), policies[0].act(states, noise))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": ReluPolicy}, "policy class is defined in"),
        ({"policy_kwargs": {"activation_fn": nn.Softsign}}, "activation"),
        ({"observations": Box(0, 255, (4, 5, 3), np.uint8)}, "channel order"),
    ],
)
def test_unsupported_file_is_refused_and_its_live_model_matches_predict(tmp_path, settings, message):
    model = create_model(sb3.PPO, **settings)
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=message):
        load_policy(tmp_path / "model.zip")
    policy = assert_matches_predict(model, model, settings.get("observations", VECTOR))
    states, noise = torch.rand(20, policy.observation_size), torch.randn(20, 2)
    assert torch.equal(policy.act(states, noise), policy.act(states, noise))
    assert not torch.equal(policy.act(states, noise), policy.act(states, 0 * noise))


def test_actor_tensor_is_never_ignored(tmp_path):
    model = create_model(sb3.TD3)
    model.policy.actor.register_buffer("gain", torch.ones(1))
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"actor\.gain"):
        load_policy(tmp_path / "model.zip")


def test_recurrent_model_is_refused(tmp_path):
    model = create_model(contrib.RecurrentPPO, policy="MlpLstmPolicy", policy_kwargs={"lstm_hidden_size": 2})
    model.save(tmp_path / "model.zip")
    for source in (model, tmp_path / "model.zip"):
        with pytest.raises(InputError, match="is recurrent"):
            load_policies([source], 3, 2, False)


def test_model_loaded_without_its_vecnormalize_is_refused(tmp_path):
    create_model(sb3.PPO, normalize={}).save(tmp_path / "ppo.zip")
    create_model(sb3.SAC, Box(50, 60, (3,)), normalize={}).save(tmp_path / "sac.zip")
    for source in (sb3.PPO.load(tmp_path / "ppo.zip"), tmp_path / "sac.zip"):
        with pytest.raises(InputError, match="trained with VecNormalize"):
            load_policies([source], 3, 2, False)
