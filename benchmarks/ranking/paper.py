"""The ablation in PoRank's Table 4: the PCT and SOPR-T at full size, trained on one pool and tested on another.

python -m benchmarks.ranking.paper --out DIR [--steps N]

Each learns from the workers through the crowd layer, or from true returns. The papers' own policies are not public
here, so the pools are DOPE's even and odd snapshots. DIR is that of `benchmarks.ranking`, whose workers are reused.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch import Trainer

from benchmarks.ranking.measure import Measurement, run_workers
from opecast.datamodules.policy_pairs import PolicyPairDataModule
from opecast.estimation.ranking.aggregation import Coefficients, aggregate_estimates, prepare_inputs
from opecast.lightning_modules.ranker import PolicyRanker
from opecast.metrics.ranking import compute_ranking_quality

STATE_COUNT = 256
CLUSTER_COUNTS = {"paper": 1, "sopr-t": STATE_COUNT}


def score_methods(measurement: Measurement, step_count: int) -> dict[str, torch.Tensor]:
    """Return each method's scores of all the policies. A network's labels cover the even snapshots alone."""
    task, evidence, _, truth = measurement

    def select_training(values: torch.Tensor) -> dict[str, float]:
        return {
            name: float(values[index]) for index, name in enumerate(task.names) if not is_test_policy(name)
        }

    labels = {
        "crowd layer": {
            "estimates": {kind: select_training(each.values) for kind, each in evidence.results.items()}
        },
        "true returns": {"deployed": select_training(truth)},
    }
    scores = {"rank": aggregate_estimates(prepare_inputs(evidence), Coefficients.load()).mean}
    scores |= {kind: each.values[:-1] for kind, each in evidence.results.items()}
    for network, cluster_count in CLUSTER_COUNTS.items():
        for source, arguments in labels.items():
            data = PolicyPairDataModule(
                task,
                states=STATE_COUNT,
                clusters=cluster_count,
                policies_per_step=3,
                soft_labels=False,
                **arguments,
            )
            torch.manual_seed(0)
            ranker = PolicyRanker(data.spec, network)
            trainer = Trainer(
                max_steps=step_count, devices=1, limit_val_batches=0, logger=False, enable_checkpointing=False,
                enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            trainer.fit(ranker, data)
            scores[f"{network}, {source}"] = trainer.predict(ranker, data)[0].scores.cpu()
    return scores


def is_test_policy(name: str) -> bool:
    return int(name.rpartition("_")[2]) % 2 == 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    rows = []
    for family in ("halfcheetah", "walker2d"):
        for index in range(3):
            measurement = run_workers(family, index, args.out)
            is_test = torch.tensor([is_test_policy(name) for name in measurement.task.names])
            for method, scores in score_methods(measurement, args.steps).items():
                quality = compute_ranking_quality(scores[is_test], measurement.truth[is_test])
                rows.append(
                    {"method": method, "family": family} | {key: float(each) for key, each in quality.items()}
                )
    table = pd.DataFrame(rows).groupby(["method", "family"], sort=False)[["spearman", "regret@1"]].mean()
    print(table.unstack().round(2).to_string())


if __name__ == "__main__":
    main()
