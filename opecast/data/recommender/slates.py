"""Logs whose action is a slate: one action in each of several slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.bandit.columns import Always, Columns, Probabilities
from opecast.data.bandit.log import BanditLog, Target
from opecast.data.bandit.log_parts import share_labels, take_rows
from opecast.data.bandit.models import align_rows, build_model_context, call_model, is_model
from opecast.data.bandit.tables import Source, build_bandit_log
from opecast.data.recommender.roles import read_role_table
from opecast.data.tables import ReadOptions, Table, read_table
from opecast.data.tables.header import quote_value
from opecast.utilities.errors import InputError

MAX_SLOTS = 50
SLOT_COLUMN = "slot"


@dataclass(frozen=True)
class SlateLog:
    """A one-step log for each slot. They share their rows and labels, and only the first holds the context.

    Without `has_slot_rewards`, each holds the slate's reward.
    """

    slots: Sequence[BanditLog]
    has_slot_rewards: bool

    @property
    def totals(self) -> np.ndarray:
        rewards = [slot.rewards for slot in self.slots]
        return np.sum(rewards, axis=0) if self.has_slot_rewards else rewards[0]

    def stack_slots(self, slates: BanditLog) -> BanditLog:
        """Return a row for each slot of each slate, with the context and clusters of `slates`.

        A slot's reward is multiplied by the number of slots, so that the rows' mean is the mean reward of a slate.
        """
        slots, row_count = self.slots, len(slates)
        scale = len(slots) if self.has_slot_rewards else 1
        stacked = take_rows(slates, np.arange(row_count).repeat(len(slots)), slates.name)
        positions = pd.Categorical.from_codes(
            np.tile(np.arange(len(slots)), row_count), [str(index + 1) for index in range(len(slots))]
        )
        column = SLOT_COLUMN if SLOT_COLUMN not in slates.features else f"{SLOT_COLUMN} in the slate"
        bounds = (0.0, 1.0) if all(slot.is_binary for slot in slots) else None
        bounds, is_clustered = slots[0].declared_range or bounds, slates.cluster_codes is not None
        return replace(
            stacked,
            features=stacked.features.assign(**{column: positions}),
            actions=_interleave([slot.actions for slot in slots]),
            rewards=scale * _interleave([slot.rewards for slot in slots]),
            propensities=None
            if slates.propensities is None
            else _interleave([slot.propensities for slot in slots]),
            targets={
                name: _stack_targets([slot.targets[name] for slot in slots]) for name in slots[0].targets
            },
            declared_range=bounds and (scale * bounds[0], scale * bounds[1]),
            cluster=slates.cluster if is_clustered else None,
            cluster_codes=stacked.cluster_codes if is_clustered else np.arange(row_count).repeat(len(slots)),
        )


def _interleave(arrays: Sequence[Any]) -> np.ndarray:
    return np.stack(arrays, 1).reshape(-1, *arrays[0].shape[1:])


def _stack_targets(targets: Sequence[Target]) -> Target:
    width = max(target.actions.shape[1] for target in targets)
    paddings = [((0, 0), (0, width - target.actions.shape[1])) for target in targets]
    return Target(
        _interleave([np.pad(each.actions, pad, "edge") for each, pad in zip(targets, paddings, strict=True)]),
        _interleave([np.pad(each.mass, pad) for each, pad in zip(targets, paddings, strict=True)]),
        _interleave([target.at_logged for target in targets]),
    )


def split_slots(value: Any) -> list[Any]:
    """Return the entries of a list or of text with commas, for one slot each. Any other value is one entry.

    >>> split_slots("s1, s2"), split_slots(Always("a,b")), split_slots(0.5)
    (['s1', 's2'], [Always(action='a'), Always(action='b')], [0.5])
    """
    if isinstance(value, Always):
        return list(map(Always, split_slots(value.action)))
    if isinstance(value, Probabilities):
        return list(map(Probabilities, split_slots(value.prefix)))
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]


def is_slate_action(action: Any, targets: Any) -> bool:
    """Whether `action` names several columns. One column's name can have a comma, so the targets must agree."""
    count = len(split_slots(action))
    specs = targets.values() if isinstance(targets, Mapping) else ()
    return count > 1 and (isinstance(action, list) or any(len(split_slots(spec)) == count for spec in specs))


def read_slate_log(
    source: Source, columns: Columns, actions: Any, rewards: Any, propensities: Any
) -> SlateLog:
    """Read a slate log. `columns` has its other options, and the last three arguments name each slot's columns."""
    actions, rewards, propensities = map(split_slots, (actions, rewards, propensities))
    propensities, count = list(map(_parse_propensity, propensities)), len(actions)
    _check_roles(actions, rewards, propensities)
    named = [*actions, *rewards, *(each for each in propensities if isinstance(each, str))]
    listed = [
        part
        for spec in columns.targets.values()
        if len(parts := split_slots(spec)) == count
        for part in parts
    ]
    roles = [*map(str, named[1:]), *(part for part in listed if isinstance(part, str | Probabilities))]
    columns = replace(columns, action=actions[0], reward=rewards[0])
    specs, columns = columns.targets, replace(columns, targets={})
    table, columns = read_role_table(source, columns, roles)
    resolved = [table.resolve(str(name)) for name in named]
    if repeated := [name for name in resolved if [*resolved, *columns.context].count(name) > 1]:
        raise InputError(f"{table.name}, column {quote_value(repeated[0])}: it is given two roles.")
    targets = {name: _split_target(name, spec, table, columns, count) for name, spec in specs.items()}
    features, logs = _read_feature_table(columns), []
    for index in range(count):
        slot_targets = {name: parts[index] for name, parts in targets.items()}
        slot = replace(
            columns,
            context=columns.context if not index or any(map(is_model, slot_targets.values())) else (),
            action=actions[index],
            reward=rewards[index % len(rewards)],
            propensity=propensities[index % len(propensities)],
            targets=slot_targets,
            action_features=None if features is None else features.rename(columns={"": str(actions[index])}),
        )
        log = build_bandit_log(table, slot)
        if log.observed is not None:
            raise table.build_row_error(
                slot.reward, ~log.observed, "the reward is missing, which slates do not allow"
            )
        logs.append(log)
    used = table.match([role.prefix + "*" if isinstance(role, Probabilities) else role for role in roles])
    auxiliary = logs[0].auxiliary.drop(columns=used, errors="ignore")
    logs[0] = replace(
        logs[0], auxiliary=auxiliary, reward_name=" + ".join(resolved[count : count + len(rewards)])
    )
    return SlateLog(share_labels(logs), has_slot_rewards=len(rewards) > 1)


def _parse_propensity(value: Any) -> Any:
    try:
        return float(Fraction(value)) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        return value


def _check_roles(actions: list[Any], rewards: list[Any], propensities: list[Any]) -> None:
    count = len(actions)
    if count > MAX_SLOTS:
        raise InputError(f"action names {count} slots; the limit is {MAX_SLOTS}.")
    if len(rewards) not in (1, count):
        raise InputError(
            f"reward names {len(rewards)} columns for {count} slots; give one for the slate, or one for each slot."
        )
    if len(propensities) != count and (len(propensities) > 1 or isinstance(propensities[0], str)):
        raise InputError(
            f"propensity has {len(propensities)} entries for {count} slots; give the logger's probability of each "
            "slot's action, as a column for each slot or one number for all."
        )


def _split_target(name: str, spec: Any, table: Table, columns: Columns, count: int) -> list[Any]:
    """Return a one-step target for each slot, from a list of those or from (rows, slots) actions."""
    if is_model(spec):
        spec = call_model(name, spec, build_model_context(table, columns.context))[0]
    elif isinstance(spec, pd.DataFrame):
        spec = align_rows(name, spec, table)
    parts = split_slots(spec)
    if hasattr(spec, "shape") or (len(parts) == len(table) and len(parts) != count):
        parts = list(values.T) if (values := np.asarray(spec)).ndim == 2 else [spec]
    if len(parts) != count:
        raise InputError(
            f"Target {name!r} describes {len(parts)} slot(s), and the log has {count}. Give a column or target for "
            "each slot, or an array of actions with shape (rows, slots)."
        )
    return parts


def _read_feature_table(columns: Columns) -> pd.DataFrame | None:
    """Return the actions' features. The first column holds the actions, and is renamed to the empty string."""
    if columns.action_features is None:
        return None
    options = ReadOptions(columns.decimal, columns.date_order, columns.encoding)
    table = read_table(columns.action_features, options=options)
    features = table.features(table.columns[1:])
    return features.assign(**{"": table.frame.iloc[:, 0].to_numpy()})
