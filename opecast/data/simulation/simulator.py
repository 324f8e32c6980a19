"""A Gymnasium task: its spaces, its time limit and its instances."""

import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from gymnasium.wrappers import TimeLimit

from opecast.policies.spaces import get_layout, list_joint_actions
from opecast.utilities.errors import InputError, import_extra

Environment = str | Callable[[], gymnasium.Env]
# Maximum number of concurrent episodes. Rounding depends on the batch size, so it is independent of `jobs`.
BATCH_SIZE = 10


class Simulator:
    """`environment` is a Gymnasium id, or a function that makes a new environment."""

    def __init__(self, environment: Environment, horizon: int | None = None) -> None:
        if not isinstance(environment, str) and not callable(environment):
            raise InputError(
                "The environment must be a Gymnasium id, or a function that makes an environment."
            )
        self._source: Environment | EnvSpec = environment
        if isinstance(environment, str) and environment in gymnasium.registry:
            # Other processes lack this one's registry, so they are sent the entry itself.
            self._source = gymnasium.spec(environment)
        self.requested_horizon = horizon
        self._instances: list[gymnasium.Env] = []
        first = self.get_instance(0)
        self.name = first.spec.id if first.spec else type(first.unwrapped).__name__
        self._observation_space, self._action_space = first.observation_space, first.action_space
        self.horizon: int = horizon or (first.spec and first.spec.max_episode_steps) or 0
        if not self.horizon:
            raise InputError(f"{self.name} has no time limit of its own, so give a horizon.")
        if (
            not isinstance(self._action_space, Box | Discrete | MultiDiscrete | MultiBinary)
            or not self._observation_space.is_np_flattenable
        ):
            raise InputError(
                f"{self.name} has the actions {self._action_space} and observations "
                f"{self._observation_space}. "
                "Actions must be a Box or a discrete space, and observations must flatten to a vector."
            )
        self.discrete = not isinstance(self._action_space, Box)
        self.observation_layout = get_layout(self._observation_space)
        self.observation_size = gymnasium.spaces.flatdim(self._observation_space)
        self.action_size = gymnasium.spaces.flatdim(self._action_space)
        # A multi-discrete action is a row of indices, and policies choose among all such rows.
        self.action_labels: np.ndarray | None = None
        if isinstance(self._action_space, MultiDiscrete | MultiBinary):
            counts = np.broadcast_to(getattr(self._action_space, "nvec", 2), self._action_space.shape).ravel()
            self.action_labels = list_joint_actions([range(count) for count in counts])
            self.action_size = len(self.action_labels)
        self._is_flat = isinstance(self._observation_space, Box) and len(self._observation_space.shape) == 1

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_instances": []}

    def get_instance(self, index: int) -> gymnasium.Env:
        while len(self._instances) <= index:
            instance = self._create_instance()
            if self.requested_horizon:
                instance = _remove_time_limits(instance)
            if any(instance.unwrapped is other.unwrapped for other in self._instances):
                raise InputError("The function must make a new environment each time that it is called.")
            self._instances.append(instance)
        return self._instances[index]

    def close(self) -> None:
        while self._instances:
            self._instances.pop().close()

    def flatten(self, observation: Any) -> Any:
        return (
            observation if self._is_flat else gymnasium.spaces.flatten(self._observation_space, observation)
        )

    def unflatten(self, actions: np.ndarray) -> Any:
        """A policy's rows of actions, as the environment takes them."""
        if isinstance(self._action_space, Discrete):
            return (actions.argmax(1) + self._action_space.start).tolist()
        shape = len(actions), *(self._action_space.shape or ())
        if self.action_labels is not None:
            return self.action_labels[actions.argmax(1)].reshape(shape) + getattr(
                self._action_space, "start", 0
            )
        return actions.reshape(shape).copy()

    def _create_instance(self) -> gymnasium.Env:
        if not isinstance(self._source, str | EnvSpec):
            return self._source()
        if isinstance(self._source, EnvSpec) and "mujoco" in str(self._source.entry_point):
            mujoco = import_extra("mujoco", "mujoco")
            # By default, MuJoCo writes its warnings to a file in the working directory.
            if mujoco.get_mju_user_warning() is None:
                mujoco.set_mju_user_warning(_forward_warning)
        try:
            return gymnasium.make(
                self._source, max_episode_steps=self.requested_horizon, disable_env_checker=True
            )
        except (gymnasium.error.Error, ImportError) as error:
            raise InputError(f"{getattr(self._source, 'id', self._source)}: {error}") from error


def _remove_time_limits(environment: gymnasium.Env) -> gymnasium.Env:
    """Return `environment` without its `TimeLimit` wrappers, since the runner applies the horizon."""
    if type(environment) is TimeLimit:
        return _remove_time_limits(environment.env)
    if isinstance(environment, gymnasium.Wrapper):
        environment.env = _remove_time_limits(environment.env)
    return environment


def _forward_warning(message: str) -> None:
    # Deprecations concern Gymnasium's own model files, which the user cannot change.
    if "deprecated" not in message:
        warnings.warn(f"MuJoCo: {message}", RuntimeWarning, stacklevel=1)
