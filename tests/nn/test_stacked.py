import pytest
import torch
from torch import nn

from opecast.nn.stacked import ACTIVATIONS, StackedMLP
from opecast.nn.stacked_module import StackedModule


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("input_members", [1, 3])
def test_explicit_gradients_match_finite_differences(activation, input_members):
    torch.manual_seed(0)
    net = StackedMLP(3, [2, 4, 3, 2], activation).double()
    inputs = torch.randn(input_members, 5, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda inputs, *_: net(inputs), (inputs, *net.parameters()))


def test_stacked_module_equals_a_loop_over_its_members():
    modules = [
        nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.GELU(), nn.Linear(4, 1)) for _ in range(3)
    ]
    stacked, inputs = StackedModule(modules), torch.randn(3, 8, 2)
    outputs = stacked(inputs[1:], slice(1, 3))
    assert stacked.buffer_0[0].eq(0).all()
    torch.testing.assert_close(outputs, torch.stack([modules[index](inputs[index]) for index in (1, 2)]))
    torch.testing.assert_close(stacked.buffer_0[2], modules[2][1].running_mean)
