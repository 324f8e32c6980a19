"""An ensemble of preference models on fixed embeddings (DataCOPE, appendix F.2)."""

from typing import Any, cast

import pandas as pd
import torch
from torch import Tensor, nn

from opecast.data.bandit.batches import Moments
from opecast.data.bandit.folds import FOLD_COUNT, split_members
from opecast.data.preferences.batches import PairQueries, Pairs
from opecast.data.preferences.inputs import (
    DEFAULT_MODEL,
    STYLE_SIZE,
    TEXT_FEATURE_STD,
    PairInputs,
    build_pair_inputs,
)
from opecast.data.preferences.pairs import read_pairs
from opecast.data.preferences.records import PairSource
from opecast.functional.bayesian_logistic import sample_logistic_weights
from opecast.functional.likelihoods import compute_bernoulli_log_mass, compute_bernoulli_moments
from opecast.functional.uncertainty import decompose_variance
from opecast.lightning_modules.early_stopped import EarlyStoppedEnsemble
from opecast.nn.stacked import ALL, StackedMLP
from opecast.utilities.errors import InputError
from opecast.utilities.fingerprint import derive_seed

MAX_LINEAR_PAIRS, MAX_LINEAR_FLOATS = 20_000, 2**24
# A text feature's difference d also enters as tanh(d / SATURATION_SCALE), so that the model includes "longer wins".
SATURATION_SCALE = 0.2


class PreferenceEnsemble(EarlyStoppedEnsemble):
    """Each member gives a response a reward r, and P(first wins) = sigmoid(r(first) - r(second) + w·d).

    The features d change sign when the responses are swapped. Their weights w are set before training by Bayesian
    logistic regression, and the perceptrons r learn the remainder. Each member predicts with its own posterior sample.

    Args:
        spec: The DataModule's scaler and the name of its embedding model.
        members: A multiple of the 5 folds.
        hidden: Widths of the hidden layers.
        patience: Epochs without a gain on held-out pairs before training stops.
        backbone: Builds one member as `backbone(input_size, output_size)`, in place of the perceptron.
        plain: Whether to omit w·d, which leaves Bradley-Terry networks. A backbone implies it.
    """

    linear_weights: Tensor
    linear_deviations: Tensor

    def __init__(
        self,
        spec: dict[str, Any],
        members: int = 50,
        hidden: tuple[int, ...] = (32,),
        learning_rate: float = 1e-2,
        weight_decay: float = 0.1,
        patience: int = 3,
        backbone: type[nn.Module] | None = None,
        plain: bool = False,
    ) -> None:
        super().__init__(members, learning_rate, weight_decay, patience)
        self.set_plain_network([len(spec["scaler"][0]), *hidden, 1], backbone)
        self.save_hyperparameters(logger=False)
        self.spec, self.is_plain = spec, plain or backbone is not None
        self.input_size = len(spec["scaler"][0])
        self.embedding_size = self.input_size - (2 if spec["embedding_model"] else 0)
        if not self.is_plain:
            size = self._build_linear_features(torch.zeros(2, self.input_size + STYLE_SIZE)).shape[-1]
            for name in ("linear_weights", "linear_deviations"):
                self.register_buffer(name, torch.zeros(members, size, 1))
            for net in (self.net, self.average, self.best):
                nn.init.zeros_(cast(StackedMLP, net).weights[-1])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of the first release is plain, and has no argument that says so."""
        super().on_load_checkpoint(checkpoint)
        if not self.is_plain and "linear_weights" not in checkpoint["state_dict"]:
            self.is_plain = self.hparams["plain"] = True
            del self.linear_weights, self.linear_deviations

    def on_train_start(self) -> None:
        super().on_train_start()
        data = getattr(self.trainer, "datamodule", None)
        if not self.is_plain and self.trainer.ckpt_path is None and hasattr(data, "sample_rows"):
            self._fit_linear_weights(data)

    def _fit_linear_weights(self, data: Any) -> None:
        pairs, fold_ids = data.sample_rows(min(MAX_LINEAR_PAIRS, MAX_LINEAR_FLOATS // self.input_size))
        features = self._build_linear_features(pairs.features[pairs.rows[0]]).cpu()
        labels = pairs.first_wins[pairs.rows[0]].cpu()
        generator = torch.Generator().manual_seed(derive_seed(data.seed, "linear"))
        for fold, members in enumerate(split_members(self.members)):
            rows = torch.from_numpy(fold_ids != fold)
            mode, deviations = sample_logistic_weights(
                features[rows], labels[rows], self.embedding_size, self.members // FOLD_COUNT, generator
            )
            self.linear_weights[members, :, 0].copy_(mode)
            self.linear_deviations[members, :, 0].copy_(deviations)

    def _build_linear_features(self, responses: Tensor) -> Tensor:
        """Map (..., 2, size) to the differences of the embedding, of the cosine with the prompt and of the style."""
        differences = responses[..., 0, :] - responses[..., 1, :]
        embedding, others, styles = differences.tensor_split([self.embedding_size, self.input_size], -1)
        text = torch.cat([others[..., :1] / TEXT_FEATURE_STD, styles], -1)
        return torch.cat([embedding, text, (text / SATURATION_SCALE).tanh()], -1)

    def scale_features(self, pairs: PairInputs) -> Tensor:
        centre, scale = torch.tensor(self.spec["scaler"])
        if (pairs.model, pairs.features.shape[-1]) != (self.spec["embedding_model"], len(centre)):
            raise InputError("These pairs have another embedding model or size than the training pairs.")
        features = torch.cat([torch.from_numpy(pairs.features), torch.from_numpy(pairs.styles)], -1)
        features[..., : self.input_size].sub_(centre).div_(scale)
        return features

    def _compute_logits(self, net: nn.Module, pairs: Pairs, members: slice) -> Tensor:
        responses = pairs.features.index_select(0, pairs.rows.flatten()).unflatten(0, pairs.rows.shape)
        rewards = net(responses.flatten(1, 2)[..., : self.input_size], members)[..., 0].float()
        logits = rewards[:, 0::2] - rewards[:, 1::2]
        if self.is_plain:
            return logits
        weights = self.linear_weights[members]
        if net is self.best:
            weights = weights + self.linear_deviations[members]
        return logits + (self._build_linear_features(responses) @ weights)[..., 0]

    def compute_log_likelihood(self, net: nn.Module, rows: Pairs, members: slice) -> Tensor:
        return compute_bernoulli_log_mass(
            self._compute_logits(net, rows, members), rows.first_wins[rows.rows]
        )

    def get_outcomes(self, batch: PairQueries) -> Pairs | None:
        return batch.pairs if batch.labelled else None

    def predict_step(self, batch: PairQueries) -> Moments:
        rows = batch.pairs.rows[0]
        means, variances = compute_bernoulli_moments(
            self._compute_logits(self.best, batch.pairs, batch.members).double()[..., None]
        )
        return Moments(rows, means, variances, batch.pairs.first_wins[rows] if batch.labelled else None)

    @torch.no_grad()
    def predict(self, pairs: PairSource, cache: str | None = None) -> pd.DataFrame:
        """For new pairs, the probability that the first response wins, and its epistemic and aleatoric variance."""
        inputs = build_pair_inputs(
            read_pairs(pairs, "the new pairs"), self.spec["embedding_model"] or DEFAULT_MODEL, cache
        )
        parts = []
        for features in self.scale_features(inputs).to(self.device).split(1024):
            rows = torch.arange(len(features), device=self.device)[None]
            moments = self.predict_step(PairQueries(Pairs(rows, features, features.new_empty(0)), ALL, False))
            parts.append(torch.cat(decompose_variance(moments.means, moments.variances), 1))
        return pd.DataFrame(torch.cat(parts).cpu().numpy(), columns=["first_wins", "epistemic", "aleatoric"])
