"""The doubly robust estimator of `assess --episode` as a worker, and as the only one for logged targets."""

import torch
from torch import Tensor

from opecast.data.episodes import EpisodeLog
from opecast.data.ranking.crowd import Crowd
from opecast.estimation.bandit.checks.findings import select_verdict
from opecast.estimation.ranking.aggregation import Posterior, ReturnScale
from opecast.estimation.ranking.consensus import compare_policies
from opecast.estimation.ranking.results import LogSize, RankingOutputs, TaskDescription
from opecast.estimation.ranking.summary import DRAW_COUNT, summarise_ranking
from opecast.estimation.ranking.worker_result import WorkerResult
from opecast.estimation.results import Check, ValueEstimate, Verdict
from opecast.estimation.sequential.estimates import EpisodeEstimates
from opecast.functional.returns import Objective
from opecast.report.rank import Ranking
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.fingerprint import compute_digest
from opecast.workflows.episodes.models import fit_return_estimates
from opecast.workflows.rank.publishing import EXTRA_OUTPUTS, publish_ranking

STAGE_PREFIX, DEGREES_OF_FREEDOM = "marginal-", 30


def estimate_by_marginal_ratios(
    run: Run, episodes: EpisodeLog, names: list[str]
) -> tuple[WorkerResult, list[tuple[Check, Verdict]]]:
    """Return the worker's result, and its checks of the log. Those are informative, since other workers remain."""
    fitted = fit_return_estimates(run, episodes, STAGE_PREFIX)
    findings = [
        (Check(f"marginal_{each.name}", each.passed, each.detail), Verdict.RELIABLE) for each in fitted.checks
    ]
    return _convert_estimates(fitted, names), findings


def _convert_estimates(fitted: EpisodeEstimates, names: list[str]) -> WorkerResult:
    """The policies share the episodes' sampling error. What an interval adds to that is an independent bias."""
    estimates = [*(fitted.targets[name] for name in names), fitted.logging]
    scores = [each.clipped.scores for each in estimates]
    sampling = torch.stack([each.influence for each in scores], 1)
    errors = torch.tensor([each.standard_error for each in scores]).double()
    sampling = (sampling / sampling.norm(dim=0) * errors).nan_to_num()
    totals = torch.tensor([each.interval.high - each.interval.low for each in estimates]).double() / (
        2 * 1.96
    )
    return WorkerResult(
        torch.tensor([each.value for each in estimates], dtype=torch.float64),
        torch.cat([sampling, (totals.square() - errors.square()).clamp_min(0).sqrt().diag()]),
        torch.tensor([each.clipped.unsupported for each in estimates], dtype=torch.float64),
    )


def rank_logged_targets(episodes: EpisodeLog, truth: dict[str, float] | None, options: RunOptions) -> Ranking:
    """Rank policies that are known at the logged steps only, which rules out the workers that simulate."""
    decisions, objective = episodes.decisions, Objective(episodes.discount, episodes.horizon)
    names = list(decisions.targets)
    with Run("rank", options, objective._asdict(), episodes.compute_digests(), EXTRA_OUTPUTS) as run:
        fitted = fit_return_estimates(run, episodes, STAGE_PREFIX)
        result, representatives = _convert_estimates(fitted, names), _find_equal_targets(episodes)
        values, deviations = result.values[:-1], result.deviations[:, representatives]
        # At this width the compressed scale is linear.
        scale = ReturnScale(
            float(values.mean()), 100 * float(values.std(correction=0) + deviations.norm()) + 1e-30
        )
        covariance, weights = deviations.T @ deviations / scale.width**2, torch.ones(1, len(names)).double()
        posterior = Posterior(scale, scale.compress(values), covariance, weights, DEGREES_OF_FREEDOM)
        best = names[int(values.argmax())]
        verdict = select_verdict(fitted.findings[best])
        detail = f"The value of the leading policy, {best}, is {verdict} by the rules of `assess`."
        outputs = RankingOutputs(
            compare_policies(posterior, "mean"),
            posterior.draw_returns(DRAW_COUNT, torch.Generator().manual_seed(options.seed)),
            representatives,
            Crowd(["marginal"], values[None], 0 * weights, weights),
            {},
            {},
            {},
            [
                (Check("coverage", verdict == Verdict.RELIABLE, detail), verdict),
                *((check, Verdict.RELIABLE) for check in fitted.checks),
            ],
            list(episodes.notes),
            [ValueEstimate(fitted.targets[name].value, fitted.targets[name].interval) for name in names],
            ValueEstimate(fitted.logging.value, fitted.logging.interval),
        )
        size = LogSize(decisions.name, len(decisions), episodes.episode_count)
        description = TaskDescription(names, size, *objective, objective.unit)
        return publish_ranking(run, summarise_ranking(description, outputs, truth), outputs)


def _find_equal_targets(episodes: EpisodeLog) -> Tensor:
    digests = [compute_digest(each.actions, each.mass) for each in episodes.decisions.targets.values()]
    return torch.tensor([digests.index(digest) for digest in digests])
