"""Which preference set gives the most trustworthy reward model for a language model (DataCOPE, appendix F.2)."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opecast.data.preferences.inputs import DEFAULT_MODEL
from opecast.data.preferences.pairs import read_pairs
from opecast.data.preferences.records import PairSource
from opecast.data.preferences.sets import check_same_inputs, read_sets
from opecast.runs.options import RunOptions
from opecast.utilities.validation import check_choice
from opecast.workflows.settings import ModelSettings

if TYPE_CHECKING:
    from opecast.report.preferences import PreferenceChoice

HEADS = ("network", "trees")


def preferences(
    sets: Mapping[str, PairSource] | Sequence[PairSource],
    target: PairSource,
    *,
    embedding_model: str = DEFAULT_MODEL,
    cache: str | Path | None = None,
    head: str = "network",
    members: int = 50,
    **run_options: Any,
) -> "PreferenceChoice":
    """Rank preference sets by how well their reward models can judge the `target` pairs.

    Args:
        sets: Labelled pairs: files, or files, DataFrames or lists of dicts by name.
        target: Pairs of responses from your own model. Any labels check the order and never change it.
        embedding_model: A Hugging Face name or a directory. It is not needed where the pairs hold embeddings.
        cache: The directory of cached embeddings.
        head: "network" for a linear model plus Bradley-Terry networks, or "trees" for the paper's boosted trees.
        members: Heads for each set, a multiple of the 5 folds.
        run_options: `out`, `seed`, `accelerator`, `devices`, `precision` and `wandb`.
    """
    options = RunOptions(**run_options)
    ModelSettings(members=members)
    check_choice("head", head, HEADS)
    target_pairs = read_pairs(target, str(target) if isinstance(target, str | os.PathLike) else "the target")
    set_pairs = read_sets(sets)
    check_same_inputs([target_pairs, *set_pairs.values()])

    from opecast.workflows.preferences.pipeline import run_preferences

    return run_preferences(set_pairs, target_pairs, embedding_model, cache, head, members, options)
