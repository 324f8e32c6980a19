"""Stable-Baselines3 zips, and the `VecNormalize` statistics that are saved beside them."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np

from opecast.policies.formats.containers import read_plain_pickle, read_torch_weights
from opecast.policies.formats.stable_baselines_networks import (
    build_stable_baselines_policy,
    decode_setting,
    get_policy_family,
)
from opecast.policies.network import NetworkPolicy
from opecast.policies.sources import check_archive, wrap_read_errors
from opecast.utilities.errors import InputError


def read_stable_baselines(path: Path) -> NetworkPolicy:
    check_archive(path)
    with zipfile.ZipFile(path) as archive:
        data, weights = json.loads(archive.read("data")), read_torch_weights(archive.read("policy.pth"))
    statistics = None
    if statistics_path := _find_statistics(path, _was_normalized(data)):
        with wrap_read_errors(statistics_path, "a VecNormalize file"):
            stored = read_plain_pickle(statistics_path, keep_objects=True)
            keys = ("norm_obs", "obs_rms", "epsilon", "clip_obs") if stored["norm_obs"] else ("norm_obs",)
            statistics = {key: stored[key] for key in keys}
    return build_stable_baselines_policy(data, weights, statistics)


def _was_normalized(data: dict) -> bool | None:
    """Return whether the model was trained with `VecNormalize`, or None if the file does not show it."""
    if get_policy_family(data) in ("actor_critic", "ars"):
        return bool(data.get("_last_original_obs")) if data.get("_last_obs") else None
    # Off-policy algorithms always store an original observation, so compare it with the network's input.
    space, last, original = (
        decode_setting(data.get(key)) for key in ("observation_space", "_last_obs", "_last_original_obs")
    )
    if not (isinstance(last, np.ndarray) and isinstance(original, np.ndarray) and "low" in (space or {})):
        return None
    is_inside = [((space["low"] <= values) & (values <= space["high"])).all() for values in (original, last)]
    return True if last.dtype != original.dtype or is_inside == [True, False] else None


def _find_statistics(path: Path, was_normalized: bool | None) -> Path | None:
    if was_normalized is False:
        return None
    own_paths = [
        path.with_name(f"{path.stem}_vecnormalize.pkl"),
        path.with_name(re.sub(r"(_\d+_steps)?$", r"_vecnormalize\1.pkl", path.stem, count=1)),
        path.with_suffix("") / "vecnormalize.pkl",
    ]
    if own_path := next(filter(Path.is_file, own_paths), None):
        return own_path
    shared_paths = list(filter(Path.is_file, map(path.with_name, ("vecnormalize.pkl", "vec_normalize.pkl"))))
    # RL Zoo saves ENV/vecnormalize.pkl beside ENV.zip, best_model.zip and rl_model_N_steps.zip.
    is_zoo_checkpoint = bool(re.fullmatch(r"best_model|rl_model_\d+_steps", path.stem))
    zoo_paths = [
        file
        for file in sorted(path.parent.glob("*/vecnormalize.pkl"))
        if (is_zoo_checkpoint or (file.parent / "config.yml").is_file())
        and not any(file.parent.glob("*.zip"))
    ]
    candidates = shared_paths[:1] or zoo_paths
    if not candidates and was_normalized:
        raise InputError(
            f"it was trained with VecNormalize, whose statistics are not in the zip. Save them as {own_paths[0]}"
        )
    has_owner = (
        was_normalized
        or (is_zoo_checkpoint and not shared_paths)
        or len(list(path.parent.glob("*.zip"))) == 1
    )
    if len(candidates) > 1 or (candidates and not has_owner):
        raise InputError(
            f"{candidates[0]} may or may not belong to it. If it does, copy it to {own_paths[0]}; else move it"
        )
    return candidates[0] if candidates else None
