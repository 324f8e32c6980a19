"""Loading the ranker that `rank`, `train.py` or a user's Trainer saved."""

import json
import math
from pathlib import Path
from typing import NamedTuple

from opecast.data.sequential.trajectories import Trajectories
from opecast.datamodules.policy_pairs import STATE_COUNT
from opecast.lightning_modules.model_based import ModelBased
from opecast.lightning_modules.ranker import PolicyRanker
from opecast.runs.checkpoints import load_checkpoint, load_tensors
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest


class SavedRanker(NamedTuple):
    ranker: PolicyRanker | None  # None if the run had no workers of the user's
    model: ModelBased | None  # None if the ranker reads no rollout features
    state_count: int  # logged states in a comparison
    digest: str


def load_saved_ranker(
    source: Path, paths: list[Path], log: Trajectories, discount: float | None, horizon: int | None
) -> SavedRanker:
    """`paths` are the checkpoints in `source`: a dynamics model's, a ranker's, or both."""
    modules = list(map(load_checkpoint, paths))
    model = next((module for module in modules if isinstance(module, ModelBased)), None)
    ranker = next((module for module in modules if isinstance(module, PolicyRanker)), None)
    if ranker is None and not (model and model.bounded):
        raise InputError(f"{source} holds a {type(modules[-1]).__name__}, and not a saved PolicyRanker.")
    if model is None and ranker and ranker.spec["outlooks"]:
        raise InputError(
            f"The ranker in {source} needs its dynamics model. Name the output directory of `rank`."
        )
    spec = next(module.spec for module in (model, ranker) if module)
    requested = {name: getattr(log, name) for name in ("observation_size", "action_size", "discrete")}
    for name, value in (requested | {"discount": discount, "horizon": horizon}).items():
        if value is not None and name not in spec:
            raise InputError(
                f"The ranker in {source} orders policies as its labels did, so it takes no {name}."
            )
        if value is not None and value != spec[name]:
            label = name.replace("_", " ")
            raise InputError(
                f"The ranker in {source} was trained with {label} {spec[name]}, but here it is {value}."
            )
    # The stored tensors, unlike a module's, do not change when a checkpoint is migrated.
    digest = compute_digest(*(value for path in paths for value in load_tensors(path)["state_dict"].values()))
    return SavedRanker(
        ranker, model, _read_state_count(source, ranker.spec["clusters"] if ranker else 1), digest
    )


def _read_state_count(source: Path, cluster_count: int) -> int:
    """A `train.py` run records it. Otherwise it is the default, rounded up to a multiple of `cluster_count`."""
    try:
        return json.loads((source / "run.json").read_bytes())["settings"]["data"]["init_args"]["states"]
    except (OSError, ValueError, KeyError):
        return cluster_count * math.ceil(STATE_COUNT / cluster_count)
