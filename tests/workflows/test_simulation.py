import os
import subprocess
import sys
import threading

import gymnasium
import h5py
import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete

import opecast
from opecast import InputError
from opecast.cli import main
from opecast.data.sequential.sources import read_trajectories
from opecast.data.simulation.parallel import DeadlineExceeded, run_tasks
from opecast.policies.formats.native import save_policy
from opecast.policies.network import network_policy

BIASED_POLICY = network_policy([(torch.zeros(2, 4), torch.tensor([0.25, 0.75]).log())], "none", "categorical")


class Countdown(gymnasium.Env):
    """Pays the action at each step, and terminates when its count reaches 0."""

    observation_space, action_space = Box(0, 9, (1,)), Box(-9, 9, (1,))

    def __init__(self, start=None):
        self.start = start

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.count = np.array([self.start or self.np_random.integers(1, 9)], np.float32)
        return self.count, {}

    def step(self, action):
        self.count -= 1  # in offset, as some environments do
        return self.count, action[0], self.count[0] == 0, False, {}


def create_constant_policy(value):
    return lambda states: torch.full((len(states), 1), value)


@pytest.fixture
def policy_file(tmp_path):
    save_policy(BIASED_POLICY, tmp_path / "=coin.safetensors")
    return str(tmp_path / "=coin.safetensors")


@pytest.mark.parametrize(("discount", "horizon", "value"), [(1, 9, 5), (0.9, 9, 4.0951), (0.9, 2, 1.9)])
def test_returns_match_their_closed_form(discount, horizon, value):
    policies = {"one": create_constant_policy(1.0), "two": create_constant_policy(2.0)}
    table = opecast.rollout(lambda: Countdown(5), policies, 13, discount=discount, horizon=horizon)
    assert table["policy"].tolist() == ["one", "two"]
    assert table[["return", "stderr"]].to_numpy() == pytest.approx(np.array([[value, 0], [2 * value, 0]]))


def test_policies_share_start_states_and_standard_error_matches():
    table = opecast.rollout(
        Countdown, [create_constant_policy(1.0), create_constant_policy(2.0)], 400, horizon=9
    )
    assert table["return"][1] == 2 * table["return"][0]
    assert table["stderr"][0] == pytest.approx(np.arange(1, 9).std() / 20, rel=0.1)


def test_log_splits_steps_equally_and_separates_terminals_from_timeouts():
    arrays = opecast.collect(
        Countdown, [create_constant_policy(1.0), create_constant_policy(2.0)], 1001, horizon=5
    )
    log = read_trajectories(arrays)
    assert log.rewards.tolist() == [1] * 501 + [2] * 500 == log.actions[:, 0].tolist()
    assert (log.next_observations == log.observations - 1).all() and not log.notes
    assert (log.terminals == (log.next_observations[:, 0] == 0)).all()
    truncated = arrays["timeouts"][np.cumsum(log.episode_lengths) - 1] & (log.episode_lengths < 5)
    assert log.episode_lengths.max() == 5 and truncated.sum() <= 2 and log.action_log_probs is None


def test_discrete_space_with_nonzero_start():
    def create_shifted_environment():
        wrapped = gymnasium.wrappers.TransformAction(
            Countdown(3), lambda action: [action], Discrete(3, start=7)
        )
        return gymnasium.wrappers.TransformObservation(wrapped, lambda count: int(count[0]), Discrete(4))

    table = opecast.rollout(create_shifted_environment, lambda states: states.argmax(1) - 1, 1, horizon=9)
    assert table["return"][0] == 9 + 8 + 7


def test_commands_write_a_discrete_log_and_a_table(tmp_path, policy_file, capsys):
    main(["collect", "CartPole-v1", policy_file, "--steps", "3000", "--out", str(tmp_path / "new/log.hdf5")])
    log = read_trajectories(tmp_path / "new/log.hdf5")
    assert log.discrete and len(log) == 3000 and log.actions[:, 1].mean() == pytest.approx(0.75, abs=0.03)
    np.testing.assert_allclose(np.exp(log.action_log_probs), log.actions @ [0.25, 0.75], rtol=1e-6)

    out = tmp_path / "returns.csv"
    main(["rollout", "CartPole-v1", policy_file, "--episodes", "20", "--deterministic", "--out", str(out)])
    table = pd.read_csv(out)
    assert list(table) == ["policy", "return", "stderr"] and table["policy"][0] == "'=coin"
    assert 8 <= table["return"][0] <= 11  # always pushing right
    assert "undiscounted" in capsys.readouterr().out


def test_tasks_move_to_workers_after_a_missed_deadline_and_keep_their_order():
    def get_process_id(number, deadline=None):
        if deadline and number:
            raise DeadlineExceeded
        if number < 0:
            raise InputError("from the worker")
        return number, os.getpid() == parent

    parent = os.getpid()
    results = run_tasks(lambda: get_process_id, [(0,), (1,), (2,)], 2, try_serial=True)
    assert list(results) == [(0, True), (1, False), (2, False)]
    with pytest.raises(InputError, match="from the worker"):
        list(run_tasks(lambda: get_process_id, [(-1,), (1,)], 2, try_serial=False))


def test_unguarded_script_with_lambda_is_independent_of_jobs(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, pathlib, time, gymnasium, torch, opecast
print("started")
parent, marker = os.getpid(), pathlib.Path("worker ran")

class Waiting(gymnasium.Wrapper):
    def step(self, action):
        if os.getpid() != parent:
            marker.touch()
        while not marker.exists():
            time.sleep(0.02)
        return super().step(action)

gymnasium.register("Mine-v0", lambda: Waiting(gymnasium.make("CartPole-v1")), max_episode_steps=50)
policies = [lambda states: states[:, 2] + 0.1 * torch.randn(len(states)) > 0] * 3
runs = [(2, 0), (1, 0), (1, 1)]
logs = [opecast.collect("Mine-v0", policies, 900, jobs=jobs, seed=seed) for jobs, seed in runs]
print(*[(log["observations"] == logs[0]["observations"]).all() for log in logs[1:]])
""")
    process = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert (process.stdout, process.stderr) == ("started\nTrue False\n", "")


def test_unpicklable_policy_runs_in_main_process():
    lock = threading.Lock()
    table = opecast.rollout(
        lambda: Countdown(2), lambda states: states + lock.locked(), 30, horizon=9, jobs=2
    )
    assert table["return"][0] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("collect CartPol-v1 {policy} --steps 9 --out {directory}/x", "Did you mean: `CartPole`"),
        ("collect Pendulum-v1 {policy} --steps 9 --out {directory}/x", "size 4 and 2 discrete actions"),
        ("collect CartPole-v1 {policy} --steps 0 --out {directory}/x", "steps must be"),
        ("collect CartPole-v1 {policy} --steps 9 --out {policy}", "is not an output of"),
        ("collect CartPole-v1 {policy} --steps 9 --out {directory}", "is a directory"),
        ("collect CartPole-v1 {policy} --steps 9 --out {policy}/x", "cannot be written"),
        ("rollout CartPole-v1 {directory}/gone.pkl --out {directory}/x", "no such policy file"),
        ("rollout CartPole-v1 {policy} --discount 1.5 --out {directory}/x", "discount must be"),
        ("rollout CliffWalking-v1 {policy} --out {directory}/x", "give a horizon"),
    ],
)
def test_input_errors_exit_with_status_2(tmp_path, policy_file, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main([word.format(policy=policy_file, directory=tmp_path) for word in arguments.split()])
    assert message in capsys.readouterr().err


def test_action_that_is_nan_is_refused():
    with pytest.raises(InputError, match=r"'broken'.*NaN"):
        opecast.rollout("Pendulum-v1", {"broken": create_constant_policy(torch.nan)})


def test_dope_policies_reach_their_published_returns_and_leave_no_files(public_data, tmp_path, monkeypatch):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    files = [public_data / f"policies/dope/halfcheetah/halfcheetah_online_{number}.pkl" for number in (1, 7)]
    assert opecast.rollout("HalfCheetah-v5", files, 5, jobs=1)["return"].tolist() == pytest.approx(
        [5686, 10255], rel=0.1
    )
    assert not list(tmp_path.iterdir())


def test_policy_with_its_own_generator_stays_in_one_process():
    random, process_ids = np.random.default_rng(0), []

    def create_environment():
        process_ids.append(os.getpid())
        return Countdown()

    opecast.rollout(create_environment, lambda states: random.normal(size=len(states)), 20, horizon=9, jobs=2)
    assert process_ids == [os.getpid()] * 10


@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: gymnasium.wrappers.TimeLimit(env, 7)])
def test_horizon_overrides_the_time_limits_of_a_factory(wrap):
    def create_environment():
        return wrap(gymnasium.make("Pendulum-v1", max_episode_steps=5))

    log = opecast.collect(create_environment, create_constant_policy(0.0), 18, horizon=9)
    assert np.flatnonzero(log["timeouts"]).tolist() == [8, 17]


def test_horizon_above_a_built_in_time_limit_is_refused():
    class Truncating(Countdown):
        def step(self, action):
            observation, reward, ended, _, info = super().step(action)
            return observation, reward, False, ended, info

    with pytest.raises(InputError, match=r"after 5 steps.*horizon=9"):
        opecast.rollout(lambda: Truncating(5), create_constant_policy(1.0), horizon=9)
    assert opecast.rollout(lambda: Truncating(5), create_constant_policy(1.0), horizon=5)["return"][0] == 5


def test_multi_discrete_actions_are_simulated_and_read_back(tmp_path):
    def create_environment():
        space = gymnasium.spaces.MultiDiscrete([2, 3], start=[0, 10])
        return gymnasium.wrappers.TransformAction(Countdown(2), lambda action: [action.sum()], space)

    def policy(states):
        return torch.tensor([[1, 1]]).expand(len(states), 2)

    opecast.collect(create_environment, policy, 4, horizon=9, out=tmp_path / "log.hdf5")
    log = read_trajectories(tmp_path / "log.hdf5")
    assert log.rewards.tolist() == [12] * 4 and log.actions.tolist() == [[0, 0, 0, 0, 1, 0]] * 4


def test_deterministic_refuses_a_policy_with_no_central_action():
    with pytest.raises(InputError, match="no central action"):
        opecast.rollout(Countdown, lambda states: torch.rand(len(states)), horizon=9, deterministic=True)


def test_outputs_replace_only_their_own_kind_of_file(tmp_path):
    writers = {
        "log.hdf5": lambda out: opecast.collect("CartPole-v1", BIASED_POLICY, 5, out=out),
        "truth.csv": lambda out: opecast.rollout("CartPole-v1", BIASED_POLICY, 1, out=out),
        "policy.safetensors": lambda out: save_policy(BIASED_POLICY, out),
    }
    for name, write in writers.items():
        write(tmp_path / name)
        write(tmp_path / name)
    with h5py.File(tmp_path / "user.hdf5", "w") as file:
        file["observations"] = np.zeros(3)
    safetensors.torch.save_file({"weight": torch.zeros(1)}, tmp_path / "user.safetensors")
    contents = {path.name: path.read_bytes() for path in tmp_path.iterdir()} | {
        "user.csv": b"policy,return\n"
    }
    for name, write in writers.items():
        for content in (content for other, content in contents.items() if other != name):
            (tmp_path / name).write_bytes(content)
            with pytest.raises(InputError, match="is not an output of"):
                write(tmp_path / name)
            assert (tmp_path / name).read_bytes() == content
    with pytest.raises(InputError, match="writes CSV"):
        writers["truth.csv"](tmp_path / "new.hdf5")
