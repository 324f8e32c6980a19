"""`opecast assess`: what each target policy is worth, how sure that is, and where the data is weak."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from opecast.data.bandit.columns import DECISION_FIELDS
from opecast.data.bandit.obp_feedback import read_bandit_feedback
from opecast.data.bandit.tables import Source, build_objective, read_bandit_log, read_pool
from opecast.report.assess_result import Assessment
from opecast.utilities.errors import InputError
from opecast.workflows.assess.episodes import assess_episodes
from opecast.workflows.assess.recommender import assess_recommender_log, is_recommender_log
from opecast.workflows.assess.streaming import assess_streamed_log
from opecast.workflows.settings import split_options


def assess(
    log: Source | Mapping[str, Any] | None = None,
    action_dist: Any = None,
    *,
    context: Sequence[str] = (),
    action: Any = "",
    reward: Any = "",
    targets: Mapping[str, Any] | None = None,
    pool: Source | None = None,
    bandit_feedback: Mapping[str, Any] | None = None,
    **options: Any,
) -> Assessment:
    """Estimate the value of target policies from logged decisions.

    Args:
        log: A path, glob, directory or file object, or a list of these; a DataFrame, a dict of columns or an Arrow
            table; or obp's `bandit_feedback` (which may also be passed by that name).
        action_dist: With `bandit_feedback`, the target's probabilities, or a dict of several.
        context: The columns known before each decision. Globs are allowed; "*" is every column with no other role.
        action: The column of logged actions. For slates it is a list with a column for each slot, as are
            `propensity`, each target and optionally `reward`. A dsjson log needs none of these names.
        reward: The column of rewards. Missing ones are reweighted for.
        propensity: The column with the logger's probability of each logged action, or one number. Fitted if None.
        targets: Each policy by name: a column, `Always(action)`, a DataFrame of probabilities with a column per
            action, a fitted scikit-learn model, or a callable on the context columns.
        continuous: Whether actions are quantities. Propensities are then densities.
        reward_range: The minimum and maximum possible reward.
        action_features: A table with the action column and a row of features for each action.
        cluster: The column of the unit whose rows are dependent, such as a user, or "none". Detected if None.
        time: The column that dates each decision. Detected if None.
        episode, step, terminal, discount, horizon: For sequences of decisions, whose value is an episode's
            return. See docs/episodes.md.
        categorical: Columns whose numbers are codes, not quantities.
        success: For a reward of labels, the label that counts as 1.
        decimal, date_order, encoding, sheet: How to read a file that is ambiguous. See docs/tables.md.
        baseline: The name of the target that the others must beat. The logging policy if None.
        lower_is_better: Whether the reward is a loss. Every number keeps the reward's own sign.
        level: The confidence level of every interval.
        cost: The cost of each action that has one, in the reward's unit, as in {"email": 0.05}.
        weights: The column of sampling weights.
        by: A column known before the decision, in each segment of which the values are also given.
        logger, logger_probs, available: Each row's logging policy, the prefix of the columns with every logger's
            propensity, and each row's available actions. See docs/recommenders.md.
        pool: Contexts without outcomes, to be ranked by how much collecting them would help.
        reward_model: A scikit-learn estimator to cross-fit for the mean reward.
        members: Networks in the ensemble, a multiple of 5.
        components: Gaussians in each member's mixture.
        max_steps: The maximum number of training steps.
        out: The directory for the report, summary, rows and checkpoints. Repeating a call resumes it.

    Raises:
        InputError: The data or a setting cannot be used. It is raised before any training.
    """
    source = bandit_feedback if log is None else log
    if source is None:
        raise InputError("Give the log: a table, a file, or obp's bandit_feedback.")
    if targets is None and action_dist is not None:
        targets = action_dist if isinstance(action_dist, Mapping) else {"action_dist": action_dist}
    elif action_dist is not None:
        raise InputError("Give either action_dist or targets. An action_dist can be one of the targets.")
    arguments = {"context": context, "action": action, "reward": reward, "targets": targets, **options}
    if is_recommender_log(source, arguments):
        return assess_recommender_log(source, arguments, pool)
    is_feedback = log is None or (isinstance(log, Mapping) and ("n_actions" in log or not (action or reward)))
    roles = {"action": "action", "reward": "reward"} if is_feedback else {"action": action, "reward": reward}
    columns, settings, run_options = split_options(
        {"context": context, "targets": targets, **roles, **options}
    )
    if columns.episode is not None:
        if is_feedback or pool is not None:
            raise InputError("episode needs the log as a table, and does not work with pool.")
        return assess_episodes(source, columns, settings, run_options)
    if (
        not is_feedback
        and pool is None
        and (result := assess_streamed_log(source, columns, settings, run_options))
    ):
        return result
    if is_feedback:
        if pool is not None or columns.cluster_columns or columns.time or columns.categorical:
            raise InputError(
                "pool, cluster, time and categorical need named columns: give the log as a table."
            )
        columns.refuse_options(["weights", "by"], "to bandit_feedback, which has no named columns")
        checked = read_bandit_feedback(source, columns.targets, columns.reward_range, columns.continuous)
        objective = build_objective(columns, checked.labels or ())
        checked, unlabelled = replace(checked, cluster=columns.cluster, objective=objective), None
        stored = ["reward_range", *columns.list_set_options(DECISION_FIELDS)]
        column_settings = {name: getattr(columns, name) for name in stored}
    else:
        checked = read_bandit_log(source, columns)
        unlabelled = None if pool is None else read_pool(pool, columns, checked)
        column_settings = columns.settings()

    from opecast.workflows.assess.pipeline import run_assessment

    return run_assessment(checked, unlabelled, column_settings, settings, run_options)
