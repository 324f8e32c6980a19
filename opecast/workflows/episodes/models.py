"""Training the models of an episode log."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from opecast.callbacks.uncertainty import UncertaintyDecomposition
from opecast.data.episodes.inputs import EpisodeInputs
from opecast.data.episodes.log import EpisodeLog
from opecast.datamodules.episodes import EpisodeDataModule
from opecast.datamodules.logged import LoggedDataModule
from opecast.estimation.sequential.estimates import EpisodeEstimates, estimate_returns
from opecast.estimation.sequential.recursions import FeatureMap
from opecast.lightning_modules.behaviour_ensemble import BehaviourEnsemble
from opecast.lightning_modules.transition_ensemble import TransitionEnsemble
from opecast.runs.run import Run
from opecast.workflows.settings import ModelSettings


def fit_return_estimates(
    run: Run,
    log: EpisodeLog,
    prefix: str = "",
    max_steps: int = ModelSettings.max_steps,
    named_columns: Collection[str] = (),
) -> EpisodeEstimates:
    """Screen the log, train or load its stages, and estimate all its targets. `prefix` starts the stages' names."""

    def fit_features(inputs: EpisodeInputs) -> FeatureMap:
        data = EpisodeDataModule(inputs)
        stage = "transitions" if inputs.history is None else f"history-{inputs.history.shape[1]}"
        ensemble = run.fit(
            prefix + stage, lambda: TransitionEnsemble(data.spec), data, max_steps, validate=False
        )
        return lambda states, fold: ensemble.compute_features(torch.from_numpy(states), fold).numpy()

    fit_propensities = partial(_fit_propensities, run, prefix + "behaviour", max_steps)
    return estimate_returns(log, run.options.seed, named_columns, fit_features, fit_propensities)


def _fit_propensities(run: Run, stage: str, max_steps: int, inputs: EpisodeInputs) -> np.ndarray:
    decisions, steps = inputs.log.decisions, inputs.log.steps[:, None] * 1.0
    added = pd.DataFrame(steps if inputs.history is None else np.hstack([steps, inputs.history]))
    features = decisions.features.join(added.add_prefix("episode input "))
    data = LoggedDataModule(
        replace(decisions, features=features, targets={}), seed=inputs.seed, folds=inputs.folds
    )
    ensemble = run.fit(
        stage, lambda: BehaviourEnsemble(data.spec, members=5), data, max_steps, validate=False
    )
    callback = UncertaintyDecomposition()
    run.predict(ensemble, data, [callback], keep_outputs=False)
    return callback.result.mean[:, 0].cpu().double().numpy()
