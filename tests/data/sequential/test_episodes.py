import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast import InputError
from opecast.data.sequential.sources import read_trajectories
from opecast.data.sequential.trajectories import MAX_STEPS, from_arrays


def create_arrays(states, terminals=(), timeouts=(), **changes):
    rows = np.arange(len(states))
    return {
        "observations": np.array(states, float)[:, None],
        "actions": np.zeros((len(rows), 2)),
        "rewards": np.ones(len(rows)),
        "terminals": np.isin(rows, terminals),
        "timeouts": None if timeouts is None else np.isin(rows, timeouts),
    } | changes


def list_transitions(read):
    return np.hstack([read.observations, read.next_observations])[read.has_next].tolist()


def test_episodes_start_after_a_terminal_and_after_a_timeout():
    read = from_arrays(create_arrays(range(10), terminals=[2], timeouts=[6]))
    assert np.flatnonzero(read.episode_starts).tolist() == [0, 3, 7]
    assert np.flatnonzero(read.terminals).tolist() == [2]
    assert np.flatnonzero(~read.has_next).tolist() == [2, 6, 9]


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_no_transition_crosses_from_one_episode_to_the_next(flag):
    assert list_transitions(from_arrays(create_arrays([0, 1, 2, 100, 101], **{flag: [2]}))) == [
        [0, 1],
        [1, 2],
        [100, 101],
    ]


@pytest.mark.parametrize("timeouts", [[2], None])
def test_next_observations_end_an_episode_with_or_without_a_flag(timeouts):
    read = from_arrays(
        create_arrays([0, 1, 2, 100, 101], timeouts=timeouts, next_observations=[1, 2, 3, 101, 102])
    )
    assert list_transitions(read) == [[0, 1], [1, 2], [2, 3], [100, 101], [101, 102]]
    assert read.episode_lengths.tolist() == [3, 2] and not read.terminals.any()
    assert bool(read.notes) == (timeouts is None)


@given(st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=6), st.booleans())
def test_list_of_episodes_keeps_its_lengths_and_its_terminals(shapes, last_state):
    episodes = [
        {
            "observations": 100.0 * number + np.arange(length + last_state),
            "actions": np.zeros(length),
            "rewards": np.ones(length),
            "terminations": (np.arange(length) == length - 1) & terminal,
        }
        for number, (length, terminal) in enumerate(shapes)
    ]
    read = read_trajectories(episodes)
    assert read.episode_lengths.tolist() == [length for length, _ in shapes]
    assert read.terminals[np.cumsum(read.episode_lengths) - 1].tolist() == [
        terminal for _, terminal in shapes
    ]
    assert all(after == before + 1 for before, after in list_transitions(read))
    assert len(list_transitions(read)) == len(read) - (0 if last_state else len(shapes))


def test_missing_timeouts_are_found_from_the_time_limit_even_when_the_file_starts_mid_episode():
    states = [*range(6, 10), *range(10), *range(10), *range(3), *range(10), *range(5)]
    read = from_arrays(create_arrays(states, terminals=[26], timeouts=None), time_limit=10)
    assert read.episode_lengths.tolist() == [4, 10, 10, 3, 10, 5]


def test_float64_columns_and_float_flags_read_like_plain_ones():
    plain = create_arrays(range(4), terminals=[1])
    converted = plain | {
        key: plain[key].astype(float)[:, None] for key in ("rewards", "terminals", "timeouts")
    }
    assert from_arrays(converted).digest() == from_arrays(plain).digest()
    assert from_arrays(plain | {"rewards": np.zeros(4)}).digest() != from_arrays(plain).digest()


def test_integer_actions_are_discrete_and_whole_floats_are_not():
    assert from_arrays(create_arrays(range(2), actions=[2, 0])).actions.tolist() == [[0, 0, 1], [1, 0, 0]]
    assert from_arrays(create_arrays(range(2), actions=[2.0, 0.0], action_count=5)).action_size == 5
    assert not from_arrays(create_arrays(range(2), actions=[2.0, 0.0])).discrete


def test_unusable_log_probabilities_are_dropped_with_a_note():
    assert from_arrays(create_arrays(range(2), action_log_probs=[1.5, -2])).action_log_probs.tolist() == [
        1.5,
        -2,
    ]
    read = from_arrays(create_arrays(range(2), action_log_probs=[np.nan, -2]))
    assert read.action_log_probs is None and "probabilities" in read.notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": [1, np.nan, np.inf]}, r"'rewards', row 1 \(and 1 more rows\): nan"),
        ({"observations": [0, 1, 1e300]}, "'observations', row 2"),
        ({"rewards": [1, 2]}, r"'rewards' has the shape \(2,\), but 'observations' has 3 rows"),
        ({"rewards": np.ones((3, 2))}, r"expected \(3, 1\)"),
        ({"rewards": ["a", "b", "c"]}, "'rewards' is not an array of numbers"),
        ({"rewards": None}, "no 'rewards'"),
        ({"observations": {"a": [0, 1, 2], "b": [0]}}, "'observations'.*differ in length"),
        ({"observations": []}, "0 steps"),
        ({"observations": np.broadcast_to(0.0, (MAX_STEPS + 1, 1))}, f"{MAX_STEPS:,}"),
        ({"next_observations": np.zeros((3, 2))}, "'next_observations'"),
        ({"action_log_probs": np.zeros((3, 2))}, "action_log_probs"),
        ({"actions": [0, -1, 1], "action_count": 2}, "'actions', row 1"),
        ({"actions": np.arange(-30, 0).reshape(3, 10)}, "limit is 10,000"),
    ],
)
def test_invalid_array_errors_report_name_row_and_cause(changes, message):
    with pytest.raises(InputError, match=message):
        read_trajectories(create_arrays(range(3)) | changes)


def test_flag_that_is_not_0_or_1_is_refused():
    with pytest.raises(InputError, match=r"'terminals', row 1: 0\.5"):
        read_trajectories(create_arrays(range(3)) | {"terminals": [0, 0.5, 1]})
