"""DataCOPE's Table 6 and Figure 7 on AlpacaEval's six annotated models.

    python -m benchmarks.preferences [--half report] [--prompts 805] [--seeds 3] [--head network] [--pooling]

Every pair is scored by heads that never saw its prompt. OPECAST_DATA names the directory of public data.
"""

import argparse
import itertools
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from opecast.data.preferences.inputs import PairInputs, build_pair_inputs, compute_prompt_codes
from opecast.data.preferences.sets import read_sets
from opecast.estimation.preferences.errors import compute_error_rate, compute_expected_errors, compute_judge
from opecast.estimation.preferences.results import PairScores
from opecast.estimation.preferences.similarity import fit_mixture_weights
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.preferences.pipeline import fit_heads

# The targets of each half. All six models are sources in both.
HALVES = {
    "tuning": ("alpaca-7b", "gpt4", "text_davinci_001"),
    "report": ("alpaca-farm-ppo-human", "llama-2-7b-chat-hf", "vicuna-13b"),
}
# Each source's fraction of the prompts, and of random labels. They are assigned to the sources at random.
PROTOCOLS = {
    "equal sets": [(1.0, 0.0)] * 6,
    "unequal sets": list(itertools.product((0.25, 1.0), (0.0, 0.3, 0.6))),
}


def load_sets(prompt_count: int) -> dict[str, PairInputs]:
    """Return the sets, with the same prompt in the same row of each. The prompts' hashes select the sample."""
    files, sets = sorted((Path(os.environ["OPECAST_DATA"]) / "preference/alpaca_eval").glob("*.json")), {}
    for name, pairs in read_sets(files).items():
        rows = np.argsort(compute_prompt_codes(pairs))[:prompt_count]
        lists = {key: [getattr(pairs, key)[row] for row in rows] for key in ("rows", "prompts", "responses")}
        sets[name.split(".")[0]] = build_pair_inputs(
            replace(pairs, first_wins=pairs.first_wins[rows], **lists)
        )
    return sets


def compute_scores(
    train: PairInputs, sets: dict[str, PairInputs], seed: int, head: str = "network", members: int = 50
) -> PairScores:
    """Each field is (targets, prompts)."""
    with Run("benchmark", RunOptions(seed=seed), {}, {}) as run:
        scores = fit_heads(run, "heads", train, PairInputs.join(list(sets.values())), head, members)
    return PairScores(*(values.reshape(len(sets), -1) for values in scores))


def sample_pairs(pairs: PairInputs, size: int, random: np.random.Generator, noise: float = 0.0) -> PairInputs:
    sample = pairs.take(random.permutation(len(pairs))[:size])
    labels = np.where(
        random.random(len(sample)) < noise, random.integers(2, size=len(sample)), sample.first_wins
    )
    return replace(sample, first_wins=labels)


def compare_sources(sets: dict[str, PairInputs], protocol: str, seed: int, head: str) -> list[dict]:
    """Return, for each target, how well each forecast follows the six sources' error rates."""
    random = np.random.default_rng(seed)
    train = [
        sample_pairs(pairs, round(fraction * len(pairs)), random, noise)
        for pairs, (fraction, noise) in zip(
            sets.values(), random.permutation(PROTOCOLS[protocol]), strict=True
        )
    ]
    *each, pooled = (compute_scores(pairs, sets, seed, head) for pairs in [*train, PairInputs.join(train)])
    choices = np.sign([source.first_wins - 0.5 for source in each])
    records = []
    for index, (target, pairs) in enumerate(sets.items()):
        *scores, pooled_scores = (PairScores(*(part[index] for part in source)) for source in (*each, pooled))
        judge = compute_judge(scores, pooled_scores, fit_mixture_weights(train, pairs))
        errors = np.array([compute_error_rate(source.first_wins[index], pairs.first_wins) for source in each])
        expected = compute_expected_errors(choices[:, index], judge).mean(-1)
        epistemic = [source.epistemic[index].mean() for source in each]
        # With labels sampled from the judge the forecast is exact, so only the labels' noise lowers r.
        labels = random.random((200, 1, len(pairs))) < judge
        simulated = compute_expected_errors(choices[:, index], labels).mean(-1)
        longer = 0.5 + pairs.styles[:, 0, 0] - pairs.styles[:, 1, 0]
        records.append(
            {
                "protocol": protocol,
                "target": target,
                "r": np.corrcoef(expected, errors)[0, 1],
                "r, exact forecast": np.nanmean(np.corrcoef(expected, simulated)[0, 1:]),
                "r, epistemic": np.corrcoef(epistemic, errors)[0, 1],
                "picked": errors[expected.argmin()],
                "longer wins": compute_error_rate(longer, pairs.first_wins),
                "best": errors.min(),
                "average": errors.mean(),
                "pooled": compute_error_rate(pooled.first_wins[index], pairs.first_wins),
            }
        )
    return records


def compute_best_of_n(count: int, probabilities: np.ndarray, wins: np.ndarray) -> float:
    """Return the judged win rate, against the shared baseline, of the favourite among `count` models' responses."""
    groups = map(list, itertools.combinations(range(len(wins)), count))
    return float(
        np.nanmean(
            [np.take_along_axis(wins[group], probabilities[group].argmax(0)[None], 0) for group in groups]
        )
    )


def compare_own_with_pooled(sets: dict[str, PairInputs], name: str) -> list[dict]:
    """Train on the pairs of the model `name`, alone or added to 100 pairs from each of the other five."""
    wins, random = 1 - np.stack([pairs.first_wins for pairs in sets.values()]), np.random.default_rng(0)
    others, records = [sample_pairs(pairs, 100, random) for other, pairs in sets.items() if other != name], []
    for size in (50, len(sets[name])):
        own = sample_pairs(sets[name], size, random)
        for kind, train in (("own", own), ("pooled", PairInputs.join([own, *others]))):
            probabilities = 1 - compute_scores(train, sets, 0).first_wins
            rates = {f"best of {count}": compute_best_of_n(count, probabilities, wins) for count in (1, 2, 6)}
            records.append({"own pairs": size, "data": kind, **rates})
    return records


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--half", choices=HALVES, default="report")
    parser.add_argument("--prompts", type=int, default=805)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--head", choices=("network", "trees"), default="network")
    parser.add_argument("--pooling", action="store_true", help="run Figure 7 instead of Table 6")
    args = parser.parse_args()
    sets, targets = load_sets(args.prompts), HALVES[args.half]
    if args.pooling:
        table = pd.DataFrame([record for name in targets for record in compare_own_with_pooled(sets, name)])
        print(table.groupby(["own pairs", "data"]).mean().round(3).to_string())
        return
    trials = itertools.product(PROTOCOLS, range(args.seeds))
    table = pd.DataFrame([record for trial in trials for record in compare_sources(sets, *trial, args.head)])
    for keys in (["protocol", "target"], ["protocol"]):
        print(table[table["target"].isin(targets)].groupby(keys).mean(numeric_only=True).round(3).to_string())


if __name__ == "__main__":
    main()
