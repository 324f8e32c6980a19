"""d3rlpy's `.d3` files, which act as d3rlpy's `predict` does: greedily."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from opecast.policies.formats.containers import read_plain_pickle, read_torch_weights
from opecast.policies.formats.state_dicts import EXPORT_HINT, check_all_used, extract_linear_layers
from opecast.policies.network import NetworkPolicy, network_policy
from opecast.utilities.errors import InputError

# BEAR, CRR, BCQ and PLAS are absent, because their `predict` uses more than the actor.
_ACTORS = ("awac", "cal_ql", "cql", "ddpg", "iql", "prdc", "rebrac", "sac", "td3", "td3_plus_bc")
# Algorithm: the module that acts, the prefix of its weights, and its output.
_ALGORITHMS = {
    **dict.fromkeys(_ACTORS, ("policy", "", "tanh")),
    **dict.fromkeys(("dqn", "double_dqn", "discrete_cql", "nfq"), ("q_funcs", "0.", "argmax")),
    "bc": ("imitator", "", "tanh"),
    "discrete_bc": ("imitator", "", "argmax"),
    "discrete_sac": ("policy", "", "argmax"),
}


def read_d3rlpy(path: Path) -> NetworkPolicy:
    stored = read_plain_pickle(path)
    config = json.loads(stored["config"])["config"]
    if config["type"] not in _ALGORITHMS:
        raise InputError(f"its algorithm {config['type']!r} does not act through one network. {EXPORT_HINT}")
    module, prefix, output = _ALGORITHMS[config["type"]]
    settings = config["params"]
    encoder = settings.get("actor_encoder_factory") or settings["encoder_factory"]
    options = encoder["params"]
    if encoder["type"] not in ("default", "vector") or any(
        map(options.get, ("exclude_last_activation", "last_activation"))
    ):
        raise InputError(f"its encoder is not a plain MLP. {EXPORT_HINT}")
    if module == "q_funcs" and (settings["n_critics"] != 1 or settings["q_func_factory"]["type"] != "mean"):
        raise InputError(f"it acts through several critics, or through quantiles. {EXPORT_HINT}")
    weights = read_torch_weights(stored["torch"])[module]
    names = [prefix + name for name in ("_encoder._layers", "_mu", "_fc")]
    check_all_used(weights, *names, "_logstd")
    return network_policy(
        extract_linear_layers(weights, *names),
        activation={"swish": "silu"}.get(options["activation"], options["activation"]),
        output=output,
        **_convert_scaler("observation", settings["observation_scaler"]),
        **_convert_scaler("action", settings["action_scaler"]),
    )


def _convert_scaler(side: str, scaler: dict[str, Any]) -> dict[str, Any]:
    if scaler["type"] == "none":
        return {}
    values = scaler["params"]
    if scaler["type"] == "standard":
        shift, scale = np.array(values["mean"]), np.array(values["std"]) + values["eps"]
    elif scaler["type"] == "min_max":
        low, high = np.array(values["minimum"]), np.array(values["maximum"])
        shift, scale = (high + low) / 2, (high - low) / 2
    else:
        raise InputError(f"its {side} scaler {scaler['type']!r} is not supported. {EXPORT_HINT}")
    return {f"{side}_shift": shift, f"{side}_scale": scale}
