"""Minari data sets, as arrays in D4RL's layout."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from opecast.data.sequential.arrays import MAX_UNPACKED_BYTES
from opecast.data.sequential.layouts import join_episodes
from opecast.data.sequential.trajectories import MAX_STEPS, Trajectories, from_arrays
from opecast.policies.hdf5 import check_datasets, list_datasets
from opecast.policies.spaces import get_layout
from opecast.utilities.errors import InputError, import_extra


def find_data_directory(source: str | os.PathLike) -> Path | None:
    """Return the directory of a data set's files, given its directory or its id. Nothing is downloaded."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    path = Path(source).expanduser()
    directories = (path / "data", path, root / source / "data")
    return next((directory for directory in directories if (directory / "metadata.json").is_file()), None)


def open_dataset(directory: Path) -> Any:
    minari = import_extra("minari", "minari")
    metadata = json.loads((directory / "metadata.json").read_bytes())
    # Without them Minari makes the environment, which runs whatever code the file names.
    if not (metadata.get("observation_space") and metadata.get("action_space")):
        raise InputError("its metadata.json does not give the observation_space and the action_space")
    if metadata["data_format"] == "hdf5":
        with h5py.File(path := directory / "main_data.hdf5", "r") as file:
            check_datasets(path, list_datasets(file), MAX_UNPACKED_BYTES)
    if max(metadata["total_steps"], metadata["total_episodes"]) > MAX_STEPS:
        raise InputError(f"it has {metadata['total_steps']:,} steps; the limit is {MAX_STEPS:,}")
    with warnings.catch_warnings(action="ignore"):  # about simulators, which are not needed
        return minari.MinariDataset(directory)


def read_dataset(dataset: Any) -> Trajectories:
    from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

    space: Any = dataset.action_space
    if not isinstance(space, Box | Discrete | MultiDiscrete | MultiBinary):
        raise InputError(f"its actions are {space}; only Box and discrete spaces are supported")
    arrays = join_episodes(
        {
            "observations": _flatten_steps(dataset.observation_space, episode.observations),
            "actions": np.asarray(episode.actions, np.float32) - getattr(space, "start", 0),
            "rewards": episode.rewards,
            "terminals": episode.terminations,
        }
        for episode in dataset.iterate_episodes()
    )
    arrays["observation_layout"] = get_layout(dataset.observation_space)
    if not isinstance(space, Box):
        arrays["action_count"] = (
            space.n
            if isinstance(space, Discrete)
            else np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
        )
    metadata = dataset.storage.metadata
    low, high = metadata.get("ref_min_score"), metadata.get("ref_max_score")
    scores = None if low is None or high is None else (float(low), float(high))
    return from_arrays(arrays, dataset.id, scores)


def _flatten_steps(space: Any, values: Any) -> np.ndarray:
    """Apply `gymnasium.spaces.flatten` to every step of an episode at once."""
    from gymnasium.spaces import Box, Dict, Discrete, Tuple

    if isinstance(space, Dict):
        return np.hstack([_flatten_steps(part, values[key]) for key, part in space.items()])
    if isinstance(space, Tuple):
        return np.hstack([_flatten_steps(part, each) for part, each in zip(space, values, strict=True)])
    if isinstance(space, Discrete):
        return (np.reshape(values, (-1, 1)) == space.start + np.arange(space.n)).astype(np.float32)
    if isinstance(space, Box):
        return np.asarray(values, np.float32).reshape(len(values), -1)
    raise InputError(
        f"its observations hold a {type(space).__name__}; only Box and Discrete parts are supported"
    )
