"""Public policies in their simulators. The logs are simulated here, and are not D4RL's own files."""

import json
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np

import opecast
from benchmarks.ranking.simulated import Task
from opecast.data import demo_task

STEP_COUNT, TRUTH_EPISODE_COUNT = 20_000, 30


class PublicFamily(NamedTuple):
    requirement: str  # the module that its simulator needs
    environment: str | Callable[[], gymnasium.Env]
    horizon: int
    pattern: str  # of the candidates, within OPECAST_DATA/policies
    loggers: tuple[tuple[str, ...], ...]  # the policies that write each log, within OPECAST_DATA
    published: bool = False  # whether the true returns are DOPE's own


class Maze(gymnasium.Env):
    """D4RL's maze2d, on the point of Gymnasium's PointMaze, whose axes are rotated."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (4,))
    action_space = gymnasium.spaces.Box(-1, 1, (2,))

    def __init__(self, name: str, goal: tuple[int, int]) -> None:
        inner = create_robotics_environment(name).unwrapped
        self.point, self.maze, self.goal = inner.point_env, inner.maze, np.array(goal)
        self.free_cells = np.argwhere(np.array(self.maze.maze_map) != 1)
        self.centre = np.array([self.maze.y_map_center, self.maze.x_map_center]) - 0.7

    def get_observation(self) -> np.ndarray:
        (x, y), (dx, dy) = self.point.data.qpos, self.point.data.qvel
        return np.array([self.centre[0] - y, self.centre[1] + x, -dy, dx], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        row, column = self.np_random.choice(self.free_cells) + self.np_random.uniform(-0.1, 0.1, 2)
        self.point.set_state(np.array([column - self.centre[1], self.centre[0] - row]), np.zeros(2))
        return self.get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.point.step(np.array([action[1], -action[0]]))
        observation = self.get_observation()
        return observation, float(np.linalg.norm(observation[:2] - self.goal) <= 0.5), False, False, {}


def create_robotics_environment(name: str) -> gymnasium.Env:
    import_module("gymnasium_robotics")
    return gymnasium.make(name, disable_env_checker=True)


def describe_dope_family(
    requirement: str, environment: Any, horizon: int, stem: str, *snapshots: tuple[int, ...], **settings: Any
) -> PublicFamily:
    prefix = f"dope/{stem.rpartition('_')[0]}/{stem}"
    loggers = tuple(tuple(f"policies/{prefix}_{index}.pkl" for index in each) for each in snapshots)
    return PublicFamily(requirement, environment, horizon, f"{prefix}_*.pkl", loggers, **settings)


def describe_locomotion_family(environment: str, stem: str, medium: str) -> PublicFamily:
    """The loggers are D4RL's medium policy, the last snapshot, and an early one."""
    family = describe_dope_family("mujoco", environment, 1000, stem, (10,), (2,), published=True)
    return family._replace(loggers=((f"d4rl/{medium}_medium-v2.hdf5",), *family.loggers))


def describe_robotics_family(environment: Any, horizon: int, stem: str) -> PublicFamily:
    return describe_dope_family("gymnasium_robotics", environment, horizon, stem, (1, 3), (5,), (0, 4, 8))


FAMILIES = {
    "halfcheetah": describe_locomotion_family("HalfCheetah-v5", "halfcheetah_online", "halfcheetah"),
    "walker2d": describe_locomotion_family("Walker2d-v5", "walker_online", "walker2d"),
    "door": describe_robotics_family(
        partial(create_robotics_environment, "AdroitHandDoor-v1"), 200, "door_dapg"
    ),
    "pen": describe_robotics_family(
        partial(create_robotics_environment, "AdroitHandPen-v1"), 100, "pen_dapg"
    ),
    "umaze": describe_robotics_family(partial(Maze, "PointMaze_UMaze-v3", (1, 1)), 300, "maze2d_umaze_dapg"),
    "large_maze": describe_robotics_family(
        partial(Maze, "PointMaze_Large-v3", (7, 9)), 800, "maze2d_large_dapg"
    ),
    "lunar_lander": PublicFamily(
        "Box2D",
        "LunarLander-v3",
        1000,
        "lunar_lander/*.zip",
        tuple(
            tuple(f"policies/lunar_lander/ppo_{thousands}000.zip" for thousands in each)
            for each in ((10, 50), (90,), (10, 70, 150))
        ),
    ),
}


def is_available(name: str) -> bool:
    return "OPECAST_DATA" in os.environ and find_spec(FAMILIES[name].requirement) is not None


@cache
def compute_true_returns(name: str) -> tuple[list[Path], dict[str, float]]:
    family, directory = FAMILIES[name], Path(os.environ["OPECAST_DATA"], "policies")
    files = sorted(directory.glob(family.pattern))
    if family.published:
        rows = json.loads((directory / "dope" / "d4rl_policies.json").read_text())
        returns = {Path(row["policy_path"]).stem: row["return_mean"] for row in rows}
    else:
        table = opecast.rollout(
            family.environment, files, TRUTH_EPISODE_COUNT, horizon=family.horizon, jobs=1
        )
        returns = dict(zip(table["policy"], table["return"], strict=True))
    return files, {file.stem: float(returns[file.stem]) for file in files}


def build_task(name: str, index: int) -> Task:
    family = FAMILIES[name]
    loggers = [Path(os.environ["OPECAST_DATA"], path) for path in family.loggers[index]]
    log = opecast.collect(family.environment, loggers, STEP_COUNT, horizon=family.horizon, seed=index, jobs=1)
    return Task(log, *compute_true_returns(name), family.horizon)


def build_demo_task(_: int) -> Task:
    rows = [line.split(",") for line in demo_task.RETURNS.read_text().splitlines()[1:]]
    return Task(demo_task.LOG, demo_task.POLICIES, {row[0]: float(row[1]) for row in rows}, 1000)
