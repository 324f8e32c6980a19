"""AdamW whose update is a CUDA graph while the gradient tensors stay the same."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from opecast.utilities.cuda_graphs import CudaGraphRunner


class GraphedAdamW(torch.optim.Optimizer):
    """Computes what `torch.optim.AdamW(fused=True)` does, and reads its state.

    Unlike that class it leaves unscaling to the `GradScaler`, so Lightning can clip under mixed precision.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        # `fused` makes `load_state_dict` move the step counts to the parameters' device.
        super().__init__(
            params, {"lr": lr, "betas": betas, "eps": 1e-8, "weight_decay": weight_decay, "fused": True}
        )
        self._copied_rates: list[float] = []

    @cached_property
    def _runner(self) -> CudaGraphRunner:
        return CudaGraphRunner(self.param_groups[0]["params"][0].device)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure and closure()
        groups = self.param_groups
        # A graph reads the learning rates from the device, so that a scheduler does not invalidate it.
        if (rates := [group["lr"] for group in groups]) != self._copied_rates:
            if len(rates) != len(self._copied_rates):
                self._rates = [torch.zeros((), device=self._runner.device) for _ in rates]
            for tensor, rate in zip(self._rates, rates, strict=True):
                tensor.fill_(rate)
            self._copied_rates = rates
        gradients = tuple([parameter.grad for group in groups for parameter in group["params"]])
        settings = tuple([(group["betas"], group["eps"], group["weight_decay"]) for group in groups])
        self._runner.run(self._update_groups, gradients, settings, self.state)
        return loss

    @torch.no_grad()
    def _update_groups(self, *_graph_key: Any) -> None:
        for group, rate in zip(self.param_groups, self._rates, strict=True):
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                self.update_group(group, parameters, rate)

    def update_group(self, group: dict[str, Any], parameters: list[Any], learning_rate: Tensor) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = parameter.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = (
                    torch.zeros_like(parameter),
                    torch.zeros_like(parameter),
                )
        adamw(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=learning_rate,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )
