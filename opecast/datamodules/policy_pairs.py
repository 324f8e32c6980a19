"""Pairs of policies with their labels, for the ranker."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from opecast.data.ranking.batches import PolicyPairs, PolicyViews
from opecast.data.ranking.crowd import Crowd
from opecast.data.ranking.policy_tables import read_returns, read_user_workers
from opecast.datamodules.trajectories import TaskDataModule
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import compute_digest
from opecast.utilities.terminal import print_status

STATE_COUNT, CACHED_STATE_COUNT = 32, 4096
# A comparison is averaged over sets of states, this many states in all, unless there are very many pairs.
PREDICTION_STATE_COUNT, MAX_PREDICTION_TOKENS = 256, 1_000_000
# Sampling weights of a candidate and of a deployed policy, relative to a derived one.
CANDIDATE_SAMPLING_WEIGHT, DEPLOYED_SAMPLING_WEIGHT = 2.0, 6.0


class PolicyPairDataModule(TaskDataModule):
    """Each batch holds a few policies' actions at the same logged states, and labels for all their pairs.

    Args:
        trajectories: An HDF5 file, a D4RL or Minari id, or a dict of arrays. By default, a simulated example.
        policies: Policy files and directories, or a mapping from names to files, modules or callables.
        estimates: Workers' estimates to learn from, such as the estimates.csv that `rank` writes, or `votes`.
        deployed: True returns to learn from, with the columns policy and return.
        truth: True returns that only score.
        outlooks: Each policy's rollout features, from the dynamics model. `rank` supplies them.
        states: Logged states in a comparison.
        clusters: Draw equally many states from each of this many k-means clusters, as SOPR-T needs.
        policies_per_step: All ordered pairs of this many policies make a batch.
        soft_labels: Soften and weight each label by its worker's uncertainty, instead of the paper's 0 or 1.
        seed: Decides the batches.
        steps_per_epoch: Steps between metric rows, validations and checkpoints.
        votes: Pairwise votes to learn from, with the columns worker, policy_a, policy_b and label.
    """

    def __init__(
        self,
        trajectories: Any = None,
        policies: Any = None,
        estimates: Any = None,
        deployed: Any = None,
        truth: Any = None,
        outlooks: Any = None,
        states: int = STATE_COUNT,
        clusters: int = 1,
        policies_per_step: int = 7,
        soft_labels: bool = True,
        seed: int = 0,
        steps_per_epoch: int = 100,
        votes: Any = None,
    ) -> None:
        super().__init__(trajectories, policies, None, None, truth, seed, steps_per_epoch)
        if states % clusters:
            raise InputError(f"{states} states cannot be drawn equally from {clusters} clusters.")
        task = self.task
        self.states, self.clusters, self.soft_labels = states, clusters, soft_labels
        self.rollout_features = torch.zeros(len(task.pool), 0) if outlooks is None else outlooks.float()
        if self.example and estimates is None and votes is None and deployed is None:
            deployed = dict(list(self.example.returns.items())[::2])
        self.crowd = estimates if isinstance(estimates, Crowd) else self._read_crowd(estimates, votes)
        self.sampling_weights = torch.ones(len(task.pool))
        self.sampling_weights[: len(task.names)] = CANDIDATE_SAMPLING_WEIGHT
        if deployed is not None:
            known = task.align_to_pool(read_returns(deployed, task.names, "deployed"))
            self.crowd = self.crowd.add_deployed_returns(known)
            self.sampling_weights[known.isfinite()] = DEPLOYED_SAMPLING_WEIGHT
        self.sampling_weights *= self.crowd.weights.any(0)
        self.policies_per_step = min(policies_per_step, int(self.sampling_weights.count_nonzero()))

    def _read_crowd(self, estimates: Any, votes: Any) -> Crowd:
        user = read_user_workers(estimates, votes, self.task.names)
        for note in user.notes:
            print_status(note)
        return Crowd.create_empty(len(self.task.pool)).add_user_workers(user, self.task)

    @property
    def spec(self) -> dict[str, Any]:
        keys = ("observation_size", "action_size", "discrete", "observations", "actions")
        return {
            **{name: self.task.spec[name] for name in keys},
            "workers": self.crowd.workers,
            "outlooks": self.rollout_features.T.sort().values.tolist(),
            "clusters": self.clusters,
        }

    def digest(self) -> str:
        return compute_digest(super().digest(), self.crowd.values, *(self.crowd.votes or ())[1:])

    @cached_property
    def cached_views(self) -> PolicyViews:
        """Logged states, cluster by cluster, and every policy's action at each."""
        task, generator = self.task, self.task.create_generator("comparisons")
        count = max(1, task.limit_cached_states(CACHED_STATE_COUNT) // self.clusters) * self.clusters
        observations = task.steps.observations[task.sample_rows(count, generator)]
        if self.clusters > 1:
            observations = observations[
                _sample_rows_by_cluster(observations, self.clusters, self.seed, generator)
            ]
        parts = (observations, task.act(observations, generator), self.rollout_features)
        return PolicyViews(*(part.to(self.device) for part in parts))

    @cached_property
    def device_crowd(self) -> tuple[Crowd, Tensor]:
        return self.crowd.to(self.device), self.sampling_weights.to(self.device)

    def draw_states(self, generator: torch.Generator) -> Tensor:
        size = len(self.cached_views.observations) // self.clusters
        clusters = torch.arange(self.states, device=self.device) // (self.states // self.clusters)
        return clusters * size + self.sample_indices(size, self.states, generator)

    def train_dataloader(self) -> Any:
        if self.policies_per_step < 2:
            raise InputError(
                "The ranker has nothing to learn from: give it estimates, votes or deployed returns."
            )
        return super().train_dataloader()

    def training_batch(self, generator: torch.Generator) -> PolicyPairs:
        (crowd, sampling_weights), cached = self.device_crowd, self.cached_views
        # The top k of weight / Exp(1) is a weighted sample without replacement, and needs no device synchronisation.
        exponentials = torch.empty_like(sampling_weights).exponential_(generator=generator)
        chosen, rows = (
            (sampling_weights / exponentials).topk(self.policies_per_step).indices,
            self.draw_states(generator),
        )
        views = PolicyViews(
            cached.observations[rows], cached.actions[chosen[:, None], rows], cached.rollout_features[chosen]
        )
        return PolicyPairs(views, *crowd.compute_labels(chosen, self.soft_labels))

    def evaluation_batch(self) -> PolicyViews:
        cached, count = self.cached_views, len(self.task.names)
        generator = torch.Generator(self.device).manual_seed(self.seed)
        sets = max(1, min(PREDICTION_STATE_COUNT, MAX_PREDICTION_TOKENS // count**2) // self.states)
        rows = torch.stack([self.draw_states(generator) for _ in range(sets)])
        truth = None if self.truth is None else self.truth[:count].to(self.device)
        return PolicyViews(
            cached.observations[rows], cached.actions[:count, rows], cached.rollout_features[:count], truth
        )


def _sample_rows_by_cluster(
    observations: Tensor, clusters: int, seed: int, generator: torch.Generator
) -> Tensor:
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import scale

    cluster_ids = torch.from_numpy(
        KMeans(clusters, random_state=seed).fit_predict(scale(observations.double().numpy()))
    )
    # A cluster is empty where the log has fewer distinct states than clusters; it then draws from all.
    membership = (cluster_ids == torch.arange(clusters)[:, None]) + 1e-12
    return membership.multinomial(
        len(observations) // clusters, replacement=True, generator=generator
    ).flatten()
