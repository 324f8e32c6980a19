"""The network of a Stable-Baselines3 or sb3-contrib policy, from its saved settings and weights.

The settings hold each object twice: as text, and as a pickle. Pickles are decoded as data and never run.
"""

import base64
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from opecast.policies.formats.containers import decode_data_pickle
from opecast.policies.formats.state_dicts import EXPORT_HINT, check_all_used, extract_linear_layers
from opecast.policies.memory import MEMORY_HINT
from opecast.policies.network import Layer, NetworkPolicy, network_policy
from opecast.policies.sequential import ACTIVATION_MODULES
from opecast.policies.spaces import list_joint_actions
from opecast.utilities.errors import InputError

_POLICY_MODULE = re.compile(
    r"(?:stable_baselines3|sb3_contrib)\.(common|ppo|common\.maskable|sac|td3|dqn|tqc|crossq|qrdqn|ars)\.policies"
)
_FLATTENING_EXTRACTOR = re.compile(r"stable_baselines3\.[\w.]+\.(Flatten|Combined)Extractor'")
Weights = Mapping[str, Tensor]


def get_policy_family(data: dict) -> str:
    """Return `actor_critic`, or the algorithm's module, such as `sac`. Any other policy class is refused."""
    module = data["policy_class"].get("__module__", "")
    if "recurrent" in module:
        raise InputError(f"it is recurrent. {MEMORY_HINT}")
    if not (match := _POLICY_MODULE.fullmatch(module)):
        raise InputError(
            f"its policy class is defined in {module}, whose code is not in the file. {EXPORT_HINT}"
        )
    return "actor_critic" if match[1].startswith(("common", "ppo")) else match[1]


def decode_setting(setting: Any) -> Any:
    """Return the attributes of a pickled object or the values of an array, or None if it holds neither."""
    with suppress(Exception):
        return decode_data_pickle(base64.b64decode(setting[":serialized:"]), keep_objects=True)
    return None


def build_stable_baselines_policy(data: dict, weights: Weights, statistics: dict | None) -> NetworkPolicy:
    """`data` holds the saved settings, and `statistics` the attributes of a `VecNormalize`."""
    family, options = get_policy_family(data), data.get("policy_kwargs") or {}
    if "features_extractor_class" in options and not _FLATTENING_EXTRACTOR.search(
        options["features_extractor_class"]
    ):
        raise InputError(
            f"it has the features extractor {options['features_extractor_class']}. {EXPORT_HINT}"
        )
    if family == "actor_critic":
        network = _read_actor_critic(data, weights)
    elif family == "ars":
        network = _read_ars(data, weights)
    elif family in ("dqn", "qrdqn"):
        network = _read_q_network(data, weights, "q_net" if family == "dqn" else "quantile_net")
    else:
        network = _read_off_policy_actor(data, weights)
    activation = _get_activation(options, "tanh" if family == "actor_critic" else "relu")
    return network_policy(activation=activation, **network, **_compute_observation_scalers(data, statistics))


def _get_action_space_type(data: dict) -> str:
    return data["action_space"][":type:"].rpartition(".")[2].removesuffix("'>")


def _read_actor_critic(data: dict, weights: Weights) -> dict[str, Any]:
    names = "mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"
    check_all_used(weights, *names, "log_std", "mlp_extractor.value_net", "value_net")
    layers = extract_linear_layers(weights, *names)
    if (space_type := _get_action_space_type(data)) != "Box":
        last_layer = layers[-1] if space_type == "Discrete" else _combine_logits(data, *layers[-1])
        return {"layers": [*layers[:-1], last_layer], "output": "categorical"}
    low, high = _read_action_bounds(data)
    if data["policy_kwargs"].get("squash_output"):
        return {"layers": layers, "output": "tanh", **_compute_action_scalers(low, high)}
    clipped = {"layers": layers, "action_low": low, "action_high": high}
    if data.get("use_sde"):
        return clipped | {"output": "linear"}
    return clipped | {"output": "gaussian", "log_std": (None, weights["log_std"]), "log_std_high": math.inf}


def _combine_logits(data: dict, weight: Tensor, bias: Tensor) -> Layer:
    """Return the layer for joint actions: the logit of one is the sum of its independent columns' logits."""
    if _get_action_space_type(data) == "MultiBinary":
        selection = torch.from_numpy(list_joint_actions([range(2)] * len(bias))).float()
        return selection @ weight, selection @ bias
    counts = decode_setting(data["action_space"])["nvec"].ravel()
    rows = torch.from_numpy(list_joint_actions([range(count) for count in counts]) + counts.cumsum() - counts)
    return weight[rows].sum(1), bias[rows].sum(1)


def _read_ars(data: dict, weights: Weights) -> dict[str, Any]:
    check_all_used(weights, "action_net")
    network = {"layers": extract_linear_layers(weights, "action_net")}
    if _get_action_space_type(data) == "Discrete":
        return network | {"output": "argmax"}
    low, high = _read_action_bounds(data)
    if data["policy_kwargs"].get("squash_output", "ARSLinearPolicy" not in data["policy_class"]["__init__"]):
        return network | {"output": "tanh", **_compute_action_scalers(low, high)}
    return network | {"output": "linear", "action_low": low, "action_high": high}


def _read_q_network(data: dict, weights: Weights, name: str) -> dict[str, Any]:
    check_all_used(weights, f"{name}.{name}", f"{name}_target")
    *layers, (weight, bias) = extract_linear_layers(weights, f"{name}.{name}")
    if name == "quantile_net":
        shape = -1, int(data["action_space"]["n"])
        weight, bias = weight.unflatten(0, shape).mean(0), bias.unflatten(0, shape).mean(0)
    return {"layers": [*layers, (weight, bias)], "output": "argmax"}


def _read_off_policy_actor(data: dict, weights: Weights) -> dict[str, Any]:
    check_all_used(weights, "actor.latent_pi", "actor.mu", "actor.log_std", "actor_target", "critic")
    options, scalers = data["policy_kwargs"], _compute_action_scalers(*_read_action_bounds(data))
    epsilon = float(options.get("batch_norm_eps", 1e-3))
    network = {
        "layers": extract_linear_layers(weights, "actor.latent_pi", "actor.mu", epsilon=epsilon)
    } | scalers
    if "actor.log_std.weight" in weights:
        log_std = extract_linear_layers(weights, "actor.latent_pi", "actor.log_std", epsilon=epsilon)[-1]
        return network | {"output": "tanh_gaussian", "log_std": log_std}
    # With gSDE, the mean is clipped before the tanh.
    if "actor.log_std" in weights and (clip := float(options.get("clip_mean", 2.0))) > 0:
        center, radius = scalers["action_shift"], scalers["action_scale"] * math.tanh(clip)
        network |= {"action_low": center - radius, "action_high": center + radius}
    return network | {"output": "tanh"}


def _get_activation(options: dict, default: str) -> str:
    names = {str(type(module)): name for name, module in ACTIVATION_MODULES.items()}
    if "activation_fn" in options and options["activation_fn"] not in names:
        raise InputError(f"its activation {options['activation_fn']} is not supported. {EXPORT_HINT}")
    return names.get(options.get("activation_fn", ""), default)


def _read_action_bounds(data: dict) -> list[np.ndarray]:
    """The text follows NumPy's print options, so the pickled bounds replace it unless the two are equal."""
    space, bounds = data["action_space"], []
    for side in ("low", "high"):
        words = [word for word in re.findall(r"[^][\s,]+", str(space[side])) if word != "..."]
        printed = np.array(words, float)
        exact = np.ravel((decode_setting(space) or {}).get(side, printed))
        bounds.append(printed if np.array_equal(printed.astype(exact.dtype), exact) else exact.astype(float))
    return bounds


def _compute_action_scalers(low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    return {"action_shift": (high + low) / 2, "action_scale": (high - low) / 2}


def _compute_observation_scalers(data: dict, statistics: dict | None) -> dict[str, Any]:
    space = decode_setting(data["observation_space"]) or {}
    parts = space.get("spaces", {None: space})
    if any(map(_is_image, parts.values())) and data["policy_kwargs"].get("normalize_images", True):
        # The saved space is channels-first even if the task's images are not, so only one channel is unambiguous.
        if None not in parts or len(space["low"]) > 1:
            raise InputError(
                f"its observations are images, whose channel order is not in the file. {EXPORT_HINT}"
            )
        return {"observation_scale": 255.0}
    if not statistics or not statistics["norm_obs"]:
        return {}
    moments = statistics["obs_rms"] if None not in parts else {None: statistics["obs_rms"]}
    columns: list[Any] = []
    for key, part in parts.items():
        if key in moments:
            mean, scale = (
                moments[key]["mean"].ravel(),
                np.sqrt(moments[key]["var"] + statistics["epsilon"]).ravel(),
            )
            columns.append([mean, scale, np.full(len(mean), statistics["clip_obs"])])
        else:
            size = part["low"].size if "low" in part else int(np.sum(part.get("n", part.get("nvec"))))
            columns.append(np.tile([[0], [1], [np.inf]], size))
    return dict(
        zip(("observation_shift", "observation_scale", "observation_clip"), np.hstack(columns), strict=True)
    )


def _is_image(space: dict) -> bool:
    low, high = np.asarray(space.get("low")), np.asarray(space.get("high"))
    return low.ndim == 3 and low.dtype == np.uint8 and not low.any() and bool((high == 255).all())
