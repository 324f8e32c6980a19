"""One training step of the ensemble, against a loop over members and the torch.func tutorial's vmap.

    python -m benchmarks.ensemble_step [--accelerator gpu] [--precision bf16-mixed]

All three train the same 11-64-64-9 mixture-density members on the same rows, through the Lightning Trainer.
"""

import argparse
import copy
import logging
import statistics
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

from opecast.data.bandit.tables import Columns, read_bandit_log
from opecast.datamodules.logged import LoggedDataModule
from opecast.functional.likelihoods import MIN_SIGMA
from opecast.lightning_modules.reward_ensemble import RewardEnsemble

WARMUP_LAPS, ROUNDS = 4, 3
MULTIPLY_COUNT = 11 * 64 + 64 * 64 + 64 * 9


class Baseline(LightningModule):
    def __init__(self, spec: dict, members: int, vectorised: bool) -> None:
        super().__init__()
        self.members, self.hparams.spec = members, spec
        self.encoding = RewardEnsemble(spec).encoding
        networks = [
            nn.Sequential(nn.Linear(11, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 9))
            for _ in range(members)
        ]
        self.networks = self.template = None
        if vectorised:
            stacked, _ = stack_module_state(networks)
            self.names, self.stacked = list(stacked), nn.ParameterList(stacked.values())
            self.template = [copy.deepcopy(networks[0]).to("meta")]
        else:
            self.networks = nn.ModuleList(networks)

    def training_step(self, batch) -> torch.Tensor:
        inputs = torch.cat([batch.train.contexts, batch.train.action_inputs], -1)
        if self.networks:
            outputs = torch.stack(
                [network(rows) for network, rows in zip(self.networks, inputs, strict=True)]
            )
        else:
            parameters = dict(zip(self.names, self.stacked, strict=True))
            outputs = vmap(lambda own, rows: functional_call(self.template[0], own, rows))(parameters, inputs)
        logits, means, spreads = outputs.float().chunk(3, dim=-1)
        sigmas = nn.functional.softplus(spreads) + MIN_SIGMA
        scores = (batch.train.rewards[..., None] - means) / sigmas
        return -torch.logsumexp(logits.log_softmax(-1) - sigmas.log() - 0.5 * scores**2, -1).mean(1).sum()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


class StepTimer(Callback):
    def __init__(self, seconds: float) -> None:
        self.seconds, self.times = seconds, []

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_) -> None:
        # A GPU works while Python prepares the next step, so it is waited for only between laps.
        on_gpu = module.device.type == "cuda"
        self.lap = 10 if on_gpu else 1
        if trainer.global_step % self.lap:
            return
        if on_gpu:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        trainer.should_stop = (
            len(self.times) > 2 * WARMUP_LAPS and self.times[-1] - self.times[WARMUP_LAPS] > self.seconds
        )


def measure_step_milliseconds(
    module: LightningModule, data: LoggedDataModule, args: argparse.Namespace
) -> float:
    timer = StepTimer(args.seconds)
    layout = {"accelerator": args.accelerator, "devices": 1, "precision": args.precision}
    silent = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(callbacks=[timer], limit_val_batches=0, max_epochs=1, **layout, **silent).fit(
        module, datamodule=data
    )
    return 1000 * float(np.median(np.diff(timer.times[WARMUP_LAPS:]))) / timer.lap


def measure_matmul_rate(device: str) -> float:
    """GFLOP/s of one large float32 product."""
    size = 2048 if device == "cpu" else 8192
    matrix, times = torch.randn(size, size, device=device), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--accelerator", default="cpu", choices=["cpu", "gpu"])
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each measurement")
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        rng.normal(size=(10_000, 12)), columns=[*(f"x{i}" for i in range(10)), "dose", "reward"]
    )
    log = read_bandit_log(frame, Columns(["x*"], "dose", "reward", continuous=True))
    peak = measure_matmul_rate("cuda" if args.accelerator == "gpu" else "cpu")
    rows = []
    for members in (10, 100):
        for batch in (64, 353, 2048):
            data = LoggedDataModule(log, batch_size=batch, steps_per_epoch=10**6)
            module_classes = (
                partial(Baseline, vectorised=False),
                partial(Baseline, vectorised=True),
                partial(RewardEnsemble, hidden=(64, 64), plain=True),
            )
            # The three take turns, so that a busy moment on the machine does not fall on one of them.
            rounds = [
                [measure_step_milliseconds(cls(data.spec, members), data, args) for cls in module_classes]
                for _ in range(ROUNDS)
            ]
            loop, tutorial, ours = np.median(rounds, axis=0)
            # Forward, weight gradients, and input gradients for all but the first layer.
            rate = 2 * (3 * MULTIPLY_COUNT - 11 * 64) * members * batch / ours / 1e6
            rows.append((members, batch, loop, tutorial, ours, min(loop, tutorial) / ours, rate / peak))
    columns = [
        "members",
        "batch",
        "loop ms",
        "tutorial ms",
        "opecast ms",
        "speed-up",
        "fraction of matmul rate",
    ]
    table = pd.DataFrame(rows, columns=columns)
    print(table.round(2).to_string(index=False))
    print(f"Matrix-product rate: {peak:.0f} GFLOP/s")
    for label, part in (("all", table), ("100 members", table[table["members"] == 100])):
        print(f"Geometric mean, {label}: {statistics.geometric_mean(part['speed-up']):.2f}x")


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning")
    main()
