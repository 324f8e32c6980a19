import json
import subprocess
import sys

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, flatten

from opecast import InputError
from opecast.data.sequential.arrays import MAX_UNPACKED_BYTES
from opecast.data.sequential.sources import read_trajectories

OBSERVATIONS = Dict({"cell": Discrete(3, start=1), "speed": Box(-9, 9, (2,))})


@pytest.fixture
def minari_set(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={
                "cell": np.arange(length + 1) % 3 + 1,
                "speed": np.full((length + 1, 2), length, "f4"),
            },
            actions=np.arange(length) % 2 + 5,
            rewards=[1.0] * length,
            terminations=[False] * (length - 1) + [length == 3],
            truncations=[False] * (length - 1) + [length != 3],
        )
        for length in (1, 3, 7)
    ]
    with pytest.warns(UserWarning):
        return minari.create_dataset_from_buffers(
            "mine/walk-v0", episodes, observation_space=OBSERVATIONS, action_space=Discrete(4, start=5)
        )


def test_files_read_like_the_dict_that_they_hold(tmp_path, arrays, hdf5_file):
    np.savez(tmp_path / "log.npz", **arrays)
    read = [read_trajectories(source) for source in (arrays, hdf5_file, str(tmp_path / "log.npz"))]
    assert len({each.digest() for each in read}) == 1
    assert read[1].name == "log" and read[1].action_log_probs is not None and read[1].reference_scores is None


def test_minari_dataset_opens_by_id_directory_and_object(tmp_path, minari_set):
    read = [read_trajectories(source) for source in ("mine/walk-v0", tmp_path / "mine/walk-v0", minari_set)]
    assert len({each.digest() for each in read}) == 1
    log = read[0]
    assert log.episode_lengths.tolist() == [1, 3, 7] and np.flatnonzero(log.terminals).tolist() == [3]
    assert log.actions[2].tolist() == [0, 1, 0, 0]
    assert log.next_observations[-1].tolist() == flatten(OBSERVATIONS, {"cell": 2, "speed": [7, 7]}).tolist()


def test_minari_set_cannot_run_the_code_that_its_environment_names(tmp_path, minari_set):
    marker, path = tmp_path / "marker", tmp_path / "mine/walk-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    spec = {
        "id": "X-v0",
        "entry_point": "os:mkdir",
        "kwargs": {"path": str(marker)},
        "additional_wrappers": [],
    }
    path.write_text(json.dumps(metadata := metadata | {"env_spec": json.dumps(spec)}))
    assert len(read_trajectories("mine/walk-v0")) == 11
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match="action_space"):
        read_trajectories("mine/walk-v0")
    assert not marker.exists()


def test_npz_file_is_never_unpickled(tmp_path, arrays):
    np.savez(tmp_path / "log.npz", **arrays | {"rewards": arrays["rewards"].astype(object)})
    with pytest.raises(InputError, match="Object arrays cannot be loaded"):
        read_trajectories(tmp_path / "log.npz")


@pytest.mark.parametrize("route", ["link", "storage", "virtual"])
def test_hdf5_file_cannot_read_another_file(tmp_path, hdf5_file, route):
    other = str(tmp_path / "other")
    with h5py.File(other, "w") as file:
        file["values"] = np.ones(12)
    with h5py.File(hdf5_file, "a") as file:
        del file["rewards"]
        if route == "link":
            file["rewards"] = h5py.ExternalLink(other, "values")
        elif route == "storage":
            file.create_dataset("rewards", (12,), "u1", external=[(other, 0, 12)])
        else:
            layout = h5py.VirtualLayout((12,), "f8")
            layout[:] = h5py.VirtualSource(other, "values", (12,))
            file.create_virtual_dataset("rewards", layout)
    with pytest.raises(InputError, match="'rewards' points to another file"):
        read_trajectories(hdf5_file)


def test_small_file_that_unpacks_past_the_limit_is_refused_under_caps_on_memory_and_time(hdf5_file):
    with h5py.File(hdf5_file, "a") as file:
        file.create_dataset("next_observations", (10**7, 250), "f4", chunks=(8, 8))
    capped = (
        "import resource, opecast.cli; resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30)); "
        "resource.setrlimit(resource.RLIMIT_CPU, (20, 20)); opecast.cli.main()"
    )
    arguments = ["rank", hdf5_file, hdf5_file, "--out", hdf5_file.with_name("out")]
    process = subprocess.run([sys.executable, "-c", capped, *arguments], capture_output=True, text=True)
    assert process.returncode == 2 and f"the limit is {MAX_UNPACKED_BYTES:,}" in process.stderr


def test_newer_format_is_refused(hdf5_file):
    with h5py.File(hdf5_file, "a") as file:
        file["metadata/opecast_format"] = 2
    with pytest.raises(InputError, match="format 2"):
        read_trajectories(hdf5_file)


@pytest.mark.parametrize("kind", ["hdf5", "npz", "minari"])
def test_damaged_file_is_read_or_is_refused_with_its_name(request, tmp_path, arrays, hdf5_file, kind):
    source = target = hdf5_file
    if kind == "npz":
        np.savez_compressed(source := tmp_path / "log.npz", **arrays)
        target = source
    elif kind == "minari":
        request.getfixturevalue("minari_set")
        source = tmp_path / "mine/walk-v0"
        target = source / "data/main_data.hdf5"
    original, random, refused = target.read_bytes(), np.random.default_rng(0), 0
    for trial, offset in enumerate(random.integers(len(original), size=45)):
        target.write_bytes(
            original[:offset] + (random.bytes(2) + original[offset + 2 :] if trial % 3 else b"")
        )
        try:
            assert np.isfinite(read_trajectories(source).observations).all()
        except InputError as error:
            assert source.name in str(error)
            refused += 1
    assert refused >= 15


def test_every_public_trajectory_set_opens(public_data):
    files = sorted((public_data / "d4rl").glob("*.hdf5"))
    assert len(files) >= 11
    for path in files:
        log = read_trajectories(path)
        assert len(log.episode_lengths) == 2 and not log.discrete
        assert (log.reference_scores is not None) == path.name.startswith(("halfcheetah", "walker2d"))
    door = read_trajectories(public_data / "minari/D4RL/door/human-v2")
    assert (len(door), len(door.episode_lengths), door.observation_size, door.action_size) == (
        6729,
        25,
        39,
        28,
    )
    assert door.reference_scores == pytest.approx((-45.807, 2940.578), abs=0.001)
