"""The DOPE benchmark's pickles, and the same weights inside a D4RL file."""

from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from opecast.policies.formats.containers import read_plain_pickle
from opecast.policies.hdf5 import read_hdf5
from opecast.policies.network import NetworkPolicy, network_policy
from opecast.policies.sources import MAX_POLICY_BYTES
from opecast.utilities.errors import InputError


def read_dope(path: Path) -> NetworkPolicy:
    return _build_policy(read_plain_pickle(path))


def read_d4rl_policy(path: Path) -> NetworkPolicy:
    prefix = "metadata/policy/"
    stored = read_hdf5(path, lambda name: name.startswith(prefix), MAX_POLICY_BYTES)
    if not stored:
        raise InputError(
            "it holds no metadata/policy; only D4RL's medium and expert sets, v1 and v2, have one"
        )
    return _build_policy({key.removeprefix(prefix): value for key, value in stored.items()})


def _build_policy(stored: Mapping[str, Any]) -> NetworkPolicy:
    def get_layer(name: str) -> tuple[Any, Any]:
        return stored[f"{name}/weight"], stored[f"{name}/bias"]

    def get_text(name: str) -> str:
        return stored[name].decode() if isinstance(stored[name], bytes) else stored[name]

    hidden = takewhile(lambda name: f"{name}/weight" in stored, (f"fc{depth}" for depth in count()))
    return network_policy(
        [*map(get_layer, hidden), get_layer("last_fc")],
        activation=get_text("nonlinearity"),
        output=get_text("output_distribution"),
        log_std=get_layer("last_fc_log_std"),
    )
