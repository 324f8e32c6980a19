"""Averaging the reward ensembles of several logs, so that each context is predicted by the logs that cover it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from opecast.functional.uncertainty import Decomposition

REFERENCE_ROW_COUNT, MIN_REFERENCE_ROWS_PER_LOG, NEIGHBOURS_PER_LOG = 2000, 100, 4
CHUNK_ROW_COUNT = 1024
MIN_COVERAGE, MIN_VARIANCE = 1e-4, 1e-100


def compute_coverage(samples: Sequence[Tensor], log_count: int, seed: int) -> list[Tensor]:
    """Return each log's share of the nearest neighbours of each encoded context, as (logs, rows) for each sample.

    The first `log_count` samples are the logs' own, and have equal sizes.

    >>> near, far = torch.zeros(20, 1), torch.ones(20, 1)
    >>> compute_coverage([near, far], 2, seed=0)[1][:, 0].tolist()
    [0.0, 1.0]
    """
    size, generator = len(samples[0]), torch.Generator().manual_seed(seed)
    # The random order also breaks the ties between equal contexts.
    indices = torch.randperm(size * log_count, generator=generator)
    indices = indices[: max(REFERENCE_ROW_COUNT, MIN_REFERENCE_ROWS_PER_LOG * log_count)]
    reference, log_ids = torch.cat(list(samples[:log_count]))[indices], indices // size
    count = min(NEIGHBOURS_PER_LOG * log_count, len(reference))

    def compute_shares(contexts: Tensor) -> Tensor:
        nearest = log_ids[torch.cdist(contexts, reference).topk(count, largest=False, sorted=False).indices]
        return (
            torch.zeros(len(contexts), log_count).scatter_add_(1, nearest, torch.ones(nearest.shape)) / count
        )

    return [torch.cat(list(map(compute_shares, sample.split(CHUNK_ROW_COUNT)))).T for sample in samples]


class ConsensusRewards:
    """One target's mean rewards on several samples of contexts, weighted by coverage over epistemic variance.

    The variance alone is not enough, because an ensemble can agree on a wrong extrapolation.

    >>> ones = torch.ones(1, dtype=torch.float64)
    >>> consensus = ConsensusRewards([torch.tensor([[0.5], [0.5]])])
    >>> consensus.add(0, [Decomposition(0 * ones, 3 * ones, ones)])
    >>> consensus.add(1, [Decomposition(4 * ones, ones, ones)])
    >>> [round(float(means), 3) for means in consensus.compute_means()]
    [3.0]
    """

    def __init__(self, coverage: Sequence[Tensor]) -> None:
        self._coverage = coverage
        self._sums = [torch.zeros(2, shares.shape[1], dtype=torch.float64) for shares in coverage]

    def add(self, log_index: int, samples: Sequence[Decomposition]) -> None:
        """Add the predictions of one log's ensemble on every sample."""
        for sums, shares, (means, epistemic, _) in zip(self._sums, self._coverage, samples, strict=True):
            weights = shares[log_index].clamp_min(MIN_COVERAGE) / epistemic.clamp_min(MIN_VARIANCE)
            sums += torch.stack([weights * means, weights])

    def compute_means(self) -> list[Tensor]:
        return [totals / weights for totals, weights in self._sums]
