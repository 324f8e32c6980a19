"""Logs as other libraries store them."""

from dataclasses import make_dataclass

import h5py
import numpy as np
import pytest
import torch

from opecast import InputError
from opecast.data.sequential.sources import read_trajectories

LENGTHS = [3, 5, 4]


@pytest.fixture
def episodes():
    random = np.random.default_rng(0)
    return [
        {
            "observations": random.normal(size=(length + 1, 2)),
            "actions": random.normal(size=(length, 1)),
            "rewards": np.ones(length),
            "terminals": (np.arange(length) == length - 1) & (length < 5),
        }
        for length in LENGTHS
    ]


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def get_central_actions(log, function):
    policy = log.load_policies({"mine": function})["mine"]
    return policy.act(torch.from_numpy(log.observations), torch.zeros(log.action_size)).numpy()


@pytest.mark.parametrize("terminal_rows", [[3, 11], [2, 3, 10, 11]])
def test_d3rlpy_1_file(tmp_path, arrays, terminal_rows):
    rows = np.arange(12)
    arrays = {key: arrays[key] for key in ("observations", "rewards")} | {
        "actions": rows % 3 * 1.0,
        "terminals": np.isin(rows, terminal_rows) * 1.0,
        "episode_terminals": np.isin(rows, [3, 8, 11]) * 1.0,
        "discrete_action": True,
        "version": "1.0",
    }
    log = read_trajectories(write_hdf5(tmp_path / "log.h5", arrays))
    assert log.episode_lengths.tolist() == [4, 5, 3] and np.flatnonzero(log.terminals).tolist() == [3, 11]
    assert log.discrete and log.action_size == 3


def test_d3rlpy_2_dump(tmp_path, episodes):
    episodes = [episode | {"observations": episode["observations"][:-1]} for episode in episodes] * 4
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 12}
    for index, episode in enumerate(episodes):
        arrays |= {f"{key}_{index}": episode[key] for key in ("observations", "actions")}
        arrays |= {
            f"rewards_{index}": episode["rewards"][:, None],
            f"terminated_{index}": episode["terminals"][-1],
        }
    assert (
        read_trajectories(write_hdf5(tmp_path / "log.h5", arrays)).digest()
        == read_trajectories(episodes).digest()
    )


def test_imitation_trajectories_and_npz(tmp_path, episodes):
    trajectory = make_dataclass("TrajectoryWithRew", ["obs", "acts", "rews", "terminal"])
    fields = [(*list(episode.values())[:3], episode["terminals"][-1]) for episode in episodes]
    obs, acts, rews, terminal = zip(*fields, strict=True)
    joined = {"obs": np.vstack(obs), "acts": np.vstack(acts), "rews": np.hstack(rews), "terminal": terminal}
    np.savez(tmp_path / "log.npz", **joined, indices=np.cumsum(LENGTHS)[:-1], infos=np.array([{}]))
    sources = episodes, [trajectory(*values) for values in fields], tmp_path / "log.npz"
    assert len({read_trajectories(source).digest() for source in sources}) == 1


def test_dones_at_a_shared_maximum_length_are_timeouts():
    rows = np.arange(13)
    log = read_trajectories(
        {"obs": rows, "acts": rows * 0.0, "rews": rows, "dones": np.isin(rows, [4, 7, 12])}
    )
    assert log.episode_lengths.tolist() == [5, 3, 5] and np.flatnonzero(log.terminals).tolist() == [7]


def test_one_episode_may_lack_its_last_observation(episodes):
    assert read_trajectories(episodes[1]).has_next.all()
    episodes[1]["observations"] = episodes[1]["observations"][:-1]
    log = read_trajectories(episodes)
    assert log.episode_lengths.tolist() == LENGTHS and np.flatnonzero(~log.has_next).tolist() == [7]


def test_dict_observations_are_flattened_by_sorted_key(tmp_path, arrays):
    parts = {"speed": arrays["observations"][:, 1:], "angle": arrays["observations"][:, 0]}
    rows = [{key: values[row] for key, values in parts.items()} for row in range(12)]
    grouped = {key: values for key, values in arrays.items() if key != "observations"}
    path = write_hdf5(tmp_path / "log.h5", grouped | {f"observations/{key}": parts[key] for key in parts})
    for source in (arrays | {"observations": parts}, arrays | {"observations": rows}, path):
        log = read_trajectories(source)
        assert log.digest() == read_trajectories(arrays).digest()
        for function in (lambda states: states["speed"], lambda states: states[:, 1:]):
            assert (get_central_actions(log, function) == log.observations[:, 1:]).all()


def test_policy_gets_matrix_observations_flat_or_in_their_shape(arrays):
    log = read_trajectories(arrays | {"observations": np.arange(72).reshape(12, 3, 2)})
    for function in (lambda states: states[:, 2, :], lambda states: states[:, 4:]):
        assert (get_central_actions(log, function) == np.arange(72).reshape(12, 6)[:, 4:]).all()


@pytest.mark.parametrize(
    ("labels", "action_size"),
    [([-1, 0, 1], 3), ([10, 500, 1000000], 3), ([2**40, 2**40 + 1, 5], 3), ([[0, 2], [1, 0], [1, 1]], 6)],
)
def test_policy_returns_the_logged_action_ids(arrays, labels, action_size):
    labels, indices = np.array(labels), np.arange(12) % 3
    log = read_trajectories(arrays | {"observations": indices, "actions": labels[indices]})
    assert log.discrete and log.action_size == action_size
    assert (get_central_actions(log, lambda states: labels[states[:, 0].long()]) == log.actions).all()
    with pytest.raises(InputError, match=f"not one of the {action_size} discrete actions"):
        get_central_actions(log, lambda states: labels[states[:, 0].long()] + 7)


def test_one_hot_integer_actions_are_discrete(arrays):
    log = read_trajectories(arrays | {"actions": np.eye(3, dtype=int)[np.arange(12) % 3]})
    assert log.digest() == read_trajectories(arrays | {"actions": np.arange(12) % 3}).digest()
