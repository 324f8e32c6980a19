"""`opecast assess` on slates, on dsjson, and on logs that name their loggers or available actions."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from opecast.data.bandit.tables import Source, read_pool
from opecast.data.recommender.dsjson import ROLES, read_dsjson
from opecast.data.recommender.loggers import read_logger_log
from opecast.data.recommender.slates import is_slate_action, read_slate_log
from opecast.report.assess_result import Assessment
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest
from opecast.workflows.settings import split_options

LOGGER_OPTIONS = ("logger", "logger_probs", "available")


def is_recommender_log(source: Source, arguments: Mapping[str, Any]) -> bool:
    """Whether `assess`'s keyword `arguments` describe a log that `assess_recommender_log` must read."""
    is_slate = is_slate_action(arguments["action"], arguments["targets"])
    return is_slate or _is_dsjson(source, arguments) or any(name in arguments for name in LOGGER_OPTIONS)


def _is_dsjson(source: Source, arguments: Mapping[str, Any]) -> bool:
    """Only dsjson files need no column names."""
    items = source if isinstance(source, list | tuple) else [source]
    is_file = all(isinstance(item, str | os.PathLike) or hasattr(item, "readline") for item in items)
    return is_file and bool(items) and not arguments["action"] and not arguments["reward"]


def assess_recommender_log(source: Source, arguments: Mapping[str, Any], pool: Source | None) -> Assessment:
    options = {name: value for name, value in arguments.items() if name not in LOGGER_OPTIONS}
    named = {name: str(arguments[name]) for name in LOGGER_OPTIONS if arguments.get(name) is not None}
    if is_slate_action(options["action"], options["targets"]):
        _refuse_options({**named, "pool": pool}, "slates")
        return _assess_slates(source, options)
    if _is_dsjson(source, options):
        refused = {name: arguments.get(name) for name in ("available", "propensity", "action_features")}
        _refuse_options({**refused, "pool": pool}, "dsjson")
        columns, settings, run_options = split_options(options | ROLES)
        log = read_dsjson(source, columns, **named)
    else:
        columns, settings, run_options = split_options(options)
        log = read_logger_log(source, columns, **named)
    unlabelled = None if pool is None else read_pool(pool, columns, log)

    from opecast.workflows.assess.pipeline import run_assessment

    return run_assessment(log, unlabelled, columns.settings() | named, settings, run_options)


def _refuse_options(options: Mapping[str, Any], kind: str) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise InputError(f"--{name.replace('_', '-')} ({name}= in Python) does not apply to {kind}.")


def _assess_slates(source: Source, options: dict[str, Any]) -> Assessment:
    roles = {role: options.pop(role, None) for role in ("action", "reward", "propensity")}
    if not roles["reward"]:
        raise InputError("Name the log's reward column, or one for each slot, with `reward`.")
    columns, settings, run_options = split_options(options | {"action": "action", "reward": "reward"})
    columns.refuse_options(["continuous", "cost", "episode"], "to slates")
    slates = read_slate_log(source, columns, *roles.values())
    digest = compute_digest([slot.compute_digests() for slot in slates.slots[1:]])

    from opecast.workflows.assess.pipeline import run_assessment
    from opecast.workflows.assess.slates import assess_slate_log

    stored = columns.settings() | roles | {"the data in the later slots": digest}
    return run_assessment(
        slates.slots[0], None, stored, settings, run_options, partial(assess_slate_log, slates)
    )
