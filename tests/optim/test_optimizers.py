import pytest
import torch
from torch import nn

from opecast.optim.adamw import GraphedAdamW
from opecast.optim.muon import MuonAdamW


def run_steps(build_optimizer, shape):
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.randn(shape, generator=generator))
    initial, optimizer = weight.detach().clone(), build_optimizer(weight)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for _ in range(5):
        weight.grad = torch.randn(shape, generator=generator)
        optimizer.step()
        scheduler.step()
    return weight.detach() - initial


def test_adamw_matches_torch_under_a_scheduler():
    ours, expected = (
        run_steps(lambda weight, cls=cls: cls([weight], 0.1, weight_decay=0.3), (3, 4))
        for cls in (GraphedAdamW, torch.optim.AdamW)
    )
    torch.testing.assert_close(ours, expected)


def test_muon_matches_torch_on_one_matrix():
    ours = run_steps(
        lambda weight: MuonAdamW([{"params": [weight], "muon_scale": 2}], 0.05, weight_decay=0.2), (1, 8, 8)
    )
    expected = run_steps(
        lambda weight: torch.optim.Muon([weight], 0.1, 0.1, momentum=0.9, ns_steps=4), (8, 8)
    )
    # torch iterates in bfloat16.
    assert ours[0].numpy() == pytest.approx(expected.numpy(), abs=0.01)
