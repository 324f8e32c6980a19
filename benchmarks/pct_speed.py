"""The PCT against `nn.TransformerEncoder`, side by side on one core: `python -m benchmarks.pct_speed`."""

import time
from contextlib import nullcontext

import torch
from torch import nn

from opecast.nn.comparison import ComparisonTransformer
from opecast.utilities.hardware import use_fast_matmul

CPU = torch.device("cpu")


def measure_seconds(work, repeats: int = 5) -> float:
    work()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def print_pct_rates(policies: int = 5, states: int = 256) -> None:
    """Both sides get the same weights and tokens, and give the same logits."""
    torch.manual_seed(0)
    observations, actions = torch.randn(states, 17), torch.randn(policies, states, 6)
    net = ComparisonTransformer(17, 6, width=64, layers=2, heads=2, paired=False)
    encoder = nn.TransformerEncoder(net.layers[0], 2, enable_nested_tensor=False)
    encoder.layers = net.layers
    first, second = (~torch.eye(policies, dtype=torch.bool)).nonzero().T

    def run_stock():
        as_first, as_second = net.encode_policies(observations, actions)
        return net.head(encoder(net.build_tokens(as_first[first], as_second[second]))[:, 0])[:, 0]

    def run_opecast():
        return net(observations, actions)[first, second]

    torch.testing.assert_close(run_opecast(), run_stock(), atol=1e-4, rtol=1e-4)
    for label, model, tuned in (("nn.TransformerEncoder", run_stock, False), ("opecast", run_opecast, True)):
        with use_fast_matmul(CPU) if tuned else nullcontext():
            net.train()
            training = measure_seconds(lambda model=model: model().sum().backward())
            net.eval()
            inference = measure_seconds(torch.no_grad()(model))
        print(
            f"PCT, {label}: {len(first) / training:.0f} pairs a second in training, "
            f"{len(first) / inference:.0f} in inference"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_pct_rates()
