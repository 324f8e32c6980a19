"""Every kind of trajectory source, read into `Trajectories`. This module does not import torch."""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from opecast.data.sequential import d4rl, minari
from opecast.data.sequential.arrays import MAX_UNPACKED_BYTES
from opecast.data.sequential.layouts import is_log_array, join_episodes, split_stored_episodes
from opecast.data.sequential.trajectories import FORMAT, FORMAT_KEY, Trajectories, from_arrays
from opecast.policies.hdf5 import read_hdf5
from opecast.policies.sources import check_archive, wrap_read_errors
from opecast.utilities.errors import InputError


def read_trajectories(source: Any) -> Trajectories:
    """Read logged episodes.

    Args:
        source: An HDF5 or `.npz` file, a D4RL id, a Minari data set (its id, directory or object), a dict of
            arrays in D4RL's layout, a list of such dicts with one episode in each, or a d3rlpy or imitation data set.
    """
    if isinstance(source, Trajectories):
        return source
    if isinstance(source, str | os.PathLike):
        return _read_named(os.fspath(source))
    with wrap_read_errors("The trajectories", "in D4RL's layout"):
        if isinstance(source, Mapping):
            return from_arrays(_join_stored_episodes(source))
        if isinstance(source, Sequence):
            return from_arrays(join_episodes(source))
        if hasattr(source, "iterate_episodes"):
            return minari.read_dataset(source)
        if hasattr(source, "episodes"):  # a d3rlpy data set
            return from_arrays(join_episodes(source.episodes))
        if dataclasses.is_dataclass(source):  # imitation's transitions, or one of its trajectories
            return from_arrays(join_episodes([source]) if hasattr(source, "terminal") else vars(source))
        raise InputError(
            f"a {type(source).__name__} is not a file, an id, a dict of arrays or a list of episodes"
        )


def _read_named(source: str) -> Trajectories:
    if (path := Path(source).expanduser()).is_file():
        return _read_file(path)
    if source in d4rl.SHA256:
        path = d4rl.fetch_dataset(source)
        log = dataclasses.replace(_read_file(path), name=source)
        if d4rl.is_published_file(path, source):
            return log
        return dataclasses.replace(
            log, notes=(*log.notes, f"{path} is not D4RL's published {source}: its SHA-256 differs.")
        )
    if directory := minari.find_data_directory(source):
        with wrap_read_errors(source, "a Minari data set"):
            return minari.read_dataset(minari.open_dataset(directory))
    if path.is_dir():
        raise InputError(f"{source} is a directory with no Minari data set in it. Name an HDF5 or .npz file.")
    suggestions = [] if path.suffix else difflib.get_close_matches(source, d4rl.SHA256, n=1, cutoff=0.8)
    raise InputError(
        f"{source}: there is no such file, D4RL locomotion id or downloaded Minari data set."
        + (f" Did you mean {suggestions[0]}?" if suggestions else "")
    )


def _read_file(path: Path) -> Trajectories:
    is_npz = path.suffix.lower() == ".npz" and not h5py.is_hdf5(path)
    with wrap_read_errors(path, "an .npz file" if is_npz else "an HDF5 file"):
        arrays = (
            _read_npz(path)
            if is_npz
            else read_hdf5(path, lambda name: name == FORMAT_KEY or is_log_array(name), MAX_UNPACKED_BYTES)
        )
        if (version := arrays.get(FORMAT_KEY, FORMAT)) > FORMAT:
            raise InputError(f"it has format {version}, and this opecast reads formats up to {FORMAT}")
        scores = d4rl.get_reference_scores(path)
        return from_arrays(
            _join_stored_episodes(arrays), path.stem, scores, time_limit=d4rl.TIME_LIMIT if scores else None
        )


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    check_archive(path, MAX_UNPACKED_BYTES)
    with np.load(path, allow_pickle=False) as archive:
        return {key: archive[key] for key in archive if is_log_array(key)}


def _join_stored_episodes(arrays: Mapping[str, Any]) -> Mapping[str, Any]:
    episodes = split_stored_episodes(arrays)
    return arrays if episodes is None else join_episodes(episodes)
