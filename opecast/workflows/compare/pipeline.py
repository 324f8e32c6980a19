"""Training on several logs, and publishing their ranking."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.log_parts import sample_contexts
from opecast.data.bandit.tables import Pool
from opecast.estimation.bandit.comparison import (
    RankedLog,
    SharedContexts,
    add_disagreement,
    add_population_bias,
    score_log,
    summarize_comparison,
)
from opecast.estimation.bandit.consensus import ConsensusRewards, compute_coverage
from opecast.estimation.bandit.row_tables import compute_target_costs
from opecast.functional.uncertainty import Decomposition
from opecast.report.compare import Comparison
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.assess.pipeline import assess_log
from opecast.workflows.settings import ModelSettings

MAX_CONTEXTS = 5000


def run_comparison(
    logs: dict[str, BanditLog],
    pool: Pool | None,
    column_settings: Mapping[str, Any],
    settings: ModelSettings,
    options: RunOptions,
) -> Comparison:
    """Train on each validated log, rank the logs and publish the result."""
    digests = {
        f"{part} ({name})": digest
        for name, log in logs.items()
        for part, digest in log.compute_digests().items()
    }
    digests |= {} if pool is None else {"the pool": pool.digest()}
    with Run(
        "compare", options, {**column_settings, **settings.settings(), "logs": list(logs)}, digests
    ) as run:
        result = rank_logs(run, logs, pool, settings, column_settings.get("context", ()))
        rounded = result.round_private_intervals()
        run.publish(
            result.summary,
            lambda: result.render_html(redact=bool(options.wandb)),
            tables={"ranking": rounded.table()},
            uploaded_summary=rounded.summary,
        )
    return result


def rank_logs(
    run: Run,
    logs: dict[str, BanditLog],
    pool: Pool | None,
    settings: ModelSettings,
    named_columns: Collection[str],
) -> Comparison:
    encoding = BanditEncoding.fit(list(logs.values()))
    sample_size = min(MAX_CONTEXTS, *map(len, logs.values()))
    samples = [sample_contexts(log, sample_size, run.options.seed) for log in logs.values()]
    samples += [pool] if pool else []
    shared = slice(-1 if pool else 0, None)
    entries: dict[str, list[RankedLog]] = defaultdict(list)
    encoded = [torch.from_numpy(encoding.contexts.transform(sample.features)) for sample in samples]
    coverage = compute_coverage(encoded, len(logs), run.options.seed)
    consensus: dict[str, ConsensusRewards] = defaultdict(lambda: ConsensusRewards(coverage))
    summaries = {}
    for index, (name, log) in enumerate(logs.items()):
        result = assess_log(
            run, log, settings, encoding=encoding, prefix=f"log-{index + 1}-", named_columns=named_columns
        )
        summaries[name] = result.record
        predictions = [
            result.models.predict_uncertainty(run, each.features, each.targets) for each in samples
        ]
        for target, summary in result.record.targets.items():
            parts = [
                each[target]._replace(
                    mean=each[target].mean + compute_target_costs(log, sample.targets[target])
                )
                for each, sample in zip(predictions, samples, strict=True)
            ]
            consensus[target].add(index, parts)
            uncertainty = Decomposition(*map(torch.cat, zip(*parts[shared], strict=True)))
            entries[target].append(score_log(name, len(log), summary, parts[index], uncertainty))
    rankings = {}
    for target, scored in entries.items():
        means = consensus[target].compute_means()
        shared_means = torch.cat(means[shared])
        scored = [
            add_population_bias(entry, means[index], shared_means, pool is not None)
            for index, entry in enumerate(scored)
        ]
        rankings[target] = add_disagreement(scored, pool is not None)
    contexts = SharedContexts("pool" if pool else "logs", sum(len(each.features) for each in samples[shared]))
    return Comparison(summarize_comparison(summaries, rankings, contexts))
