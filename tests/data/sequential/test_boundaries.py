"""Episode flags are checked against the states."""

import numpy as np
import pytest

from opecast import InputError
from opecast.data.sequential.sources import read_trajectories

NOISES = {
    "gaussian": lambda random, shape: 0.02 * random.normal(size=shape),
    "large": lambda random, shape: random.normal(size=shape),
    "heavy-tailed": lambda random, shape: 0.02 * random.standard_cauchy(shape),
    "rare jumps": lambda random, shape: 0.02 * random.normal(size=shape) - 3 * (random.random(shape) < 0.03),
}


def simulate_log(lengths, size=2, noise="gaussian", seed=0, flag="timeouts", drift=0.0):
    """A damped linear system that starts near zero."""
    random, rows = np.random.default_rng(seed), []
    for length in lengths:
        state, bias = 0.05 * random.normal(size=size), random.uniform(-1, 1, size) + drift
        for step in range(length):
            action = bias + 0.3 * random.normal(size=size)
            next_state = 0.9 * state + 0.1 * action + NOISES[noise](random, size)
            rows.append((state, action, state.sum(), next_state, step == length - 1))
            state = next_state
    keys = "observations", "actions", "rewards", "next_observations", flag
    arrays = dict(zip(keys, map(np.array, zip(*rows, strict=True)), strict=True))
    return {"terminals": np.zeros(len(rows), bool)} | arrays


def drop_keys(arrays, *keys):
    return {key: values for key, values in arrays.items() if key not in keys}


def select_rows(arrays, rows):
    return {key: values[rows] for key, values in arrays.items()}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("flag", ["timeouts", "terminals"])
@pytest.mark.parametrize("lengths", [[25] * 40, [1, 1, 3, 9, 20, 33, 50] * 8, [1500]])
def test_correct_flags_are_left_unchanged(noise, flag, lengths):
    arrays = {"timeouts": np.zeros(sum(lengths))} | simulate_log(lengths, noise=noise, flag=flag)
    for log in map(read_trajectories, (arrays, drop_keys(arrays, "next_observations"))):
        assert log.episode_lengths.tolist() == lengths and not log.notes


def test_longer_episodes_with_no_reset_are_not_split():
    lengths = [20] * 50 + [40, 20, 60]
    log = read_trajectories(drop_keys(simulate_log(lengths), "next_observations"))
    assert log.episode_lengths.tolist() == lengths


def test_clock_that_wraps_around_is_not_a_reset():
    arrays = drop_keys(simulate_log([2000]), "next_observations", "timeouts")
    arrays["observations"][:, 0] = np.arange(2000) % 24
    assert read_trajectories(arrays).episode_lengths.tolist() == [2000]


@pytest.mark.parametrize("unflagged", [[3], [3, 4, 30], range(0, 60, 3), range(60)])
@pytest.mark.parametrize("shifted", [False, True])
def test_missing_timeouts_are_restored(unflagged, shifted):
    arrays = drop_keys(simulate_log([20] * 60), "next_observations")
    arrays["timeouts"][20 * np.array(unflagged) + 19] = False
    if shifted:
        arrays["next_observations"] = np.roll(arrays["observations"], -1, 0)
    log = read_trajectories(arrays)
    assert log.episode_lengths.tolist() == [20] * 60 and "time limit of 20" in log.notes[0]
    assert not log.has_next[19:-1:20].any() and log.has_next.sum() >= 19 * 60


def test_missing_terminal_is_found_from_the_jump():
    lengths = [30, 41, 52, 37] * 5
    arrays = drop_keys(simulate_log(lengths, flag="terminals", drift=5), "next_observations")
    arrays["terminals"][70] = False
    log = read_trajectories(arrays)
    assert log.episode_lengths.tolist() == lengths and "row 70" in log.notes[0]


@pytest.mark.parametrize(
    "missing", [(), ("next_observations",), ("timeouts",), ("next_observations", "timeouts")]
)
def test_terminals_with_no_reset_end_the_episode_once(missing):
    arrays = simulate_log([60] * 12, drift=3)
    arrays["terminals"] = arrays["observations"].sum(1) > 3
    arrays["rewards"] = arrays["terminals"] * 1.0
    log = read_trajectories(drop_keys(arrays, *missing))
    np.testing.assert_allclose(log.observations[log.episode_starts], arrays["observations"][::60], rtol=1e-6)
    assert log.rewards.sum() == log.terminals.sum() == 12


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_next_observation_that_is_the_next_reset_is_ignored(flag):
    arrays = simulate_log([7, 12, 9] * 4, flag=flag)
    expected = read_trajectories(drop_keys(arrays, "next_observations")).digest()
    shifted = arrays | {"next_observations": np.roll(arrays["observations"], -1, 0)}
    assert read_trajectories(shifted).digest() == expected


@pytest.mark.parametrize("order", ["shuffled", "interleaved", "reversed"])
@pytest.mark.parametrize("missing", [(), ("timeouts",)])
def test_rows_out_of_order_are_chained_again(order, missing):
    arrays, rows = simulate_log([15] * 30), np.arange(450)
    arrays["action_log_probs"] = arrays["rewards"]
    permutations = {"shuffled": np.random.default_rng(0).permutation(rows), "reversed": rows[::-1]}
    permutation = permutations.get(order, rows.reshape(30, 15).T.ravel())
    log = read_trajectories(drop_keys(select_rows(arrays, permutation), *missing))
    assert log.episode_lengths.tolist() == [15] * 30 and (log.action_log_probs == log.rewards).all()
    assert (log.next_observations[:-1] == log.observations[1:])[~log.episode_starts[1:]].all()


@pytest.mark.parametrize("fault", ["no next states", "subsampled", "rows missing", "repeated states"])
def test_rows_that_cannot_be_chained_are_refused(fault):
    arrays, rows = simulate_log([30] * 50), np.random.default_rng(0).permutation(1500)
    if fault == "no next states":
        del arrays["next_observations"]
    elif fault == "repeated states":
        arrays |= {key: arrays[key].round(1) for key in ("observations", "next_observations")}
    else:
        rows = rows[:1200] if fault == "subsampled" else np.sort(rows[:1200])
    with pytest.raises(InputError, match="horizon and the start states are unknown"):
        read_trajectories(select_rows(arrays, rows))


@pytest.mark.parametrize(("key", "value"), [("rewards", 1e9), ("rewards", -99999), ("observations", 1e30)])
def test_extreme_value_is_named_and_clipped(key, value):
    arrays = drop_keys(simulate_log([20] * 20), "next_observations")
    arrays[key][123] = value
    log = read_trajectories(arrays)
    assert log.clipped_rows == (123,) and f"{key!r}, row 123" in log.notes[0]
    assert np.abs(getattr(log, key)).max() < 5 and np.all(arrays[key][123] == value)


def test_sparse_and_terminal_rewards_are_kept():
    arrays = simulate_log([20] * 20, flag="terminals")
    for rewards in (np.zeros(400), arrays["rewards"] / 100):
        rewards[39] = 100
        assert read_trajectories(arrays | {"rewards": rewards}).rewards[39] == 100
