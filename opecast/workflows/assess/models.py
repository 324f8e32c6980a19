"""Training the reward and behaviour models of a bandit log."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
from torch import Tensor

from opecast.callbacks.uncertainty import UncertaintyDecomposition
from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import Target
from opecast.datamodules.logged import LoggedDataModule
from opecast.estimation.bandit.predictions import Predictions, average_under_target, get_target_slots
from opecast.estimation.bandit.reward_model import EncodedLog, blend_rewards
from opecast.estimation.bandit.screening import Screening
from opecast.functional.uncertainty import Decomposition
from opecast.lightning_modules.behaviour_ensemble import BehaviourEnsemble
from opecast.lightning_modules.early_stopped import EarlyStoppedEnsemble
from opecast.lightning_modules.reward_ensemble import RewardEnsemble
from opecast.runs.run import Run
from opecast.utilities.fingerprint import compute_digest
from opecast.workflows.settings import ModelSettings


@dataclass(frozen=True)
class Models(Predictions):
    """The cross-fitted predictions, with the reward ensemble and its data for queries on new contexts."""

    screening: Screening
    data: LoggedDataModule
    ensemble: RewardEnsemble

    def predict_uncertainty(
        self, run: Run, features: pd.DataFrame, targets: Mapping[str, Target]
    ) -> dict[str, Decomposition]:
        """Return each target's per-row uncertainty on new contexts, from all the members."""
        self.data.query(self.screening.complete_features(features), targets)
        try:
            uncertainty = _predict_uncertainty(run, self.ensemble, self.data)[0]
        finally:
            self.data.query(None)
        return {
            name: average_under_target(uncertainty, slots, targets[name])
            for name, slots in get_target_slots(targets, first=0).items()
        }


def fit_models(
    run: Run,
    screening: Screening,
    settings: ModelSettings,
    encoding: BanditEncoding | None = None,
    prefix: str = "",
) -> Models:
    """Train or load the stages of one log. `prefix` separates the stages of several logs within one run."""
    log, folds = screening.log, screening.split_folds(run.options.seed)
    data = LoggedDataModule(log, encoding, seed=run.options.seed, folds=folds)
    if screening.is_modified:
        # A run directory can hold stages that were trained on the log as it was read, or as screened otherwise.
        prefix += f"screened-{compute_digest(log.compute_digests(), data.folds.order)[:6]}-"

    def fit_stage(stage: str, module_class: Any, **arguments: Any) -> Any:
        return run.fit(
            prefix + stage,
            lambda: module_class(data.spec, **arguments),
            data,
            settings.max_steps,
            validate=False,
        )

    ensemble = fit_stage("reward", RewardEnsemble, members=settings.members, components=settings.components)
    uncertainty, hardness = _predict_uncertainty(run, ensemble, data)
    assert hardness is not None
    behaviour = None
    if log.propensities is None:
        behaviour = _predict_uncertainty(run, fit_stage("behaviour", BehaviourEnsemble), data)[0]

    def compute_blend() -> dict[str, Any]:
        encoded = EncodedLog(
            log, data.encoding, data.contexts, data.encode_slot_actions(log.targets), data.folds, data.seed
        )
        return blend_rewards(encoded, uncertainty.mean.numpy(), settings.reward_model)._asdict()

    blend = run.load_or_compute(prefix + "blend", compute_blend)
    return Models(
        data.encoding,
        uncertainty,
        hardness,
        behaviour,
        **blend,
        screening=screening,
        data=data,
        ensemble=ensemble,
    )


def _predict_uncertainty(
    run: Run, module: EarlyStoppedEnsemble, data: LoggedDataModule
) -> tuple[Decomposition, Tensor | None]:
    callback = UncertaintyDecomposition()
    run.predict(module, data, [callback], keep_outputs=False)
    hardness = None if callback.hardness is None else callback.hardness.cpu()
    return Decomposition(*(part.cpu() for part in callback.result)), hardness
