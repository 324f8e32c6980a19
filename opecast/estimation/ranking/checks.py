"""The checks behind a ranking's verdict. Each comes with the best verdict that its failure allows."""

import math
from collections.abc import Mapping

from torch import Tensor

from opecast.data.ranking.batches import Estimates
from opecast.data.ranking.task import HELD_OUT_PERIOD, RankingTask
from opecast.estimation.ranking.markov import MarkovTest
from opecast.estimation.ranking.worker_result import WorkerResult
from opecast.estimation.results import Check, ValueEstimate, Verdict
from opecast.utilities.terminal import format_number

Finding = tuple[Check, Verdict]

# An order is right if it has this Spearman correlation with the true one, and this regret@1.
MIN_SPEARMAN, MAX_REGRET = 0.7, 0.1
RELIABLE_PROBABILITY, MIN_AGREEMENT = 0.8, 0.4
# Limits on the mean out-of-distribution rate of the top half of the policies.
RELIABLE_OOD_RATE, MAX_OOD_RATE = 0.35, 0.85
# Policies above this out-of-distribution rate are named.
HIGH_OOD_RATE, MAX_NAMED_POLICIES = 0.5, 5
MIN_STEPS, MIN_EPISODES, MIN_EFFORT = 1000, 5, 0.25
# The mean absolute error of predicting no more than the mean change, for Gaussian changes.
BASELINE_STEP_ERROR = math.sqrt(2 / math.pi)

ASSUMPTIONS = [
    "The logger acted on the logged observations and their history alone, and on nothing else that affects rewards.",
    "The system, and the states in which episodes start, will be as they were in the log.",
    "Where the log has no steps, the system behaves as the models extrapolate.",
    "The workers err on this task as they do on the tasks on which their errors were calibrated.",
]


def check_order(probability: float, agreement: float) -> Finding:
    """`agreement` is NaN with fewer than two distinct policies."""
    if math.isnan(agreement):
        detail = "There are fewer than two distinct policies, so there is no order to check."
    else:
        detail = (
            f"The order is right with a probability of {probability:.0%}, and a reliable one needs "
            f"{RELIABLE_PROBABILITY:.0%}. Right means a Spearman correlation with the true order of at least "
            f"{MIN_SPEARMAN}, and a first choice within {MAX_REGRET:.0%} of the range from the best. The expected "
            f"correlation is {agreement:.2f}."
        )
    verdict = Verdict.UNSUPPORTED if agreement < MIN_AGREEMENT else Verdict.UNCERTAIN
    return Check("agreement", probability >= RELIABLE_PROBABILITY, detail), verdict


def check_coverage(ood_rates: Tensor) -> Finding:
    """`ood_rates` are in the order of the ranking."""
    rate = float(ood_rates[: math.ceil(len(ood_rates) / 2)].mean())
    detail = (
        f"The leading policies are out of distribution on {rate:.0%} of their rollout steps; a reliable ranking "
        f"allows {RELIABLE_OOD_RATE:.0%}."
    )
    verdict = Verdict.UNSUPPORTED if rate > MAX_OOD_RATE else Verdict.UNCERTAIN
    return Check("coverage", rate <= RELIABLE_OOD_RATE, detail), verdict


def check_markov(test: MarkovTest) -> Finding:
    detail = "Earlier steps do not help to predict the next one, so the observation is taken as the state."
    if any(test.history):
        detail = (
            f"The observation is not a Markov state, so the workers also read {test.history.describe_blocks()}. "
            f"That lowers a held-out squared error by {1 - test.error_ratio:.0%}."
        )
    return Check("markov", not any(test.history), detail), Verdict.RELIABLE


def _compare_model_errors(results: Mapping[str, WorkerResult], field: str, limit: float) -> tuple[bool, str]:
    """Return whether either model's `field` is below `limit`, and the finite ones as text."""
    errors = {kind: getattr(results[kind], field) for kind in ("model", "kernel") if kind in results}
    listed = " and ".join(f"{error:.2f} for {kind}" for kind, error in errors.items() if math.isfinite(error))
    return any(error < limit for error in errors.values()), listed


def check_step_errors(results: Mapping[str, WorkerResult]) -> Finding:
    passed, listed = _compare_model_errors(results, "step_error", BASELINE_STEP_ERROR)
    detail = (
        f"On held-out steps, the mean absolute error of the next observation is {listed}, in standard "
        f"deviations of its change. Predicting the mean change would give about {BASELINE_STEP_ERROR:.2f}."
        if listed
        else "The log is too small to hold steps out, so the models are untested."
    )
    return Check("step_error", passed, detail), Verdict.RELIABLE


def check_multi_step_errors(results: Mapping[str, WorkerResult]) -> Finding:
    passed, listed = _compare_model_errors(results, "multi_step_error", 1.0)
    detail = (
        f"Over held-out runs of {HELD_OUT_PERIOD} logged actions, the error of the simulated observations is "
        f"{listed}. Predicting the mean change would give 1."
        if listed
        else "The log is too small to hold runs of steps out, so the models' rollouts are untested."
    )
    return Check("multi_step_error", passed, detail), Verdict.RELIABLE


def check_logger_return(clone_value: float, logging: ValueEstimate, width: float) -> Finding:
    """An error that is small beside `width`, the spread of the candidates' returns, is tolerated."""
    passed = logging.interval.low - width / 2 <= clone_value <= logging.interval.high + width / 2
    detail = (
        f"The workers value a clone of the logging policy at {format_number(clone_value)}, and the log's own return "
        f"is {format_number(logging.value)}.{'' if passed else ' The intervals are widened for that error.'}"
    )
    return Check("logger_return", passed, detail), Verdict.RELIABLE


def check_convergence(estimates: Estimates) -> Finding:
    converged = bool((estimates.converged & ~estimates.diverged).all())
    detail = "The dynamics model " + ("converged." if converged else "has not converged. Raise the effort.")
    return Check("convergence", converged, detail), Verdict.UNCERTAIN


def check_effort(effort: float) -> Finding:
    comparison = "at least" if effort >= MIN_EFFORT else "below"
    detail = (
        f"The models were trained at an effort {comparison} {MIN_EFFORT}, which a reliable ranking needs."
    )
    return Check("effort", effort >= MIN_EFFORT, detail), Verdict.UNCERTAIN


def check_same_log(is_same_log: bool) -> Finding:
    name = "this log" if is_same_log else "another log, so out-of-distribution states may go undetected"
    return Check("same_log", is_same_log, f"The saved ranker was trained on {name}."), Verdict.UNCERTAIN


def check_log(task: RankingTask) -> list[Finding]:
    step_count, episode_count = len(task.log), len(task.start_rows)
    is_large = step_count >= MIN_STEPS and episode_count >= MIN_EPISODES
    detail = (
        f"The log {'has' if is_large else 'is small:'} {step_count:,} steps in {episode_count:,} episodes."
    )
    checks = [Check("log_size", is_large, detail)]
    if clipped_count := len(task.log.clipped_rows):
        detail = f"{clipped_count:,} logged step(s) had an extreme value that was clipped, and it may have been real."
        checks.append(Check("extreme_values", False, detail))
    return [(check, Verdict.UNCERTAIN) for check in checks]


def list_uncovered_policies(names: list[str], ood_rates: Tensor) -> list[str]:
    """Return a note that names the policies that the log covers poorly, if there are any."""
    names = [name for name, rate in zip(names, ood_rates, strict=True) if rate > HIGH_OOD_RATE]
    rest = f" and {len(names) - MAX_NAMED_POLICIES} more" if names[MAX_NAMED_POLICIES:] else ""
    note = "These policies are mostly out of distribution, so they may be much better or worse: "
    return [f"{note}{', '.join(names[:MAX_NAMED_POLICIES])}{rest}."] if names else []
