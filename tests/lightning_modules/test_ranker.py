import pytest
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import nn

from opecast.callbacks.ranking_quality import RankingQuality
from opecast.datamodules.policy_pairs import PolicyPairDataModule
from opecast.lightning_modules.ranker import PolicyRanker
from opecast.nn.comparison import ComparisonTransformer
from opecast.runs.options import RunOptions
from opecast.runs.run import Run


@pytest.mark.parametrize("paired", [False, True])
def test_the_pct_equals_torchs_encoder_and_ignores_the_order_of_states(paired):
    torch.manual_seed(0)
    net = ComparisonTransformer(5, 2, width=16, layers=2, heads=2, paired=paired)
    for parameter in net.parameters():
        nn.init.normal_(parameter, std=0.3)
    states, actions = torch.randn(9, 5), torch.randn(3, 9, 2)
    stock = nn.TransformerEncoder(net.layers[0], 2, enable_nested_tensor=False)
    stock.layers = net.layers
    as_first, as_second = net.encode_policies(states, actions)
    tokens = net.build_tokens(as_first[[0, 2]], as_second[[1, 0]])
    assert tokens.shape[1] == 1 + (9 if paired else 18)
    logits = net(states, actions)
    torch.testing.assert_close(logits[[0, 2], [1, 0]], net.head(stock(tokens)[:, 0])[:, 0])
    shuffled = torch.randperm(9)
    torch.testing.assert_close(net(states[shuffled], actions[:, shuffled]), logits)


@pytest.mark.parametrize("network", ["paired", "paper", "sopr-t"])
@pytest.mark.parametrize("label_source", ["deployed", "estimates"])
def test_each_network_learns_from_actions_alone(example, network, label_source):
    reverse = {name: -value for name, value in example.returns.items()}
    labels = {
        "deployed": example.returns,
        "estimates": {"a": example.returns, "b": example.returns, "c": reverse},
    }
    pairs = PolicyPairDataModule(
        *example[:2],
        truth=example.returns,
        states=8,
        clusters=2,
        policies_per_step=4,
        **{label_source: labels[label_source]},
    )
    quality = RankingQuality()
    with Run("test", RunOptions(), {}, {}) as run:
        ranker = run.fit(
            "ranker",
            lambda: PolicyRanker(pairs.spec, network, 16, learning_rate=5e-3),
            pairs,
            150,
            validate=False,
        )
        run.predict(ranker, pairs, [quality])
    assert quality.results["spearman"] > 0.9
    if label_source == "estimates":
        assert ranker.slopes()["c"] < 0.2 < 1 < ranker.slopes()["a"]


def test_the_rankers_labels_and_forward_pass_stay_on_the_device(example):
    pairs = PolicyPairDataModule(*example[:2], deployed=example.returns, outlooks=torch.rand(6, 2))
    views = move_data_to_device(pairs.training_batch(torch.Generator()).views, "meta")
    ranker = PolicyRanker(pairs.spec).to("meta")
    labels, _ = pairs.crowd.to("meta").compute_labels(torch.arange(6, device="meta"))
    assert (ranker.crowd(ranker(views)) - labels).device.type == "meta"
