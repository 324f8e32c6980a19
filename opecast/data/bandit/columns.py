"""The roles of a log's columns, and the target policies. It imports no pandas, since `--help` is built from it."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opecast.data.bandit.objective import DEFAULT_LEVEL, parse_costs
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_choice, check_number

MAX_TARGETS = 200
# run.json always has the first group. It has the second only where set, so that older runs still resume.
_STORED_FIELDS = ("action", "reward", "propensity", "continuous", "reward_range")
DECISION_FIELDS = ("baseline", "lower_is_better", "level", "cost", "weights", "by")
EPISODE_FIELDS = ("episode", "step", "terminal", "discount", "horizon")
_OPTIONAL_FIELDS = (
    *("cluster", "time", "categorical", "success", "decimal", "date_order", "encoding", "sheet"),
    *DECISION_FIELDS,
    *EPISODE_FIELDS,
)


@dataclass(frozen=True)
class Always:
    """The policy that takes `action` in every context."""

    action: Any


@dataclass(frozen=True)
class Probabilities:
    """The policy whose probability of each action is in the column named `prefix` + the action."""

    prefix: str


def define_option(default: Any, metavar: str | None, description: str) -> Any:
    """Define a dataclass field that is also a command-line flag."""
    return field(default=default, metadata={"metavar": metavar, "help": description})


@dataclass(frozen=True)
class Columns:
    """The arguments of `opecast.assess` that describe the log and its targets."""

    context: Sequence[str] = define_option(
        (), "A,B,'X*'", "what was known before each decision; '*' is all the rest"
    )
    action: str = define_option("", "COL", "what the logger did")
    reward: str = define_option("", "COL", "the outcome; blank where it is not known")
    propensity: str | float | None = define_option(
        None, "COL|NUMBER", "the logger's probability of its action; else fitted"
    )
    targets: Mapping[str, Any] = field(default_factory=dict)
    continuous: bool = define_option(False, None, "actions are quantities, such as doses")
    reward_range: tuple[float, float] | None = define_option(
        None, "LO,HI", "the minimum and maximum possible reward"
    )
    action_features: Any = define_option(None, "FILE", "a table with a row of features for each action")
    cluster: str | None = define_option(
        None, "COL|none", "the unit with dependent rows, such as a user; else detected"
    )
    time: str | None = define_option(None, "COL", "the date of each decision")
    episode: str | None = define_option(None, "COL", "the id of a sequence of decisions, such as a patient")
    step: str | None = define_option(None, "COL", "the order of an episode's rows; else detected")
    terminal: str | None = define_option(None, "COL", "true where an episode ended; others were cut off")
    discount: float | None = define_option(None, "G", "the weight of the next step's reward; else 1")
    horizon: int | None = define_option(None, "T", "the number of steps to count; else all")
    categorical: Sequence[str] = define_option((), "A,B", "columns whose numbers are codes, not quantities")
    success: Any = define_option(None, "LABEL", "for a reward of labels, the one that counts as 1")
    decimal: str | None = define_option(None, ".|,", "the decimal mark; else inferred")
    date_order: str | None = define_option(None, "dmy|mdy", "the order of day and month; else inferred")
    encoding: str | None = define_option(None, "NAME", "the text encoding; else detected")
    sheet: str | None = define_option(None, "NAME", "the one sheet to read from a workbook")
    baseline: str | None = define_option(None, "TARGET", "the target to beat; else the logging policy")
    lower_is_better: bool = define_option(False, None, "the reward is a loss, such as churn")
    level: float = define_option(DEFAULT_LEVEL, "LEVEL", "the confidence level of the intervals")
    cost: Any = define_option(None, "ACTION=C", "an action's cost, in the reward's unit; can be repeated")
    weights: str | None = define_option(None, "COL", "each row's sampling weight")
    by: str | None = define_option(None, "COL", "also give the values in each segment of this column")

    def __post_init__(self) -> None:
        for role in ("context", "categorical"):
            names = getattr(self, role)
            names = names.split(",") if isinstance(names, str) else () if names is None else names
            object.__setattr__(self, role, [str(name) for name in names if str(name).strip()])
        for role in ("action", "reward", "cluster", "time", "weights", "by", "episode", "step", "terminal"):
            name = getattr(self, role)
            if hasattr(name, "__len__") and not isinstance(name, str | tuple):
                raise InputError(f"{role} is of type {type(name).__name__}; give the name of one column.")
            if name in (None, "") and role in ("action", "reward"):
                raise InputError(f"Name the log's {role} column with --{role} (`{role}` in Python).")
            object.__setattr__(self, role, None if name is None else str(name))
        for role, choices in (("decimal", (".", ",")), ("date_order", ("dmy", "mdy"))):
            if getattr(self, role) is not None:
                check_choice(role, getattr(self, role), choices)
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"encoding is {self.encoding!r}; give a name such as utf-8 or cp1252.") from None
        if not isinstance(self.targets, Mapping):
            raise InputError(
                "targets must map each policy's name to its definition, as in {'new': 'column'}."
            )
        if len(self.targets) > MAX_TARGETS:
            raise InputError(f"There are {len(self.targets)} targets; the limit is {MAX_TARGETS}.")
        check_number("level", self.level, 0.5, 0.9999)
        if self.lower_is_better not in (True, False):
            raise InputError(f"lower_is_better is {self.lower_is_better!r}; give True or False.")
        object.__setattr__(self, "cost", parse_costs(self.cost) or None)
        baseline = self.baseline.action if isinstance(self.baseline, Always) else self.baseline
        object.__setattr__(self, "baseline", None if baseline is None else str(baseline))
        if self.episode is None:
            self.refuse_options(EPISODE_FIELDS, "without episodes. Name their id column with --episode")
        if self.continuous:
            self.refuse_options(["cost"], "to continuous actions. Subtract their cost from the reward column")

    def list_set_options(self, names: Sequence[str]) -> list[str]:
        """Return those of the fields `names` that do not have their default."""
        return [name for name in names if getattr(self, name) not in (getattr(Columns, name), [])]

    def refuse_options(self, names: Sequence[str], scope: str) -> None:
        """Raise an InputError if any of the fields `names` is set. `scope` completes "... does not apply"."""
        for name in self.list_set_options(names):
            raise InputError(f"--{name.replace('_', '-')} ({name}= in Python) does not apply {scope}.")

    @property
    def outcome_columns(self) -> list[str]:
        return [self.action, self.reward, *([self.propensity] if isinstance(self.propensity, str) else [])]

    @property
    def cluster_columns(self) -> list[str]:
        return [] if self.cluster is None or self.cluster == "none" else [self.cluster]

    def settings(self) -> dict[str, Any]:
        """Return the entries of run.json. Targets and action features are fingerprinted with the data instead."""
        stored = {
            name: getattr(self, name) for name in (*_STORED_FIELDS, *self.list_set_options(_OPTIONAL_FIELDS))
        }
        return {"context": list(self.context), "targets": list(self.targets), **stored}


def list_target_columns(targets: Mapping[str, Any]) -> list[str]:
    """Return the columns and globs that the targets read from the table."""
    specs = (spec.prefix + "*" if isinstance(spec, Probabilities) else spec for spec in targets.values())
    return [spec for spec in specs if isinstance(spec, str)]


def build_named_targets(
    target: Sequence[str], target_probs: Sequence[str], always: Sequence[Any]
) -> dict[str, Any]:
    """Return the targets that the command line states, each named by its column, prefix or action."""
    names = [*target, *target_probs, *map(str, always)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two targets are both named {repeated[0]!r}.")
    return dict(zip(names, [*target, *map(Probabilities, target_probs), *map(Always, always)], strict=True))
