"""The aggregator's rival: a pairwise transformer over the workers, pre-trained on true returns across tasks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from opecast.estimation.ranking.aggregation import KINDS, Inputs

STEP_COUNT, BATCH_SIZE, WIDTH = 400, 64, 32


def build_pair_tokens(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Return (policies, policies, kinds, features) tokens, and the mask of the kinds that the task lacks."""
    gaps = inputs.values[:, :, None] - inputs.values[:, None]
    variances = inputs.covariances.diagonal(dim1=1, dim2=2)
    errors = (variances[:, :, None] + variances[:, None] - 2 * inputs.covariances).clamp_min(1e-6).sqrt()
    worker_features = torch.cat([inputs.worker_features, torch.eye(len(KINDS))[inputs.kind_rows]], 1)
    columns = torch.broadcast_tensors(
        gaps,
        (20 * gaps).asinh() / 2,
        (gaps / errors).asinh(),
        inputs.ood_rates[:, None],
        inputs.ood_rates,
        inputs.distances.log1p(),
        *worker_features.T[..., None, None],
    )
    tokens = torch.zeros(len(KINDS), *gaps.shape[1:], len(columns))
    tokens[inputs.kind_rows] = torch.stack(columns, -1).float()
    return tokens.movedim(0, 2), ~torch.isin(torch.arange(len(KINDS)), inputs.kind_rows)


class WorkerTransformer(nn.Module):
    """Maps the workers' tokens for two policies to the logit that the first has the higher return."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.1, batch_first=True, norm_first=True)
        self.embedding, self.head = nn.Linear(feature_count, WIDTH), nn.Linear(WIDTH, 1)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, tokens: Tensor, is_absent: Tensor) -> Tensor:
        votes = self.head(self.encoder(self.embedding(tokens), src_key_padding_mask=is_absent))[..., 0]
        return votes.masked_fill(is_absent, 0).sum(1)

    @torch.no_grad()
    def score_policies(self, inputs: Inputs) -> Tensor:
        """Return each policy's mean probability of beating the others."""
        tokens, is_absent = build_pair_tokens(inputs)
        logits = self(tokens.flatten(0, 1), is_absent.expand(len(tokens) ** 2, -1)).view(len(tokens), -1)
        return ((logits - logits.T) / 2).sigmoid().mean(1).double()


def train_transformer(tasks: Sequence[tuple[Inputs, Tensor]]) -> WorkerTransformer:
    torch.manual_seed(0)
    parts = []
    for inputs, truth in tasks:
        (tokens, is_absent), is_better = build_pair_tokens(inputs), truth[:, None] > truth
        pairs = torch.stack([tokens[is_better], tokens.transpose(0, 1)[is_better]], 1)
        parts.append((pairs, is_absent.expand(len(pairs), 2, -1)))
    pairs, masks = map(torch.cat, zip(*parts, strict=True))
    model = WorkerTransformer(pairs.shape[-1])
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=STEP_COUNT)
    for rows in torch.randint(len(pairs), (STEP_COUNT, BATCH_SIZE)):
        forward, backward = model(pairs[rows].flatten(0, 1), masks[rows].flatten(0, 1)).view(-1, 2).T
        optimizer.zero_grad()
        nn.functional.softplus((backward - forward) / 2).mean().backward()
        optimizer.step()
        schedule.step()
    return model.eval()
