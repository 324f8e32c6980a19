"""Refitting a scikit-learn target out of fold, if it turns out to have been fitted on the log itself.

A model with few parameters overfits too little for a statistical test to notice, and is fast to fit. Its training
labels are not stored, so the usual ways to derive them from a log are tried until one reproduces the model.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from opecast.data.bandit.folds import FOLD_COUNT, FoldSplit
from opecast.data.bandit.log import BanditLog, Target
from opecast.data.bandit.models import select_model_input
from opecast.data.tables.labels import match_labels
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.results import Verdict

FAST_MODULES = (
    "sklearn.linear_model",
    "sklearn.tree",
    "sklearn.naive_bayes",
    "sklearn.discriminant_analysis",
)
# Above this size such a model's optimism is small beside the effects that matter, and the refits take seconds.
MAX_CELLS = 2_000_000
MIN_REPRODUCED_SHARE = 0.999


def refit_targets(log: BanditLog, folds: FoldSplit) -> tuple[BanditLog, dict[str, Finding]]:
    """Replace each target that a refit on `log` reproduces by its out-of-fold version."""
    targets, findings = dict(log.targets), {}
    for name, spec in log.target_specs.items():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            refitted = _refit_target(log, spec, folds)
        if refitted is not None:
            reason = (
                "The target was fitted on these rows, so it was refitted out of fold. The value is that of its "
                "training procedure. To value this very model, assess it on other rows."
            )
            targets[name], findings[name] = refitted, Finding(Verdict.UNCERTAIN, reason, "fitted_targets")
    return replace(log, targets=targets) if findings else log, findings


def _refit_target(log: BanditLog, spec: Any, folds: FoldSplit) -> Target | None:
    model = getattr(spec, "__self__", spec)
    final = model[-1] if isinstance(model, Pipeline) else model
    if not (type(final).__module__.startswith(FAST_MODULES) and hasattr(final, "classes_")):
        return None
    if log.labels is None or log.model_context is None or log.model_context.size > MAX_CELLS:
        return None
    codes, inputs = match_labels(log.labels, model.classes_), select_model_input(model, log.model_context)
    if (codes < 0).any():
        return None
    keyword = f"{model.steps[-1][0]}__sample_weight" if isinstance(model, Pipeline) else "sample_weight"
    classes, original = np.argmax(log.actions[:, None] == codes, 1), model.predict(inputs)

    def select_inputs(rows: np.ndarray) -> Any:
        return getattr(inputs, "iloc", inputs)[rows]

    def fit_clone(labels: np.ndarray, weights: np.ndarray, rows: np.ndarray) -> Any:
        # Rows that a mask excludes are omitted, whereas rows of weight 0 still count in a tree's leaf sizes.
        rows, options = (
            (rows[weights[rows]], {}) if weights.dtype == bool else (rows, {keyword: weights[rows]})
        )
        return clone(model).fit(select_inputs(rows), model.classes_[labels[rows]], **options)

    for labels, weights in _list_training_sets(log, classes, len(codes)):
        try:
            if (
                np.mean(fit_clone(labels, weights, np.arange(len(log))).predict(inputs) == original)
                < MIN_REPRODUCED_SHARE
            ):
                continue
            mass = np.zeros((len(log), len(codes)))
            for rows in map(folds.get_rows, range(FOLD_COUNT)):
                refitted = fit_clone(labels, weights, np.setdiff1d(folds.order, rows))
                if getattr(spec, "__name__", "") == "predict_proba":
                    mass[np.ix_(rows, np.searchsorted(model.classes_, refitted.classes_))] = (
                        refitted.predict_proba(select_inputs(rows))
                    )
                else:
                    mass[rows] = refitted.predict(select_inputs(rows))[:, None] == model.classes_
        except (ValueError, TypeError):
            # The model cannot be fitted in this way, so it was not.
            continue
        # A model that every fold reproduces does not depend on any row's noise.
        if np.mean(model.classes_[mass.argmax(1)] == original) >= MIN_REPRODUCED_SHARE:
            return None
        return Target(
            np.broadcast_to(codes, mass.shape), mass, (mass * (log.actions[:, None] == codes)).sum(1)
        )
    return None


def _list_training_sets(
    log: BanditLog, classes: np.ndarray, class_count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield labels with a row mask or weights: the usual reductions of policy learning to classification."""
    inverse_propensities = np.ones(len(log)) if log.propensities is None else 1 / log.propensities
    advantages = log.rewards - log.rewards.mean()
    yield classes, advantages > 0
    if log.rewards.min() >= 0:
        yield classes, log.rewards * inverse_propensities
        if log.propensities is not None:
            yield classes, log.rewards
    if class_count == 2:
        flipped = np.where(advantages > 0, classes, 1 - classes)
        yield flipped, np.ones(len(log), bool)
        yield flipped, np.abs(advantages) * inverse_propensities
