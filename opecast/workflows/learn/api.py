"""`opecast learn`: the best policy that a log supports, and its value on rows that did not choose it."""

from collections.abc import Mapping, Sequence
from typing import Any

from opecast.data.bandit.columns import Always
from opecast.data.bandit.policy_actions import (
    add_control_baseline,
    read_action_values,
    select_candidates,
    select_control,
)
from opecast.data.bandit.tables import Source, build_bandit_log, read_log_table
from opecast.estimation.learning.records import TARGET_NAME, Constraints
from opecast.report.learn_result import Learning
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_integer, check_number
from opecast.workflows.settings import split_options

MAX_DEPTH = 6


def learn(
    log: Source,
    *,
    context: Sequence[str] = (),
    action: str = "",
    reward: str = "",
    depth: int | None = None,
    budget: float | None = None,
    control: Any = None,
    targets: Mapping[str, Any] | None = None,
    **options: Any,
) -> Learning:
    """Learn a policy from logged decisions, and estimate its value. `result.policy(frame)` returns its actions.

    The other arguments are those of `opecast.assess`, except `pool`.

    Args:
        depth: Learn a decision tree with at most this many levels, in place of a flexible policy.
        budget: The largest fraction of the rows that may get another action than `control`.
        control: The action that a budget does not count. By default it is inferred from the baseline, the actions'
            labels, their costs or their frequencies.
        targets: Other policies to value beside the learned one, which is named "learned".

    Raises:
        InputError: The data or a setting cannot be used. It is raised before any training.
    """
    if depth is not None:
        check_integer("depth", depth, maximum=MAX_DEPTH)
    if budget is not None:
        check_number("budget", budget, 0, 1, exclude_minimum=True)
    elif control is not None:
        raise InputError("--control (control= in Python) does not apply without --budget.")
    if not isinstance(targets := {} if targets is None else targets, Mapping) or TARGET_NAME in targets:
        raise InputError(f"targets must map names other than {TARGET_NAME!r} to policies.")
    # The logged actions stand in for the policy until it is learned.
    roles = {
        "context": context,
        "action": action,
        "reward": reward,
        "targets": {TARGET_NAME: str(action), **targets},
    }
    columns, settings, run_options = split_options(roles | options)
    columns.refuse_options(
        ["continuous"], "to learn, which chooses among discrete actions. Group the doses first"
    )
    table, expanded = read_log_table(log, columns)
    checked = build_bandit_log(table, expanded)
    candidates = select_candidates(checked)
    constraints = Constraints(depth and int(depth))
    if budget is not None:
        index = select_control(
            checked, candidates, control.action if isinstance(control, Always) else control
        )
        constraints = Constraints(constraints.depth, float(budget), index)
        checked = add_control_baseline(checked, int(candidates[index]), float(budget))

    from opecast.workflows.learn.pipeline import run_learning

    values = read_action_values(table, columns.action, checked, candidates)
    return run_learning(checked, candidates, values, constraints, columns, settings, run_options)
