"""Scoring the batches of a streamed log with the models that its sample trained."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from opecast.data.bandit.batches import Queries
from opecast.data.bandit.folds import FOLD_COUNT, split_members
from opecast.data.recommender.streams import Batch, StreamedLog
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.predictions import average_under_target, get_target_slots
from opecast.estimation.bandit.weights import MAX_WEIGHT
from opecast.estimation.recommender.buckets import Totals, hash_units
from opecast.functional.uncertainty import Decomposition, decompose_variance, predict_hardness
from opecast.workflows.assess.models import Models

QUERY_COUNT = 4096
# Prediction is most of a pass, and two members of one fold are the fewest that give an epistemic variance.
SCORING_MEMBER_COUNT = 2


class BatchScorer:
    """No row is predicted by a model that saw it: the sample's rows keep their cross-fitted predictions."""

    def __init__(
        self,
        stream: StreamedLog,
        sampled: Assessor,
        models: Models,
        groupings: Sequence[str | None],
        device: torch.device,
    ) -> None:
        self.stream, self.sampled, self.models, self.groupings = stream, sampled, models, groupings
        self.log, self.device = sampled.log, device
        self.action_table = torch.from_numpy(models.encoding.build_action_table()).to(device)
        self.action_codes = models.encoding.get_action_codes(self.log.labels or ())

    def iterate_scores(self, shard_index: int) -> Iterator[tuple[Totals, pa.Table]]:
        """Yield the totals and the lines of rows.parquet of each batch in a shard."""
        rng = np.random.default_rng([self.sampled.seed, shard_index])
        features = self.log.features[self.models.encoding.contexts.columns]
        for batch in self.stream.iterate_batches(self.stream.dataset.shards[shard_index], features):
            first = split_members(self.models.ensemble.members)[rng.integers(FOLD_COUNT)].start
            evidence, rows = self._score_batch(batch, slice(first, first + SCORING_MEMBER_COUNT))
            buckets = [
                hash_units(self._read_units(batch, column), len(batch.rewards), rng)
                for column in self.groupings
            ]
            yield Totals.summarize_rows(evidence, torch.from_numpy(np.stack(buckets))), rows

    def _read_units(self, batch: Batch, column: str | None) -> pd.Series | None:
        is_day = column == self.log.time or column in self.log.date_columns
        if column and is_day and (batch.table.has_dates(column) or batch.table.has_numeric_dates(column)):
            return pd.Series(batch.table.dates(column, allow_missing=True)).dt.floor("D")
        return None if column is None else batch.table.frame[batch.table.resolve(column)]

    @torch.no_grad()
    def _predict_rewards(self, batch: Batch, actions: np.ndarray, members: slice) -> Decomposition:
        ensemble = self.models.ensemble.to(self.device)
        contexts = torch.from_numpy(self.models.encoding.contexts.transform(batch.features)).to(self.device)
        codes, size = (
            torch.from_numpy(self.action_codes[actions]).to(self.device),
            max(1, QUERY_COUNT // actions.shape[1]),
        )
        moments = (
            ensemble.predict_step(Queries(None, members, rows, self.action_table[slots], None))
            for rows, slots in zip(contexts.split(size), codes.split(size), strict=True)
        )
        parts = [torch.stack(decompose_variance(each.means, each.variances)) for each in moments]
        return Decomposition(*torch.cat(parts, 1).cpu())

    def _score_batch(self, batch: Batch, members: slice) -> tuple[dict[str | None, Evidence], pa.Table]:
        """Return each target's evidence, with the logger's last under None."""
        log, sample_indices = self.log, self.stream.sample_indices
        actions = np.hstack([batch.actions[:, None], *(target.actions for target in batch.targets.values())])
        is_known = actions < len(self.action_codes)
        actions *= is_known
        is_unlogged = torch.from_numpy(~is_known | (log.action_counts == 0)[actions])
        offsets = torch.from_numpy(log.compute_cost_offsets(actions) * is_known)
        # A target that takes the logged action already predicts it, and any other gives that residual no weight.
        matching = (actions[:, 1:] == actions[:, :1]).argmax(1)[:, None]
        indices = torch.from_numpy(np.hstack([matching, np.indices(actions[:, 1:].shape)[1]]))
        predictions = self._predict_rewards(batch, actions[:, 1:], members)
        uncertainty = Decomposition(*(part.gather(1, indices) for part in predictions))
        sampled = slice(*np.searchsorted(sample_indices, [batch.offset, batch.offset + len(actions)]))
        sampled_rows = torch.from_numpy(sample_indices[sampled] - batch.offset)

        def keep_cross_fitted(values: Tensor, cross_fitted: Tensor) -> Tensor:
            return values.index_put((sampled_rows,), cross_fitted[sampled])

        predicted = keep_cross_fitted(uncertainty.mean[:, 0], self.sampled.logging.evidence.predicted)
        zeros, noise = torch.zeros_like(predicted), uncertainty.aleatoric[:, 0] + uncertainty.epistemic[:, 0]
        rewards, sample_weights = torch.tensor(batch.rewards), torch.tensor(batch.sample_weights)
        logging = Evidence(rewards, zeros + 1, predicted, noise, predicted, zeros, zeros)
        logging = logging._replace(sample_weights=sample_weights, cost_offsets=offsets[:, 0])
        evidence: dict[str | None, Evidence] = {}
        tables = []
        for name, slots in get_target_slots(batch.targets).items():
            target = batch.targets[name]
            direct, epistemic, aleatoric = average_under_target(uncertainty, slots, target)
            mass = torch.tensor(target.mass)
            unlogged = mass * is_unlogged[:, slots]
            evidence[name] = scored = logging._replace(
                weights=torch.from_numpy(target.at_logged / batch.propensities).clamp_max(MAX_WEIGHT),
                direct=keep_cross_fitted(direct, self.sampled.estimates[name].evidence.direct),
                unlogged=unlogged.sum(1),
                direct_unlogged=(unlogged * uncertainty.mean[:, slots]).sum(1),
                cost_offsets=(mass * offsets[:, slots]).sum(1),
            )
            values = {
                "predicted": scored.add_costs(scored.direct),
                "epistemic": epistemic,
                "aleatoric": aleatoric,
                "hardness": predict_hardness(self.models.hardness, epistemic, aleatoric),
                "weight": scored.weights,
                "term": scored.add_costs(scored.direct + scored.weights * scored.residuals),
            }
            labels = {"file": batch.table.name} if len(self.stream.dataset.paths) > 1 else {}
            columns = {"row": batch.table.frame.index.to_numpy()} | {
                key: pa.DictionaryArray.from_arrays(np.zeros(len(actions), np.int16), [label])
                for key, label in (labels | {"target": name}).items()
            }
            tables.append(pa.table(columns | {key: each.float().numpy() for key, each in values.items()}))
        return evidence | {None: logging}, pa.concat_tables(tables)
