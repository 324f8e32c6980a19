"""Pairs as a reward model's inputs, and their split by prompt."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.preferences.pairs import PreferencePairs
from opecast.utilities.fingerprint import compute_digest, derive_seed

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# An embedding is scaled to a total variance of 1. The two text features get more, or its hundreds of
# components would be overfitted before they are learned.
TEXT_FEATURE_STD = 2.0
_CHUNK_ROW_COUNT = 1024
STYLE_SIZE = 4
_LIST_ITEM = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])\s", re.MULTILINE)


@dataclass(frozen=True)
class PairInputs:
    """Attributes:
    features: (pairs, 2, size). Each response's embedding and, for embedded text, two more numbers: its
        cosine with the prompt, and the logarithm of its length, which averaging over tokens loses.
    styles: (pairs, 2, STYLE_SIZE). Each response's `compute_style`.
    first_wins: 1 or 0, 0.5 for a tie, NaN without a label.
    prompts: A code for each pair's prompt.
    long: Whether a text of the pair took more than one of the embedding model's windows.
    model: The embedding model, or None where the embeddings were given.
    """

    features: np.ndarray
    styles: np.ndarray
    first_wins: np.ndarray
    prompts: np.ndarray
    long: np.ndarray
    model: str | None

    def __len__(self) -> int:
        return len(self.first_wins)

    def take(self, rows: np.ndarray) -> "PairInputs":
        return PairInputs(
            self.features[rows],
            self.styles[rows],
            self.first_wins[rows],
            self.prompts[rows],
            self.long[rows],
            self.model,
        )

    def select_labelled(self) -> "PairInputs":
        return self.take(~np.isnan(self.first_wins))

    @staticmethod
    def join(parts: Sequence["PairInputs"]) -> "PairInputs":
        fields = zip(
            *((part.features, part.styles, part.first_wins, part.prompts, part.long) for part in parts),
            strict=True,
        )
        features, styles, first_wins, prompts, long = map(np.concatenate, fields)
        return PairInputs(features, styles, first_wins, prompts, long, parts[0].model)

    def folds(self, seed: int) -> np.ndarray:
        """A prompt falls in the same fold in every set, so no member trains on a prompt that it scores."""
        return np.array([derive_seed(seed, prompt) % FOLD_COUNT for prompt in self.prompts.tolist()])

    def split_member_rows(self, members: int, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each member's training and held-out rows: two thirds and one third of the prompts outside its fold."""
        folds, splits = self.folds(seed), []
        for member in range(members):
            outside = np.flatnonzero(folds != member * FOLD_COUNT // members)
            prompts, prompt_indices = np.unique(self.prompts[outside], return_inverse=True)
            random = np.random.default_rng(derive_seed(seed, "member", member))
            held_out = random.permutation(len(prompts))[prompt_indices] % 3 == 0
            splits.append((outside[~held_out], random.permutation(outside[held_out])))
        return splits

    def compute_scaler(self) -> list[list[float]]:
        """Centres and scales. An embedding's components share one scale, which keeps its geometry."""
        responses = self.features.reshape(-1, self.features.shape[-1])
        means = responses.mean(0, dtype=float)
        # `var` would hold a float64 copy of them all.
        parts = np.array_split(responses, -(-len(responses) // _CHUNK_ROW_COUNT))
        variances = np.sum([np.square(part - means).sum(0) for part in parts], 0) / len(responses)
        size = len(variances) - (2 if self.model else 0)
        scales = np.sqrt([variances[:size].sum()] * size + list(variances[size:] / TEXT_FEATURE_STD**2))
        return [means.tolist(), np.where(scales > 0, scales, 1.0).tolist()]


def compute_prompt_codes(pairs: PreferencePairs) -> np.ndarray:
    """A pair that has no prompt is identified by its responses, in either order."""
    sums = [None] * len(pairs) if pairs.embeddings is None else pairs.embeddings.sum(1)
    keys = (
        prompt or compute_digest(sorted(texts), vectors)
        for prompt, texts, vectors in zip(pairs.prompts, pairs.responses, sums, strict=True)
    )
    return np.array([derive_seed(" ".join(key.split())) for key in keys])


def compute_style(text: str) -> np.ndarray:
    """Return log(1 + x) of the length, the compressed size, the number of line breaks and the number of list items.

    The compressed size discounts repetition.

    >>> np.expm1(compute_style("Steps:\\n1. Mix\\n2. Bake"))[[0, 2, 3]].round().tolist()
    [21.0, 2.0, 2.0]
    """
    compressed_size = len(zlib.compress(text.encode(errors="replace")))
    return np.log1p([len(text), compressed_size, text.count("\n"), len(_LIST_ITEM.findall(text))])


def build_pair_inputs(
    pairs: PreferencePairs, model: str = DEFAULT_MODEL, cache: str | Path | None = None, device: str = "cpu"
) -> PairInputs:
    """Take the pairs' own embeddings, or else embed their texts with `model`."""
    styles = np.array([list(map(compute_style, responses)) for responses in pairs.responses], np.float32)
    if pairs.embeddings is not None:
        return PairInputs(
            pairs.embeddings,
            styles,
            pairs.first_wins,
            compute_prompt_codes(pairs),
            np.zeros(len(pairs), bool),
            None,
        )
    from opecast.data.preferences.embedding import embed_texts

    texts = [
        text
        for prompt, responses in zip(pairs.prompts, pairs.responses, strict=True)
        for text in (prompt, *responses)
    ]
    embedded = embed_texts(texts, model, cache, device)
    vectors = embedded.vectors.reshape(len(pairs), 3, -1)
    directions = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
    relevance = np.einsum("prd,pd->pr", directions[:, 1:], directions[:, 0])
    features = np.concatenate([vectors[:, 1:], relevance[..., None], styles[..., :1]], -1, dtype=np.float32)
    long = embedded.windows.reshape(-1, 3).max(1) > 1
    return PairInputs(features, styles, pairs.first_wins, compute_prompt_codes(pairs), long, model)
