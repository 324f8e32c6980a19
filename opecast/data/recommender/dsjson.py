"""Vowpal Wabbit's decision-service logs (dsjson): one decision a line, each with its own candidate actions."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from opecast.data.bandit.columns import Always, Columns
from opecast.data.bandit.log import MAX_ACTIONS, BanditLog, require_rows
from opecast.data.bandit.models import call_model, is_model
from opecast.data.bandit.tables import Source
from opecast.data.recommender.loggers import read_logger_log
from opecast.data.tables import read_table
from opecast.data.tables.encoding import FeatureEncoder
from opecast.data.tables.files import Unpacker, convert_errors
from opecast.data.tables.limits import MAX_CELLS, MAX_JSON_BYTES, check_limit
from opecast.utilities.errors import InputError

# The names start with an underscore, as no feature's does.
ROLES = {"action": "_action", "reward": "_reward", "propensity": "_label_probability"}
MAX_CONTEXT_FEATURES, MAX_CANDIDATE_FEATURES = 200, 32
MAX_CANDIDATE_CELLS = 50_000_000


class Decision(NamedTuple):
    """`fields` has the line's top-level values, and `chosen` is an index into `candidates`."""

    location: str
    fields: dict[str, Any]
    context: dict[str, Any]
    candidates: list[dict[str, Any]]
    chosen: int


def read_dsjson(source: Source, columns: Columns, **logger_options: Any) -> BanditLog:
    """Read dsjson files as a log whose reward is minus the cost. `columns` has the roles in `ROLES`."""
    columns.refuse_options(["lower_is_better", "success"], "to dsjson, whose costs are turned into rewards")
    name, decisions = _read_decisions(source)
    require_rows(name, len(decisions))
    contexts = _build_frame([decision.context for decision in decisions], MAX_CONTEXT_FEATURES)
    fields = pd.DataFrame([decision.fields for decision in decisions]).drop(
        columns=list(contexts), errors="ignore"
    )
    identifiers = _list_identifiers(decisions)
    names = identifiers or [list(map(str, range(len(decision.candidates)))) for decision in decisions]
    actions = [row[decision.chosen] for row, decision in zip(names, decisions, strict=True)]
    frame = pd.concat([contexts, fields], axis=1).assign(_action=actions, _available=names)
    frame.index = pd.Index([decision.location for decision in decisions])
    candidates = [candidate for decision in decisions for candidate in decision.candidates]
    columns = replace(
        columns,
        context=list(contexts) if columns.context in ([], ["*"]) else columns.context,
        categorical=[
            *columns.categorical,
            *(key for key in contexts if contexts[key].dtype.kind == "O"),
            "_action",
        ],
        targets={key: _name_actions(key, spec, names, contexts) for key, spec in columns.targets.items()},
    )
    log = read_logger_log(frame, columns, available="_available", name=name, **logger_options)
    log = replace(log, reward_name="reward (minus the cost)")
    if identifiers:
        # An action is described by the features that it first had.
        first = dict(zip([key for row in identifiers for key in row][::-1], candidates[::-1], strict=True))
        features = _parse_features([first.get(label, {}) for label in log.labels or ()])
        return replace(log, action_features=features if features.shape[1] else None)
    return _add_candidates(log, decisions, candidates)


def _read_decisions(source: Source) -> tuple[str, list[Decision]]:
    decisions, size = list[Decision](), 0
    with TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        files = list(Unpacker(Path(directory)).iterate_files(source))
        for file in files:
            check_limit(file.name, size := size + file.path.stat().st_size, MAX_JSON_BYTES, "bytes of JSON")
            with file.path.open("rb") as stream:
                if not re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', stream.read(4096)):
                    raise _build_role_error(file.name)
            with convert_errors(file.name), file.path.open(encoding="utf-8-sig") as lines:
                for number, line in enumerate(lines, 1):
                    location = f"{number} of {file.name}" if len(files) > 1 else str(number)
                    decisions += (
                        _parse_line(line, f"{file.name}, line {number}", location) if line.strip() else ()
                    )
    return files[0].name + (f" and {len(files) - 1:,} more" if len(files) > 1 else ""), decisions


def _build_role_error(name: str) -> InputError:
    return InputError(
        f"Name the log's action and reward columns with `action` and `reward`: {name} is not dsjson."
    )


def _parse_line(line: str, name: str, location: str) -> Iterator[Decision]:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"{name}: invalid JSON ({error.msg}).") from error
    if "_outcomes" in record or "_label_ca" in record:
        raise InputError(
            f"{name}: dsjson with slots or continuous actions cannot be read. Give it as a table."
        )
    # These lines are rewards that arrived after their decision was written, and decisions that were never shown.
    if "RewardValue" in record or record.get("_skipLearn"):
        return
    if "_label_cost" not in record and "c" not in record:
        raise _build_role_error(name)
    for key in ("_label_cost", "_label_probability", "_labelIndex"):
        if not isinstance(record.get(key), int | float):
            raise InputError(f"{name}: {key} is {record.get(key)!r}; it must be a number.")
    if record.get("pdrop"):
        raise InputError(
            f"{name}: pdrop says that some decisions were dropped. Give a table, with --weights."
        )
    context = record.get("c") or {}
    candidates = context.get("_multi") or [{}] * len(record.get("a", ()))
    if record["_labelIndex"] not in range(len(candidates)):
        raise InputError(
            f"{name}: _labelIndex is {record['_labelIndex']}, and there are {len(candidates)} candidates."
        )
    fields = {key: value for key, value in record.items() if isinstance(value, str | int | float)}
    yield Decision(
        location,
        {key: value for key, value in fields.items() if not re.search("label(?!_probability)", key)}
        | {"_reward": 0.0 - record["_label_cost"]},
        dict(_flatten_features(context)),
        [{"_tag": candidate.get("_tag"), **dict(_flatten_features(candidate))} for candidate in candidates],
        int(record["_labelIndex"]),
    )


def _flatten_features(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield features as `namespace.name`. A list holds either more namespaces or a vector.

    >>> dict(_flatten_features({"_id": 1, "j": [{"kind": "tea"}, {"size": [2, 3]}]}))
    {'j.kind': 'tea', 'j.size.0': 2, 'j.size.1': 3}
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from () if key.startswith("_") else _flatten_features(item, f"{prefix}{key}.")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten_features(item, prefix if isinstance(item, dict) else f"{prefix}{index}.")
    elif value is not None:
        yield prefix[:-1], value


def _build_frame(records: Sequence[Mapping[str, Any]], max_count: int) -> pd.DataFrame:
    """Return the `max_count` commonest features."""
    counts = Counter(key for record in records for key in record if key != "_tag")
    columns = {key: [record.get(key) for record in records] for key, _ in counts.most_common(max_count)}
    return pd.DataFrame(columns, index=range(len(records)))


def _parse_features(records: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    frame = _build_frame(records, MAX_CANDIDATE_FEATURES)
    if not frame.shape[1]:
        return frame
    table = read_table(frame, name="the candidates")
    return table.features(table.columns, [key for key in table.columns if table.frame[key].dtype.kind == "O"])


def _list_identifiers(decisions: Sequence[Decision]) -> list[list[str]] | None:
    """Return the candidates' `_tag`, or else the first text feature that identifies them. None if they rarely recur."""
    for key in (
        key for key, value in decisions[0].candidates[0].items() if key == "_tag" or isinstance(value, str)
    ):
        rows = [[candidate.get(key) for candidate in decision.candidates] for decision in decisions]
        if all(None not in row and len(set(row)) == len(row) for row in rows):
            chosen = {row[decision.chosen] for row, decision in zip(rows, decisions, strict=True)}
            is_recurring = len(chosen) <= min(MAX_ACTIONS, max(15, len(rows) / 2))
            return [list(map(str, row)) for row in rows] if is_recurring else None
    return None


def _name_actions(name: str, spec: Any, names: list[list[str]], contexts: pd.DataFrame) -> Any:
    """Translate a target that gives indices into each row's candidates, or a probability for each index."""
    labels = pd.Index(list(dict.fromkeys(key for row in names for key in row)))
    if isinstance(spec, Always):
        is_index = str(spec.action).isdigit() and str(spec.action) not in labels
        values = np.full(len(names), int(spec.action)) if is_index else None
    elif is_model(spec):
        values, classes = call_model(name, spec, contexts)
        if np.ndim(values) == 2 and classes is not None and list(classes) != list(range(len(classes))):
            return pd.DataFrame(values, columns=classes)
    else:
        values = spec if np.ndim(spec) else None
    if values is None:
        return spec
    if isinstance(values, pd.DataFrame) and not isinstance(values.columns, pd.RangeIndex):
        return values
    array, counts = np.asarray(values), np.array(list(map(len, names)))
    if len(array) != len(names) or array.dtype.kind not in "iuf":
        return array
    if array.ndim == 1:
        if (is_invalid := ~((array >= 0) & (array < counts) & (array % 1 == 0))).any():
            raise InputError(
                f"Target {name!r} gives {array[is_invalid][0]:g} for a decision with {counts[is_invalid][0]} "
                "candidates. A number is an index into them, from 0; give identifiers as text."
            )
        return np.array([row[int(index)] for row, index in zip(names, array, strict=True)], object)
    if array.shape[1] != counts.max():
        raise InputError(
            f"Target {name!r} has {array.shape[1]} columns, for up to {counts.max()} candidates."
        )
    check_limit(f"Target {name!r}", len(names) * len(labels), MAX_CELLS // 8, "pairs of a row and an action")
    probabilities, (rows, indices) = (
        np.zeros((len(names), len(labels))),
        np.nonzero(np.arange(counts.max()) < counts[:, None]),
    )
    probabilities[rows, labels.get_indexer([key for row in names for key in row])] = array[rows, indices]
    return pd.DataFrame(probabilities, columns=labels)


def _add_candidates(
    log: BanditLog, decisions: Sequence[Decision], candidates: list[dict[str, Any]]
) -> BanditLog:
    """Give the reward model each row's own features of the actions, which are indices into its candidates."""
    features, labels = _parse_features(candidates), log.labels or ()
    encoded = FeatureEncoder.fit([features]).transform(features)[
        :, : MAX_CANDIDATE_CELLS // (len(log) * len(labels))
    ]
    if not encoded.shape[1]:
        return log
    counts = np.array([len(decision.candidates) for decision in decisions])
    indices = np.array([int(label) if label.isdigit() else 0 for label in labels])
    rows = (counts.cumsum() - counts)[:, None] + np.minimum(indices, counts[:, None] - 1)
    return replace(log, candidates=encoded[rows])
