"""`opecast rank`: order policies from logged trajectories, with no simulator and no true returns."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opecast.data.bandit.columns import Columns
from opecast.data.sequential.return_settings import check_return_settings
from opecast.data.sequential.sources import read_trajectories
from opecast.policies.sources import find_policies
from opecast.runs.options import RunOptions
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_choice, check_number

if TYPE_CHECKING:
    from opecast.report.rank import Ranking

SCORINGS = ("mean", "aggregate")
MAX_EFFORT = 100
# The fields of `Columns` that describe a table of episodes, besides `episode`, `discount` and `horizon`.
COLUMN_OPTIONS = (
    "context", "action", "reward", "propensity", "continuous", "reward_range", "step", "terminal", "cluster", "time",
    "categorical", "success", "decimal", "date_order", "encoding", "sheet",
)  # fmt: skip


@use_default_float32()
def rank(
    trajectories: Any,
    policies: Any = None,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    truth: Any = None,
    deployed: Any = None,
    estimates: Any = None,
    votes: Any = None,
    ranker: str | os.PathLike | None = None,
    scoring: str = "mean",
    effort: float = 1.0,
    episode: str | None = None,
    **keywords: Any,
) -> "Ranking":
    """Rank `policies` by their expected return, and say how far the order can be trusted.

    Args:
        trajectories: An HDF5 or .npz file, a D4RL or Minari id, or a dict of arrays in D4RL's layout.
            With `episode`, a table with a row for each step.
        policies: Files and directories, or a mapping from names to files, torch modules or callables.
        discount: The discount of the return. By default, 1.
        horizon: The steps in the return. By default, the log's time limit, or no limit if discounted.
        truth: True returns that only score the result: a table with the columns policy and return, or a mapping.
        deployed: True returns, in the same form, that refine the estimates of the other policies.
        estimates: Your own workers: a table with the columns worker, policy and estimate, or a nested mapping.
        votes: Your own workers' pairwise votes: a table with the columns worker, policy_a, policy_b and label.
        ranker: The directory of an earlier `rank` or `train.py` run, or a PolicyRanker's checkpoint. It ranks
            these policies with no training.
        scoring: `mean` win probability, or `aggregate` by Luce spectral ranking.
        effort: Scales all training and the number of rollouts.
        episode: The table's column of episode ids. `context`, `action`, `reward`, `step`, `targets` and the other
            column keywords are then those of `assess`, and a policy may also be any target that `assess` takes.
        out: A directory for the report, summary and checkpoints. Repeating a call resumes it.
        seed: Seed of all randomness.
        accelerator: `auto`, `cpu` or `gpu`.
        devices: GPUs, or CPU processes, on each machine.
        precision: As in Lightning. By default `bf16-mixed` where the hardware has it, else `32-true`.
        wandb: A W&B project to track the run in.
    """
    column_options = {name: keywords.pop(name) for name in (*COLUMN_OPTIONS, "targets") if name in keywords}
    options = RunOptions(**keywords)
    if column_options and episode is None:
        raise InputError(
            f"{', '.join(column_options)}: these describe a table. Name its column of episode ids with --episode."
        )
    check_return_settings(discount, horizon)
    check_number("effort", effort, 0, MAX_EFFORT, exclude_minimum=True)
    check_choice("scoring", scoring, SCORINGS)
    if ranker is not None and any(labels is not None for labels in (deployed, estimates, votes)):
        raise InputError(
            "A saved ranker is not trained further, so it takes no deployed returns, estimates or votes."
        )
    checkpoints = [] if ranker is None else _find_checkpoints(Path(ranker), options.out)
    if episode is None:
        if policies is None:
            raise InputError("No policies were given.")
        table, sources = None, find_policies(policies)
        names = list(sources)
    else:
        from opecast.workflows.rank.tables import read_episode_table

        columns = Columns(**column_options, episode=episode, discount=discount, horizon=horizon)
        table = read_episode_table(trajectories, columns, policies)
        names, horizon = table.names, table.episodes.horizon

    from opecast.data.ranking.policy_tables import read_returns, read_user_workers

    true_returns = None if truth is None else read_returns(truth, names, "truth")
    deployed_returns = None if deployed is None else read_returns(deployed, names, "deployed")
    user_workers = read_user_workers(estimates, votes, names)
    if table is None:
        log = read_trajectories(trajectories)
        loaded = log.load_policies(sources)
    elif table.trajectories is None:
        if any(setting is not None for setting in (ranker, deployed, estimates, votes)):
            raise InputError(
                "ranker, deployed, estimates and votes need policies that act on any state, such as policy files. "
                "These are known at the logged steps only."
            )
        from opecast.workflows.rank.marginal import rank_logged_targets

        return rank_logged_targets(table.episodes, true_returns, options)
    else:
        log, loaded = table.trajectories, table.policies

    from opecast.workflows.rank.pipeline import run_ranking
    from opecast.workflows.rank.request import RankingRequest
    from opecast.workflows.rank.saved import load_saved_ranker

    saved = None if ranker is None else load_saved_ranker(Path(ranker), checkpoints, log, discount, horizon)
    request = RankingRequest(
        log,
        loaded,
        discount,
        horizon,
        true_returns,
        deployed_returns,
        user_workers,
        saved,
        scoring,
        float(effort),
        table.episodes if table else None,
    )
    return run_ranking(request, options)


def _find_checkpoints(source: Path, out: str | Path | None) -> list[Path]:
    """Return the checkpoint of the dynamics model, and then the ranker's, as far as `source` has them."""
    if out is not None and Path(out).resolve() == source.resolve():
        raise InputError(f"{source} holds the saved ranker. Choose another directory for the results.")
    directory = source / "checkpoints"
    paths = [directory / stage / "last.ckpt" for stage in ("dynamics", "model", "ranker")]
    if (source / "summary.json").is_file() and (found := [path for path in paths if path.is_file()]):
        return found
    for path in (source, directory / "last.ckpt"):
        if path.is_file():
            return [path]
    raise InputError(
        f"{source} holds no trained ranker. Name the output directory of a finished `opecast rank` or of "
        "`train.py fit`, or a PolicyRanker's checkpoint."
    )
