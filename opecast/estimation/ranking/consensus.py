"""From the workers' results on a task to values, intervals, pairwise comparisons and plausible outcomes."""

from collections.abc import Mapping

import torch
from scipy.special import stdtrit
from torch import Tensor

from opecast.data.ranking.batches import Comparisons, Estimates
from opecast.data.ranking.crowd import Crowd
from opecast.data.ranking.task import RankingTask, ends_before_horizon
from opecast.estimation.ranking import checks
from opecast.estimation.ranking.aggregation import (
    Coefficients,
    Evidence,
    Posterior,
    aggregate_estimates,
    prepare_inputs,
)
from opecast.estimation.ranking.logger import estimate_logged_return
from opecast.estimation.ranking.results import LogSize, RankingOutputs, TaskDescription
from opecast.estimation.ranking.summary import DRAW_COUNT
from opecast.estimation.ranking.worker_result import WorkerResult
from opecast.estimation.results import Interval, ValueEstimate
from opecast.functional.ranking import compute_luce_scores, compute_mean_win_probability

LEVEL = 0.95
# The key in the dynamics model's diagnostics for each field of `RankedPolicy`.
DIAGNOSTIC_KEYS = {
    "model_return": "trusting_return",
    "penalised_return": "return",
    "ood_rate": "strayed",
    "truncated_share": "written_off",
    "epistemic": "epistemic",
    "aleatoric": "aleatoric",
}


def describe_task(task: RankingTask, has_objective: bool) -> TaskDescription:
    """A ranker that reads actions alone has no objective: its labels decided which policy is better."""
    log, objective = task.log, task.objective
    size = LogSize(log.name, len(log), len(task.start_rows))
    if not has_objective:
        return TaskDescription(
            task.names, size, None, None, "return by which the ranker's training labels were made"
        )
    unit = (
        "undiscounted return over whole episodes" if ends_before_horizon(log, objective) else objective.unit
    )
    return TaskDescription(task.names, size, *objective, unit, log.reference_scores)


def build_evidence(task: RankingTask, results: Mapping[str, WorkerResult]) -> tuple[Evidence, dict[str, str]]:
    """Return the usable results, within the possible range of returns, and the reason for each dropped worker."""
    usable = {
        kind: result._replace(values=result.values.clamp(*task.return_range))
        for kind, result in results.items()
        if result.values.isfinite().all() and result.deviations.isfinite().all()
    }
    dropped = {kind: "it diverged" for kind in ("model", *results) if kind not in usable}
    return Evidence(usable, *estimate_logged_return(task), task.action_distances), dropped


def build_outputs(
    task: RankingTask,
    evidence: Evidence,
    estimates: Estimates,
    deployed: Mapping[str, float] | None = None,
    scoring: str = "mean",
) -> RankingOutputs:
    posterior, count = aggregate_estimates(prepare_inputs(evidence), Coefficients.load()), len(task.names)
    known = task.align_to_pool(deployed or {})[:count]
    posterior = posterior.condition(known) if deployed else posterior
    rows = (
        posterior.compute_intervals(LEVEL)
        .clamp(*task.return_range)
        .where(known.isnan()[:, None], known[:, None])
    )
    margin = evidence.logged_error * float(stdtrit(max(len(task.start_rows) - 1, 1), (1 + LEVEL) / 2))
    ends = (evidence.logged_return + margin * torch.tensor([-1.0, 1.0]).double()).clamp(*task.return_range)
    logging = ValueEstimate(evidence.logged_return, Interval(*ends.tolist()))
    values = torch.stack([result.values for result in evidence.results.values()])
    weights = torch.nn.functional.pad(posterior.weights[:, None].expand(-1, count), (0, 1))
    clone_value = float(posterior.weights @ values[:, -1])
    columns, comparisons = build_columns(task, estimates), compare_policies(posterior, scoring)
    order = comparisons.scores.argsort(descending=True, stable=True)
    return RankingOutputs(
        comparisons,
        posterior.draw_returns(DRAW_COUNT, task.create_generator("draws")),
        find_representatives(task, estimates),
        Crowd(list(evidence.results), values, torch.zeros_like(values), weights),
        {},
        {},
        columns | {"model_return": columns["model_return"].clamp(*task.return_range)},
        [
            checks.check_coverage(columns["ood_rate"][order]),
            checks.check_step_errors(evidence.results),
            checks.check_multi_step_errors(evidence.results),
            checks.check_logger_return(clone_value, logging, posterior.scale.width),
            *checks.check_log(task),
        ],
        checks.list_uncovered_policies([task.names[row] for row in order], columns["ood_rate"][order]),
        [ValueEstimate(value, Interval(*interval)) for value, *interval in rows.tolist()],
        logging,
    )


def compare_policies(posterior: Posterior, scoring: str) -> Comparisons:
    """The scores are rearranged into the order of the values (Chernozhukov et al. 2009), so that both agree."""
    wins = posterior.compute_wins()
    scores = compute_luce_scores(wins) if scoring == "aggregate" else compute_mean_win_probability(wins)
    return Comparisons(scores.sort().values[posterior.mean.argsort(stable=True).argsort()], wins)


def build_columns(task: RankingTask, estimates: Estimates | None) -> dict[str, Tensor]:
    columns = {name: estimates.diagnostics[key] for name, key in DIAGNOSTIC_KEYS.items()} if estimates else {}
    return columns | {"action_gap": task.action_gaps}


def find_representatives(task: RankingTask, estimates: Estimates | None) -> Tensor:
    """For each policy, the first one with the same actions on logged states and the same return in rollouts."""
    if estimates is None:
        return task.first_equal
    returns, indices = estimates.diagnostics["trusting_return"], torch.arange(len(task.names))
    return task.first_equal.where(returns[indices].isclose(returns[task.first_equal], rtol=0.01), indices)
