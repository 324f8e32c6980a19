"""PoRank's Policy Comparison Transformer (PCT)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# Tokens run at a time: they stay in a CPU's cache, and memory does not grow with the number of pairs.
CHUNK_TOKEN_COUNT = 2048


def build_encoder_layers(layer_count: int, width: int, heads: int) -> nn.ModuleList:
    return nn.ModuleList(
        nn.TransformerEncoderLayer(width, heads, 2 * width, dropout=0.0, batch_first=True, norm_first=True)
        for _ in range(layer_count)
    )


def apply_feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    return hidden + layer.linear2(layer.linear1(layer.norm2(hidden)).relu())


def apply_layer(layer: Any, tokens: Tensor) -> Tensor:
    """What `layer` computes for (sequences, tokens, width), without its changes of memory layout."""
    attention = layer.self_attn
    projected = functional.linear(layer.norm1(tokens), attention.in_proj_weight, attention.in_proj_bias)
    query, key, value = (
        part.transpose(1, 2) for part in projected.unflatten(-1, (3, attention.num_heads, -1)).unbind(2)
    )
    mixed = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
    return apply_feed_forward(layer, tokens + attention.out_proj(mixed))


def apply_layer_to_first_token(layer: Any, tokens: Tensor) -> Tensor:
    """`encode(layer, tokens)[:, 0]`.

    With one query, the key projection can be applied to that query and the value projection to the pooled
    tokens, so no token is projected at all.
    """
    attention, normed = layer.self_attn, layer.norm1(tokens)
    weights = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
    biases = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, -1))
    query = torch.einsum("sw,hdw->shd", normed[:, 0], weights[0]) + biases[0]
    probe = torch.einsum("shd,hdw->shw", query, weights[1]) * attention.head_dim**-0.5
    pooled = (probe @ normed.mT).softmax(-1) @ normed
    mixed = torch.einsum("shw,hdw->shd", pooled, weights[2]) + biases[2]
    return apply_feed_forward(layer, tokens[:, 0] + attention.out_proj(mixed.flatten(1)))


class ComparisonTransformer(nn.Module):
    """Reads two policies' actions at the same states, and gives the logit that the first is the better.

    In the paper's form each state gives two tokens, marked as the first policy's and the second's. With
    `paired`, it gives one that holds both actions. Nothing encodes position, so the order of the states has no effect.
    """

    def __init__(
        self, state_size: int, action_size: int, width: int, layers: int, heads: int, paired: bool
    ) -> None:
        super().__init__()
        self.paired = paired
        self.states = nn.Linear(state_size, width, bias=False)
        self.choices = nn.Linear(action_size, 2 * width if paired else width, bias=False)
        self.markers = nn.Parameter(0.5 * torch.randn(2, width))
        self.aggregation = nn.Parameter(0.5 * torch.randn(1, 1, width))
        self.layers = build_encoder_layers(layers, width, heads)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 1, bias=False))

    def encode_policies(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Each policy's encodings as the first of a pair and as the second. All of its pairs share them."""
        encoded, shared = self.choices(actions), self.states(states)
        first, second = encoded.chunk(2, dim=-1) if self.paired else (encoded, encoded)
        return first + shared + self.markers[0], second + shared + self.markers[1]

    def build_tokens(self, first: Tensor, second: Tensor) -> Tensor:
        policy_tokens = [first + second] if self.paired else [first, second]
        return torch.cat([self.aggregation.expand(len(first), -1, -1), *policy_tokens], dim=1)

    def compare(self, tokens: Tensor) -> Tensor:
        *early, last = self.layers
        for layer in early:
            tokens = apply_layer(layer, tokens)
        return self.head(apply_layer_to_first_token(last, tokens))[:, 0].float()

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        """Logits (policies, policies), from states (states, size) and actions (policies, states, size)."""
        policy_count = len(actions)
        as_first, as_second = self.encode_policies(states, actions)
        pairs = torch.arange(policy_count * (policy_count - 1), device=states.device)
        first = pairs % policy_count
        second = (first + 1 + pairs // policy_count) % policy_count
        on_cpu = states.device.type == "cpu"
        size = max(1, CHUNK_TOKEN_COUNT * (1 if on_cpu else 256) // len(states))
        logits = [
            self.compare(
                self.build_tokens(as_first.index_select(0, rows), as_second.index_select(0, columns))
            )
            for rows, columns in zip(first.split(size), second.split(size), strict=True)
        ]
        return torch.zeros(policy_count, policy_count, device=states.device).index_put(
            (first, second), torch.cat(logits)
        )
