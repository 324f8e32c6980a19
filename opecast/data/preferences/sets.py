"""Reading several preference sets and a target, and checking that they can be compared."""

from collections.abc import Mapping, Sequence

import numpy as np

from opecast.data.preferences.inputs import compute_prompt_codes
from opecast.data.preferences.pairs import PreferencePairs, read_pairs
from opecast.data.preferences.records import PairSource
from opecast.data.tables.source_names import name_sources
from opecast.utilities.errors import InputError

MAX_SETS = 100
MIN_PROMPTS = 20


def read_sets(
    sources: Mapping[str, PairSource] | Sequence[PairSource] | PairSource,
) -> dict[str, PreferencePairs]:
    named = name_sources(sources, "preference set", min_count=1, max_count=MAX_SETS)
    sets = {name: read_pairs(source, label) for name, (source, label) in named.items()}
    for pairs in sets.values():
        prompts = len(np.unique(compute_prompt_codes(pairs)[np.abs(pairs.first_wins - 0.5) > 0]))
        if prompts < MIN_PROMPTS:
            raise InputError(
                f"{pairs.name} has a winner for {prompts} distinct prompts. "
                f"At least {MIN_PROMPTS} are needed to fit a reward model."
            )
    check_same_inputs(list(sets.values()))
    return sets


def check_same_inputs(sets: Sequence[PreferencePairs]) -> None:
    kinds = [
        "no embeddings" if pairs.embeddings is None else f"embeddings of size {pairs.embeddings.shape[-1]}"
        for pairs in sets
    ]
    for pairs, kind in zip(sets, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(
                f"{sets[0].name} has {kinds[0]} and {pairs.name} has {kind}. "
                "Give every file embeddings from one model, or give none."
            )
