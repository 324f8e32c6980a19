"""From a run's outputs to its summary: the order, its uncertainty and each worker's reliability."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from opecast.data.ranking.crowd import DEPLOYED
from opecast.estimation.ranking.checks import ASSUMPTIONS, MAX_REGRET, MIN_SPEARMAN, check_order
from opecast.estimation.ranking.results import (
    Quality,
    RankedPolicy,
    RankingOutputs,
    RankingSummary,
    TaskDescription,
    WorkerReliability,
)
from opecast.estimation.results import Verdict
from opecast.functional.rank_uncertainty import (
    compute_best_probabilities,
    compute_expected_spearman,
    compute_order_probability,
    compute_rank_intervals,
    select_credible_set,
)
from opecast.metrics.ranking import compute_ranking_quality

DRAW_COUNT, RANK_COVERAGE, SHORTLIST_COVERAGE = 2000, 0.9, 0.95


def summarise_ranking(
    task: TaskDescription,
    outputs: RankingOutputs,
    truth: Mapping[str, float] | None = None,
    excluded: Mapping[str, str] | None = None,
) -> RankingSummary:
    """`excluded` gives the cause for each policy that was left out."""
    names, count, crowd, representatives = task.names, len(task.names), outputs.crowd, outputs.representatives
    distinct, tied = representatives.unique(), representatives[:, None] == representatives
    scores, returns = outputs.comparisons.scores[representatives], outputs.draws[:, representatives]
    order, probability, agreement = scores.argsort(descending=True, stable=True), math.nan, math.nan
    if len(distinct) > 1:
        agreement = compute_expected_spearman(returns[:, distinct], scores[distinct])
        probability = compute_order_probability(
            returns[:, distinct], scores[distinct], MIN_SPEARMAN, MAX_REGRET
        )
    findings = [check_order(probability, agreement), *outputs.findings]
    true_returns = (
        None
        if truth is None
        else torch.tensor([truth.get(name, math.nan) for name in names], dtype=torch.float64)
    )
    columns = _add_score_columns(task, outputs.columns, true_returns)
    best, worst = compute_rank_intervals(returns, order, RANK_COVERAGE).T
    best_probabilities = compute_best_probabilities(returns)
    credible = distinct[
        select_credible_set((tied.double() @ best_probabilities)[distinct], SHORTLIST_COVERAGE)
    ]
    shortlisted = tied[credible].any(0) | tied[order[0]]
    weights = crowd.weights[:, :count].mean(1) * torch.tensor([name != DEPLOYED for name in crowd.workers])
    values = dict(zip(crowd.workers, crowd.values[:, :count], strict=True))
    values.pop(DEPLOYED, None)
    voters = set(crowd.voters)
    estimates = outputs.values and [outputs.values[row] for row in representatives]
    return RankingSummary(
        log=task.log,
        discount=task.discount,
        horizon=task.horizon,
        unit=task.unit,
        ranking=[
            RankedPolicy(
                names[row],
                float(scores[row]),
                (int(best[tied[row]].min()), int(worst[tied[row]].max())),
                estimates[row].value if estimates else math.nan,
                estimates[row].interval if estimates else None,
                float(best_probabilities[row]),
                **{name: float(column[row]) for name, column in columns.items()},
            )
            for row in order.tolist()
        ],
        logging_policy=outputs.logging,
        tied=[[names[index] for index in tied[row].nonzero()] for row in distinct if tied[row].sum() > 1],
        excluded=dict(excluded or {}),
        shortlist=[names[row] for row in order.tolist() if shortlisted[row]],
        verdict=Verdict.select_worst(*(verdict for check, verdict in findings if not check.passed)),
        checks=[check for check, _ in findings],
        assumptions=ASSUMPTIONS if "model_return" in columns else ASSUMPTIONS[:2],
        reasons=[
            *(f"The policy {name} was left out: {cause}." for name, cause in (excluded or {}).items()),
            *(
                check.detail
                for check, _ in findings
                if not check.passed or check.name in ("agreement", "coverage")
            ),
            *_list_worker_notes(outputs),
            *outputs.notes,
        ],
        probability_of_order=probability,
        agreement=agreement,
        quality=_measure_quality(scores, true_returns),
        workers={
            worker: {
                name: value for name, value in zip(names, row.tolist(), strict=True) if math.isfinite(value)
            }
            for worker, row in values.items()
            if worker not in voters
        },
        reliability={
            worker: WorkerReliability(
                float(weights[index] / weights.sum()),
                outputs.slopes.get(worker),
                _measure_quality(scores, row).spearman,
                _measure_quality(
                    row, None if true_returns is None else true_returns.where(row.isfinite(), math.nan)
                ),
            )
            for index, (worker, row) in enumerate(values.items())
        },
        dropped=outputs.dropped,
        wins=outputs.comparisons.wins[order][:, order].tolist(),
    )


def _list_worker_notes(outputs: RankingOutputs) -> list[str]:
    notes = [f"The worker {name} was dropped: {reason}." for name, reason in outputs.dropped.items()]
    if reversed_count := sum(outputs.slopes[name] < 0 for name in outputs.crowd.voters):
        notes.append(
            f"{reversed_count:,} voting worker(s) have a negative slope, so their votes count in reverse."
        )
    return notes


def _measure_quality(scores: Tensor, truth: Tensor | None) -> Quality:
    return (
        Quality() if truth is None else Quality(*map(float, compute_ranking_quality(scores, truth).values()))
    )


def _add_score_columns(
    task: TaskDescription, columns: dict[str, Tensor], truth: Tensor | None
) -> dict[str, Tensor]:
    """Add the true returns, and the normalised scores of a task that has reference returns."""
    columns = columns | ({} if truth is None else {"true_return": truth})
    if task.reference_scores and task.discount == 1:
        low, high = task.reference_scores
        kinds = [kind for kind in ("model", "true") if f"{kind}_return" in columns]
        columns |= {
            f"normalised_{kind}_score": (columns[f"{kind}_return"] - low) / (high - low) for kind in kinds
        }
    return columns
