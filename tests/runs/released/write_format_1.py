"""Writes the contents of format-1.tar.xz, the fixtures of commit 39a4379. All of the data is simulated.

Run it in an empty directory, with a checkout of that commit on PYTHONPATH.
"""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
from opecast.callbacks.keeper import Keeper

import opecast
from opecast.cli import main
from opecast.data.liver.simulator import simulate_liver_file
from opecast.data.point_mass import point_mass
from opecast.data.preferences.simulated import simulate_pairs

CONFIGS = Path(opecast.__file__).parents[1] / "configs"
COLUMNS = "--context x,plan --action arm --reward y --always 1 --members 10 --max-steps 75"
COMMANDS = {
    "assess": f"assess log0.csv {COLUMNS} --target rule",
    "assess-binary": "assess log1.csv --context x,plan --action arm --reward won --propensity 0.3333 "
    "--target rule --always 0 --members 10 --max-steps 75",
    "assess-continuous": "assess log1.csv --context x --action dose --reward response --continuous "
    "--target new_dose --members 10 --max-steps 75",
    "compare": f"compare log0.csv log1.csv {COLUMNS} --propensity 0.3333",
    "monitor": f"monitor log0.csv --time day --at 2020-10-01,2021-12-01 {COLUMNS} --propensity 0.3333",
    "preferences": "preferences pairs0.jsonl pairs1.jsonl --target pairs1.jsonl --members 10",
    "transplant": "transplant liver.csv --members 10",
    "rank": "rank trajectories.npz policies --effort 0.03 --precision 32-true",
}
# The number of training steps, over all stages, after which the command receives SIGTERM.
INTERRUPTED = {"assess": 20, "compare": 20, "monitor": 20, "preferences": 15, "transplant": 20, "rank": 18}
ENSEMBLE = "--model.members 10 --model.hidden [8]"
WORKER = "--model.seeds 2 --model.hidden [8,8] --data.steps_per_epoch 20"
RANKER = "--model.width 8 --data.states 16 --data.steps_per_epoch 20"
CONFIG_FLAGS = {
    "datacope/behaviour": ENSEMBLE,
    "datacope/diabetes": ENSEMBLE,
    "datacope/preferences": f"{ENSEMBLE} --data.count 200",
    "porank/doubly_robust": WORKER,
    "porank/dual_dice": WORKER,
    "porank/fqe": WORKER,
    "porank/importance_sampling": WORKER,
    "porank/model_based": "--model.seeds 2 --model.width 8 --model.rollouts 2 --data.steps_per_epoch 20",
    "porank/ranker": RANKER,
    "porank/sopr_t": RANKER,
}


def write_inputs():
    for seed in range(2):
        rng = np.random.default_rng(seed)
        x, arm, dose = rng.normal(size=601), rng.integers(3, size=601), rng.normal(size=601)
        log = pd.DataFrame({"x": x, "plan": rng.choice(["basic", "plus", "pro"], 601), "arm": arm, "dose": dose})
        log["y"] = rng.normal(np.sin(2 * x) * arm, 0.3)
        log["won"] = (log["y"] > 0.3) * 1
        log["response"] = rng.normal(-((dose - x / 2) ** 2), 0.3)
        log = log.assign(rule=2 * (x > 0), new_dose=x / 2).round(4)
        log.assign(day=pd.date_range("2020-01-01", periods=601)).to_csv(f"log{seed}.csv", index=False)
        pairs = simulate_pairs(101, seed=seed)
        pairs.to_json(f"pairs{seed}.jsonl", orient="records", lines=True, double_precision=3)
    simulate_liver_file().iloc[::12].to_csv("liver.csv", index=False)
    example = point_mass(episodes=21)
    np.savez_compressed("trajectories.npz", **example.trajectories)
    for name, policy in list(example.policies.items())[:5]:
        opecast.save_policy(policy, f"policies/{name}.safetensors")


def run_until_sigterm(arguments, step_count):
    on_batch_end, steps = Keeper.on_train_batch_end, iter(range(1, 10**6))

    def send_sigterm(*hook_arguments):
        if next(steps) == step_count:
            os.kill(os.getpid(), signal.SIGTERM)
        on_batch_end(*hook_arguments)

    Keeper.on_train_batch_end = send_sigterm
    with contextlib.suppress(SystemExit):
        main(arguments)
    Keeper.on_train_batch_end = on_batch_end


if __name__ == "__main__":
    write_inputs()
    for name, command in COMMANDS.items():
        main([*command.split(), "--out", f"finished/{name}"])
        if name in INTERRUPTED:
            run_until_sigterm([*command.split(), "--out", f"interrupted/{name}"], INTERRUPTED[name])
    for config, flags in CONFIG_FLAGS.items():
        name = f"fit-{Path(config).name}"
        fit = f"fit --config {CONFIGS / config}.yaml {flags} --trainer.max_steps 60 --trainer.default_root_dir"
        main([*fit.split(), f"finished/{name}"])
        main(["predict", "--config", f"finished/{name}/config.yaml", "--ckpt_path", "last"])
        run_until_sigterm([*fit.split(), f"interrupted/{name}"], 27)
    for pattern in ("previous.ckpt", ".lock"):
        for path in Path().rglob(pattern):
            path.unlink()
    # Only the summaries of these two are compared.
    for name in ("assess-binary", "assess-continuous"):
        shutil.rmtree(f"finished/{name}/checkpoints")
