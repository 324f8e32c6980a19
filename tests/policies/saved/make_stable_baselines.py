"""Write stable_baselines/: tiny models saved by the real package, and what it predicts for them.

Run it in an environment that has stable-baselines3. The files here come from version 2.9.2.
"""

from pathlib import Path

import gymnasium
import numpy as np
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

OUTPUT_DIRECTORY = Path(__file__).with_name("stable_baselines")


def create_pendulum():
    return gymnasium.factory("Pendulum-v1")


def create_asymmetric_pendulum():
    return gymnasium.wrappers.RescaleAction(create_pendulum(), np.float32(0.5), np.float32(3.0))


def create_cartpole():
    return gymnasium.factory("CartPole-v1")


MODELS = {
    "sac": (SAC, create_asymmetric_pendulum, {}, {}),
    "sac_gsde": (SAC, create_pendulum, {"use_sde": True}, {"clip_mean": 1.5}),
    "td3": (TD3, create_asymmetric_pendulum, {}, {"activation_fn": torch.nn.ELU}),
    "ppo": (PPO, create_pendulum, {"n_steps": 64}, {}),
    "ppo_normalised": (PPO, create_pendulum, {"n_steps": 64}, {"activation_fn": torch.nn.ReLU}),
    "ppo_discrete": (PPO, create_cartpole, {"n_steps": 64}, {"net_arch": {"pi": [8, 6, 4], "vf": []}}),
    "a2c_gsde": (A2C, create_pendulum, {"use_sde": True}, {"squash_output": True}),
    "dqn": (DQN, create_cartpole, {}, {}),
}

expected = {}
for name, (algorithm, factory, settings, options) in MODELS.items():
    env = DummyVecEnv([factory])
    if normalised := name.endswith("normalised"):
        env = VecNormalize(env, clip_obs=2.0)
    model = algorithm("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [8, 8], **options}, **settings)
    model.learn(64)
    # Larger weights than training left, so that a wrong layer or a missed clip shows.
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.5)
    model.save(OUTPUT_DIRECTORY / name)
    observations = np.random.default_rng(0).normal(size=(64, *env.observation_space.shape)).astype(np.float32)
    inputs = observations
    if normalised:
        env.save(str(OUTPUT_DIRECTORY / f"{name}_vecnormalize.pkl"))
        inputs = env.normalize_obs(observations)
    expected[f"{name}/observations"] = observations
    expected[f"{name}/central"] = model.predict(inputs, deterministic=True)[0]
    with torch.no_grad():
        if algorithm is SAC and not settings:
            actions, log_probs = model.actor.action_log_prob(torch.as_tensor(inputs))
            actions, log_probs = model.policy.unscale_action(actions.numpy()), log_probs - np.log(1.25)
        elif algorithm is PPO:
            actions, _, log_probs = model.policy(torch.as_tensor(inputs))
        else:
            continue
    expected |= {f"{name}/sampled": actions, f"{name}/log_probs": log_probs}
np.savez_compressed(OUTPUT_DIRECTORY / "expected.npz", **expected)
