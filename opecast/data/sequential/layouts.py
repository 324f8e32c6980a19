"""Converting other libraries' array names and per-episode layouts to D4RL's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from opecast.policies.spaces import flatten_observations
from opecast.utilities.errors import InputError

# Each standard name and its aliases, in order of precedence.
_ALIASES = {
    "observations": ("obs", "observation"),
    "next_observations": ("next_obs", "next_observation"),
    "actions": ("acts", "action"),
    "rewards": ("rews", "reward"),
    "terminals": ("terminations", "terminated"),
    "timeouts": ("truncations", "truncated"),
    "dones": ("done", "terminal"),  # the end of an episode, for either reason
    "episode_terminals": (),  # d3rlpy 1.x: the last row of each episode
    "discrete_action": (),  # d3rlpy 1.x
    "indices": (),  # imitation: the first step of each episode after the first
    "infos/action_log_probs": ("action_log_probs",),
    "metadata/action_count": ("action_count",),
}
ARRAY_NAMES = tuple(name for standard, aliases in _ALIASES.items() for name in (standard, *aliases))
_OBSERVATION_KEYS = ("observations", "next_observations")
# d3rlpy 2.x stores one array for each field and episode, and one for each part of a tuple observation.
_EPISODE_ARRAY = re.compile(r"(observations|actions|rewards|terminated)_(\d+)(?:_(\d+))?")


def is_log_array(name: str) -> bool:
    """Whether an entry of a file is one of the arrays, or a part of a dict observation."""
    group = name.partition("/")[0]
    is_part = any(group in (key, *_ALIASES[key]) for key in _OBSERVATION_KEYS)
    return name in ARRAY_NAMES or is_part or bool(_EPISODE_ARRAY.fullmatch(name))


def standardize_arrays(source: Any) -> dict[str, Any]:
    """Return the arrays of a mapping, or the attributes of an object, under their standard names.

    Observations are flattened, and their original layout is under the key `observation_layout`.
    """
    if not isinstance(source, Mapping):
        source = {name: getattr(source, name, None) for name in ARRAY_NAMES}
    arrays = {"observation_layout": source.get("observation_layout"), "has_next": source.get("has_next")}
    for standard, aliases in _ALIASES.items():
        candidates = (_get_array(source, name) for name in (standard, *aliases))
        arrays[standard] = next((values for values in candidates if values is not None), None)
    for key in _OBSERVATION_KEYS:
        if arrays[key] is not None:
            try:
                arrays[key], layout = flatten_observations(arrays[key])
            except (TypeError, ValueError, KeyError) as error:
                raise InputError(f"{key!r} is not an array with a row per step ({error})") from error
            if isinstance(layout, dict) or len(layout) > 1:
                arrays["observation_layout"] = layout
    return {key: values for key, values in arrays.items() if values is not None}


def _get_array(source: Mapping[str, Any], name: str) -> Any:
    """Return `source[name]`, or a nested dict of the entries `name/...`, or None."""
    if name in source:
        return source[name]
    parts = {key[len(name) + 1 :]: source[key] for key in source if str(key).startswith(f"{name}/")}
    return {key: _get_array(parts, key) for key in {part.partition("/")[0] for part in parts}} or None


def split_stored_episodes(source: Mapping[str, Any]) -> list[dict] | None:
    """Return the episodes of a d3rlpy 2.x dump or of imitation's .npz layout, or None for any other layout."""
    if "rewards_0" in source:
        episodes: dict[int, dict] = defaultdict(dict)
        for name, values in source.items():
            if (match := _EPISODE_ARRAY.fullmatch(name)) and match[3]:
                episodes[int(match[2])].setdefault(match[1], {})[int(match[3])] = values
            elif match:
                episodes[int(match[2])][match[1]] = values
        return [episodes[index] for index in sorted(episodes)]
    if all(name in source for name in ("indices", "obs", "acts", "rews", "terminal")):
        starts = np.asarray(source["indices"], int)
        fields = {
            "obs": np.split(source["obs"], starts + np.arange(1, len(starts) + 1)),
            **{name: np.split(source[name], starts) for name in ("acts", "rews")},
            "terminal": source["terminal"],
        }
        return [dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    return None


def join_episodes(episodes: Iterable[Any]) -> dict[str, Any]:
    """Concatenate episodes. An episode's `observations` may have one row more than `rewards`: its last state."""
    parts: list[dict[str, np.ndarray]] = []
    metadata: dict[str, Any] = {}
    for index, source in enumerate(episodes):
        episode = standardize_arrays(source)
        if missing := [key for key in ("observations", "actions", "rewards") if key not in episode]:
            raise InputError(f"episode {index} has no {missing[0]!r}")
        metadata |= {
            key: episode.pop(key) for key in ("observation_layout", "metadata/action_count") if key in episode
        }
        step_count, observations = len(episode["rewards"]), episode["observations"]
        is_last = np.arange(step_count) == step_count - 1
        episode |= {"episode_terminals": is_last, "has_next": np.ones(step_count, bool)}
        if len(observations) == step_count + 1:
            episode |= {"observations": observations[:-1], "next_observations": observations[1:]}
        elif "next_observations" not in episode:
            episode |= {
                "next_observations": np.vstack([observations[1:], observations[-1:]]),
                "has_next": ~is_last,
            }
        flag_key = "dones" if "dones" in episode and "terminals" not in episode else "terminals"
        if np.ndim(flag := episode.get(flag_key, False)) == 0:
            episode[flag_key] = is_last & bool(flag)
        episode.setdefault("timeouts", np.zeros(step_count, bool))
        for key, values in episode.items():
            if np.shape(values)[:1] != (step_count,):
                raise InputError(
                    f"episode {index} has {step_count:,} rewards, but its {key!r} has the shape {np.shape(values)}"
                )
        if parts and (different := sorted(episode.keys() ^ parts[0].keys())):
            raise InputError(f"only one of the episodes 0 and {index} has {different[0]!r}")
        parts.append(episode)
    if not parts:
        raise InputError("there are no episodes")
    return {key: np.concatenate([episode[key] for episode in parts]) for key in parts[0]} | metadata
