"""A `preferences` run: fit reward heads to each set, and score the target's pairs with them."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opecast.callbacks.uncertainty import UncertaintyDecomposition
from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.preferences.inputs import PairInputs, build_pair_inputs
from opecast.data.preferences.pairs import PreferencePairs
from opecast.datamodules.preferences import PreferenceDataModule
from opecast.estimation.preferences.results import PairScores
from opecast.estimation.preferences.summary import summarise_preferences
from opecast.functional.likelihoods import compute_bernoulli_moments
from opecast.functional.uncertainty import decompose_variance
from opecast.lightning_modules.preference_ensemble import PreferenceEnsemble
from opecast.report.preferences import PreferenceChoice
from opecast.runs.options import RunOptions
from opecast.runs.run import Run

MAX_STEPS = 10_000


def run_preferences(
    sets: dict[str, PreferencePairs],
    target: PreferencePairs,
    embedding_model: str,
    cache: str | Path | None,
    head: str,
    members: int,
    options: RunOptions,
) -> PreferenceChoice:
    model = embedding_model if target.embeddings is None else None
    settings = {"sets": list(sets), "embedding_model": model, "head": head, "members": members}
    digests = {
        "the target": target.digest(),
        **{f"set {name!r}": pairs.digest() for name, pairs in sets.items()},
    }
    with Run("preferences", options, settings, digests) as run:
        queries = build_pair_inputs(target, embedding_model, cache, run.device.type)
        inputs = {
            name: build_pair_inputs(pairs, embedding_model, cache, run.device.type)
            for name, pairs in sets.items()
        }
        scores = {
            name: fit_heads(run, f"set-{number}", pairs, queries, head, members)
            for number, (name, pairs) in enumerate(inputs.items(), 1)
        }
        pooled = next(iter(scores.values()))
        if len(sets) > 1:
            pooled = fit_heads(run, "pooled", PairInputs.join(list(inputs.values())), queries, head, members)
        length_gaps = np.array([len(first) - len(second) for first, second in target.responses])
        record = summarise_preferences(queries, length_gaps, inputs, scores, pooled, head)
        first, second = zip(*target.responses, strict=True)
        columns = {"row": target.rows, "prompt": target.prompts, "first": first, "second": second}
        columns |= scores[record.ranking[0].set]._asdict()
        for name in (row.set for row in record.ranking):
            columns |= {f"{key}/{name}": values for key, values in scores[name]._asdict().items()}
        result = PreferenceChoice(record, pd.DataFrame(columns))
        run.publish(
            result.summary,
            lambda: result.render_html(redact=bool(options.wandb)),
            rows={"rows": result.rows},
            tables={"ranking": result.table()},
            histograms={"epistemic": result.rows["epistemic"].to_numpy()},
        )
    return result


def fit_heads(
    run: Run, stage: str, pairs: PairInputs, queries: PairInputs, head: str, members: int
) -> PairScores:
    """Train on `pairs`, and score each of `queries` with the heads that never saw its prompt."""
    if head == "trees":
        logits = run.load_or_compute(
            stage, lambda: _compute_tree_logits(pairs.select_labelled(), queries, members, run.options.seed)
        )
        decomposition = decompose_variance(*compute_bernoulli_moments(logits))
    else:
        data, callback = (
            PreferenceDataModule(pairs, queries, seed=run.options.seed),
            UncertaintyDecomposition(),
        )
        ensemble = run.fit(
            stage, lambda: PreferenceEnsemble(data.spec, members), data, MAX_STEPS, validate=False
        )
        run.predict(ensemble, data, [callback], keep_outputs=False)
        decomposition = callback.result
    return PairScores(*(part.flatten().cpu().numpy() for part in decomposition))


def _compute_tree_logits(pairs: PairInputs, queries: PairInputs, members: int, seed: int) -> Tensor:
    """The paper's heads. A response's reward is boosted trees' log-odds that it is a chosen one."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    folds, per_fold = queries.folds(seed), members // FOLD_COUNT
    logits = np.zeros((per_fold, len(queries)))
    for member, (rows, _) in enumerate(pairs.split_member_rows(members, seed)):
        in_fold = folds == member // per_fold
        if not in_fold.any():
            continue
        decided = rows[pairs.first_wins[rows] != 0.5]
        winners = np.stack([pairs.first_wins[decided] > 0.5, pairs.first_wins[decided] < 0.5], 1).ravel()
        trees = HistGradientBoostingClassifier(
            max_iter=60,
            max_leaf_nodes=6,
            max_bins=15,
            min_samples_leaf=5,
            early_stopping=False,
            random_state=member,
        )
        trees.fit(np.concatenate(pairs.features[decided]), winners)
        rewards = trees.decision_function(np.concatenate(queries.features[in_fold]))
        logits[member % per_fold, in_fold] = rewards[0::2] - rewards[1::2]
    return torch.from_numpy(logits)
