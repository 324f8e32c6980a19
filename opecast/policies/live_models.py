"""Model objects that act through a `predict` method: Stable-Baselines3, d3rlpy and scikit-learn."""

import json
import math
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from opecast.policies.callables import PROBE_ROW_COUNT, CallablePolicy
from opecast.policies.formats.containers import decode_data_pickle
from opecast.policies.formats.stable_baselines_networks import build_stable_baselines_policy
from opecast.policies.memory import MEMORY_HINT, measure_changed_fraction
from opecast.policies.network import NetworkPolicy
from opecast.policies.protocol import Policy
from opecast.policies.spaces import Layout, Spaces, restore_observations
from opecast.utilities.errors import InputError


def is_stable_baselines_model(source: Any) -> bool:
    return hasattr(source, "predict") and any(
        base.__module__.startswith("stable_baselines3.") for base in type(source).__mro__
    )


def call_predict(model: Any, observations: Any) -> Any:
    """Call `model.predict` on arrays. A tuple observation's parts, keyed by their index, are passed as a list."""
    if not isinstance(observations, dict):
        return model.predict(observations.numpy())
    arrays = {key: part.numpy() for key, part in observations.items()}
    return model.predict(list(arrays.values()) if 0 in arrays else arrays)


def wrap_stable_baselines_model(name: str, model: Any, examples: Tensor, spaces: Spaces) -> Policy:
    """Return the network that the model's file would give if that matches `predict`, else `predict` itself."""
    policy = getattr(model, "policy", model)
    if any(isinstance(module, nn.RNNBase) for module in policy.modules()):
        raise InputError(f"the policy is recurrent. {MEMORY_HINT}")
    normalizer = model.get_vec_normalize_env() if policy is not model else None
    if (
        normalizer is None
        and hasattr(model, "rollout_buffer")
        and vars(model).get("_last_original_obs") is not None
    ):
        raise InputError(
            "it was trained with VecNormalize, but has no such environment now. "
            "Load it with env=VecNormalize.load(...), or pass a function that normalises the observations"
        )
    predict = partial(_predict_stable_baselines, model, normalizer, spaces.observation_layout)
    # Its discrete actions are indices, whatever their labels in the log.
    if spaces.action_labels is not None and spaces.action_labels.shape[1] == 1:
        spaces = replace(spaces, action_labels=None)
    # As in their files, DQN is greedy and gSDE acts by its mean.
    is_greedy = hasattr(model, "exploration_rate") or bool(
        getattr(getattr(policy, "actor", policy), "use_sde", False)
    )
    with suppress(InputError):
        network = _convert_to_network(policy, normalizer)
        if (network.action_size, network.discrete) != (spaces.action_size, spaces.discrete):
            return network  # the caller reports the mismatch
        if network.observation_size == spaces.observation_size:
            rows, noise = examples[:: 1 + len(examples) // PROBE_ROW_COUNT], torch.zeros(spaces.action_size)
            expected = CallablePolicy(name, partial(predict, True), rows, spaces).act(rows, noise)
            if measure_changed_fraction(expected, network.act(rows, noise), 1e-3) <= 0.01:
                return network
    return CallablePolicy(name, partial(predict, is_greedy), examples, spaces, partial(predict, True))


def _convert_to_network(policy: Any, normalizer: Any) -> NetworkPolicy:
    from stable_baselines3.common.save_util import data_to_json

    keys = "activation_fn", "squash_output", "features_extractor_class", "normalize_images", "use_sde"
    options = {key: getattr(policy, key, False) for key in keys}
    actor_options = getattr(policy, "actor_kwargs", {})
    options |= {key: actor_options[key] for key in ("clip_mean", "batch_norm_eps") if key in actor_options}
    data = {
        "policy_class": type(policy),
        "policy_kwargs": options,
        "observation_space": policy.observation_space,
        "action_space": policy.action_space,
        "use_sde": options["use_sde"],
    }
    statistics = normalizer and decode_data_pickle(pickle.dumps(normalizer), keep_objects=True)
    weights = {key: tensor.cpu() for key, tensor in policy.state_dict().items()}
    return build_stable_baselines_policy(json.loads(data_to_json(data)), weights, statistics)


def _predict_stable_baselines(
    model: Any, normalizer: Any, layout: Layout | None, deterministic: bool, observations: Tensor
) -> np.ndarray:
    space, rows = model.observation_space, observations.numpy()
    if layout is not None:
        inputs = restore_observations(rows, layout)
    elif space.shape is not None and math.prod(space.shape) == rows.shape[1]:
        inputs = rows.reshape(len(rows), *space.shape)
    else:
        from gymnasium.spaces import unflatten

        parts = [unflatten(space, row) for row in rows]
        inputs = (
            np.array(parts)
            if space.shape is not None
            else {key: np.array([part[key] for part in parts]) for key in space}
        )
    return model.predict(
        normalizer.normalize_obs(inputs) if normalizer else inputs, deterministic=deterministic
    )[0]
