"""The policy ranker: a comparison network, trained through the crowd layer."""

from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from opecast.data.ranking.batches import Comparisons, PolicyPairs, PolicyViews
from opecast.data.ranking.crowd import DEPLOYED
from opecast.functional.ranking import (
    compute_luce_scores,
    compute_mean_win_probability,
    compute_quantile_positions,
)
from opecast.lightning_modules.base import Module
from opecast.nn.comparison import ComparisonTransformer
from opecast.nn.crowd import CrowdLayer
from opecast.nn.scaling import Scaler
from opecast.nn.scoring import ScoringTransformer
from opecast.optim.adamw import GraphedAdamW
from opecast.utilities.errors import InputError
from opecast.utilities.hardware import limit_threads

# The crowd layer and the shortcut are a few scalars that must change by about 1.
SCALAR_LEARNING_RATE, SHORTCUT_SCALE = 0.01, 10.0


class PolicyRanker(Module):
    """Learns which of two policies is better, from workers' labels or from deployed policies' true returns.

    Where the spec has rollout features, each token carries them beside the action, and the first also has a learned
    shortcut to the logit. That is what lets a frozen ranker judge policies unlike those it was trained on.

    Args:
        spec: From the DataModule.
        network: `paired` is the PCT with one token per state, `paper` the PCT with two, and `sopr-t` the baseline.
        width: Of the tokens.
        layers: Of the PCT.
        heads: Of attention.
        scoring: By mean win probability, or by Luce spectral rank aggregation.
        learning_rate: Adam's, at its peak.
        weight_decay: On the network's weights.
        restraint: A penalty on the network's squared logits, which leaves to the shortcut what it can explain.
    """

    reference: Tensor
    scoring: str

    def __init__(
        self,
        spec: dict[str, Any],
        network: Literal["paired", "paper", "sopr-t"] = "paired",
        width: int = 64,
        layers: int = 2,
        heads: int = 2,
        scoring: Literal["mean", "aggregate"] = "mean",
        learning_rate: float = 1e-3,
        weight_decay: float = 0.1,
        restraint: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.spec, self.scoring, self.restraint = spec, scoring, restraint
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.observations, self.actions = Scaler(spec["observations"]), Scaler(spec["actions"])
        self.register_buffer("reference", torch.tensor(spec["outlooks"]), persistent=False)
        sizes = spec["observation_size"], spec["action_size"] + len(spec["outlooks"])
        self.net: ComparisonTransformer | ScoringTransformer
        if network == "sopr-t":
            self.net = ScoringTransformer(*sizes, spec["clusters"], width, heads)
        else:
            self.net = ComparisonTransformer(*sizes, width, layers, heads, paired=network == "paired")
        nn.init.zeros_(self.net.head[-1].weight)  # type: ignore[arg-type]
        self.shortcut = nn.Parameter(torch.zeros(()))
        self.crowd = CrowdLayer([worker == DEPLOYED for worker in spec["workers"]])

    def configure_optimizers(self) -> Any:
        scalars = {
            "params": [self.shortcut, *self.crowd.parameters()],
            "lr": SCALAR_LEARNING_RATE,
            "weight_decay": 0.0,
        }
        groups = [{"params": self.net.parameters()}, scalars]
        return self.add_schedule(GraphedAdamW(groups, self.learning_rate, weight_decay=self.weight_decay))

    def forward(self, views: PolicyViews) -> Tensor:
        """The logit that each row's policy beats each column's, from one set of states."""
        return torch.add(*self.compute_logit_terms(views))

    def compute_logit_terms(self, views: PolicyViews) -> tuple[Tensor, Tensor]:
        """The network's part of the logits, and the shortcut's."""
        positions = [
            compute_quantile_positions(column, known) - 0.5
            for column, known in zip(views.rollout_features.T, self.reference, strict=True)
        ]
        features = torch.stack(positions, dim=-1) if positions else views.rollout_features
        repeated = 4 * features[:, None].expand(-1, len(views.observations), -1)
        logits = self.net(
            self.observations(views.observations), torch.cat([self.actions(views.actions), repeated], -1)
        )
        shortcut = SHORTCUT_SCALE * self.shortcut * features[:, :1].sum(-1)
        return (logits - logits.T) / 2, shortcut[:, None] - shortcut

    def slopes(self) -> dict[str, float]:
        """Each worker's learned reliability."""
        return dict(zip(self.spec["workers"], self.crowd.slopes.tolist(), strict=True))

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        # The steps are too small to gain from threads, and with one, no sum depends on the core count.
        with limit_threads(1):
            super().optimizer_step(*args, **kwargs)

    def training_step(self, batch: PolicyPairs, batch_idx: int) -> Tensor:
        network_logits, shortcut_logits = self.compute_logit_terms(batch.views)
        predicted = self.crowd(network_logits + shortcut_logits)
        total = binary_cross_entropy_with_logits(predicted, batch.labels, batch.weights, reduction="sum")
        loss = total / batch.weights.sum().clamp_min(1)
        loss = loss + self.restraint * network_logits.square().mean()
        if self.is_epoch_end(self.global_step + 1):
            slopes = {f"slope/{worker}": slope for worker, slope in self.slopes().items()}
            self.log_dict({"loss": loss, **slopes}, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def predict_step(self, views: PolicyViews, *_: Any) -> Comparisons:
        if views.rollout_features.shape[1] != len(self.reference):
            raise InputError(
                "This ranker reads a dynamics model's rollout features: use it with `opecast rank --ranker`."
            )
        if len(views.actions) == 1:
            wins = views.actions.new_full((1, 1), 0.5, dtype=torch.float64)
        else:
            sets = zip(views.observations, views.actions.transpose(0, 1), strict=True)
            with torch.autocast(self.device.type, enabled=False):
                logits = torch.stack([self(PolicyViews(*each, views.rollout_features)) for each in sets])
            wins = logits.double().mean(0).sigmoid()
        return Comparisons(
            compute_luce_scores(wins) if self.scoring == "aggregate" else compute_mean_win_probability(wins),
            wins,
        )

    def validation_step(self, views: PolicyViews, *_: Any) -> Any:
        return self.predict_step(views)

    def test_step(self, views: PolicyViews, *_: Any) -> Any:
        return self.predict_step(views)
