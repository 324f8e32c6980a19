"""A ranking run, from validated inputs to the published result."""

from dataclasses import replace

import torch

from opecast.data.ranking.crowd import Crowd
from opecast.data.ranking.history import History
from opecast.data.ranking.task import RankingTask, choose_objective, find_invalid_policies
from opecast.estimation.ranking import checks
from opecast.estimation.ranking.consensus import build_evidence, build_outputs, describe_task
from opecast.estimation.ranking.logger import clone_logger
from opecast.estimation.ranking.results import RankingOutputs
from opecast.estimation.ranking.summary import summarise_ranking
from opecast.report.rank import Ranking
from opecast.runs.devices import select_device
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest
from opecast.utilities.hardware import has_fast_bf16, limit_threads
from opecast.workflows.rank import rankers, stages, workers
from opecast.workflows.rank.marginal import estimate_by_marginal_ratios
from opecast.workflows.rank.publishing import EXTRA_OUTPUTS, publish_ranking
from opecast.workflows.rank.request import RankingRequest

CONSENSUS = "consensus"
# The weight of the built-in workers' consensus in the ranker's crowd, where each of the user's workers has 1.
CONSENSUS_WEIGHT = 3.0


def run_ranking(request: RankingRequest, options: RunOptions) -> Ranking:
    if options.precision is None and has_fast_bf16(select_device(options)):
        options = replace(options, precision="bf16-mixed")
    log, saved, user = request.log, request.saved, request.user_workers
    excluded = find_invalid_policies(log, request.policies)
    policies = {name: policy for name, policy in request.policies.items() if name not in excluded}
    if not policies:
        raise InputError(" ".join(f"Policy {name!r}: {cause}." for name, cause in excluded.items()))
    model = saved and saved.model
    objective = model.objective if model else choose_objective(log, request.discount, request.horizon)
    uses_ranker_alone = not (model and model.bounded) if saved else rankers.is_earlier_run(options.out)
    if uses_ranker_alone:
        task = RankingTask(
            log, policies, objective, 0 if saved else rankers.DERIVED_POLICY_COUNT, options.seed
        )
    else:
        with limit_threads(1):
            task = RankingTask(
                log, policies, objective, seed=options.seed, logger=clone_logger(log, options.seed)
            )
    # The truth never reaches training or the order, so it may be added to a finished run.
    digests = task.compute_digests() | {
        "the deployed returns": compute_digest(request.deployed),
        "the estimates": compute_digest(user.estimates),
        "the saved ranker": saved.digest if saved else compute_digest(),
    }
    if user.votes is not None:
        digests["the votes"] = compute_digest(user.votes.to_csv())
    if request.episodes:
        digests |= request.episodes.compute_digests()
    settings = {**objective._asdict(), "effort": request.effort, "scoring": request.scoring}
    with Run("rank", options, settings, digests, extra_outputs=EXTRA_OUTPUTS) as run:
        outputs = (rankers.rank_by_ranker if uses_ranker_alone else rank_by_consensus)(run, task, request)
        description = describe_task(task, has_objective=not saved or model is not None)
        outputs = outputs._replace(notes=[*outputs.notes, *user.notes, *log.notes])
        summary = summarise_ranking(description, outputs, request.truth, excluded)
        return publish_ranking(run, summary, outputs)


def rank_by_consensus(run: Run, task: RankingTask, request: RankingRequest) -> RankingOutputs:
    saved, effort = request.saved, request.effort
    markov = workers.run_markov_test(run, task)
    model = (saved and saved.model) or workers.train_dynamics(run, task, markov, effort)
    estimates = workers.estimate_by_dynamics(run, task, model)
    results = workers.convert_dynamics_estimates(task, model, estimates)
    results |= workers.estimate_in_closed_form(run, task, markov.history, effort)
    findings = [
        checks.check_markov(markov),
        checks.check_convergence(estimates),
        checks.check_effort(workers.get_effort(model)),
    ]
    if request.episodes and not saved:
        results["marginal"], marginal_findings = estimate_by_marginal_ratios(
            run, request.episodes, task.names
        )
        findings += marginal_findings
    if saved:
        expected = stages.create_step_data(
            task, "model", policy_actions=False, history=model.spec.get("history", History())
        )
        findings.append(checks.check_same_log(model.spec["observations"] == expected.spec["observations"]))
    evidence, dropped = build_evidence(task, results)
    outputs = build_outputs(task, evidence, estimates, request.deployed, request.scoring)
    outputs = outputs._replace(findings=[*outputs.findings, *findings], dropped=dropped)
    has_user_workers = request.user_workers.estimates or request.user_workers.votes is not None
    return (
        _apply_ranker(run, task, request, outputs)
        if has_user_workers or (saved and saved.ranker)
        else outputs
    )


def _apply_ranker(
    run: Run, task: RankingTask, request: RankingRequest, outputs: RankingOutputs
) -> RankingOutputs:
    """Let a ranker decide the order. Its crowd is the built-in workers' consensus and the user's own workers."""
    assert outputs.values is not None
    values = task.align_to_pool(
        {name: each.value for name, each in zip(task.names, outputs.values, strict=True)}
    )
    contrasts = outputs.draws - outputs.draws.mean(1, keepdim=True)
    errors = torch.nn.functional.pad((contrasts - contrasts.median(0).values).abs().median(0).values, (0, 1))
    consensus = Crowd(
        [CONSENSUS], values[None], errors[None], CONSENSUS_WEIGHT * values.isfinite().double()[None]
    )
    crowd, dropped = stages.add_user_workers(consensus, request.user_workers, task)
    features = values.where(values.isfinite(), values.nanmedian())[:, None]
    pairs = stages.create_pair_data(task, estimates=crowd, deployed=request.deployed, outlooks=features)
    ranker = (request.saved and request.saved.ranker) or stages.train_ranker(
        run, pairs, {CONSENSUS}, request.effort
    )
    ranker.scoring = request.scoring
    built_in = outputs.crowd
    slopes = dict(zip(pairs.crowd.workers, ranker.slopes().values(), strict=False))
    return outputs._replace(
        comparisons=run.predict(ranker, pairs)[0],
        crowd=stages.add_user_workers(
            replace(built_in, weights=CONSENSUS_WEIGHT * built_in.weights), request.user_workers, task
        )[0],
        slopes=slopes | dict.fromkeys(built_in.workers, slopes[CONSENSUS]),
        dropped=outputs.dropped | dropped,
    )
