"""Training on the snapshots of a log, and publishing their assessments."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log_parts import take_rows
from opecast.data.bandit.timeline import Timeline
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.monitoring import MonitorSummary, Snapshot, summarize_snapshots
from opecast.estimation.bandit.screening import screen_log
from opecast.report.monitor import Monitoring
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.fingerprint import compute_digest
from opecast.workflows.assess.models import fit_models
from opecast.workflows.settings import ModelSettings


def run_monitoring(
    timeline: Timeline, column_settings: Mapping[str, Any], settings: ModelSettings, options: RunOptions
) -> Monitoring:
    """Train on each snapshot of a validated timeline and publish the result."""
    masks = compute_digest(*timeline.snapshots.values(), *timeline.subgroups.values())
    digests = {**timeline.log.compute_digests(), "the dates or subgroups": masks}
    with Run("monitor", options, {**column_settings, **settings.settings()}, digests) as run:
        result = assess_snapshots(run, timeline, settings, column_settings.get("context", ()))
        rounded = result.round_private_intervals()
        run.publish(
            result.summary,
            lambda: result.render_html(redact=bool(options.wandb)),
            tables={"snapshots": rounded.table()},
            uploaded_summary=rounded.summary,
        )
    return result


def assess_snapshots(
    run: Run, timeline: Timeline, settings: ModelSettings, named_columns: Collection[str]
) -> Monitoring:
    # The whole log is screened once, so that every snapshot has the same context and clusters.
    screening = screen_log(timeline.log, named_columns, run.options.seed)
    log, encoding, seed = screening.log, BanditEncoding.fit([screening.log]), run.options.seed
    contexts = log.features[log.features.columns.intersection(timeline.log.features.columns, sort=False)]
    timeline = replace(timeline, log=replace(log, features=contexts))
    series: dict[str, list[Snapshot]] = {name: [] for name in log.targets}
    for number, (date, known) in enumerate(timeline.snapshots.items(), 1):
        rows = np.flatnonzero(known)
        part = (
            screening
            if known.all()
            else replace(screening, log=take_rows(log, rows, f"{log.name} up to {date}"))
        )
        models = fit_models(run, part, settings, encoding, f"snapshot-{number}-")
        assessor = Assessor(part, models, seed)
        # Every date uses the same contexts, so that the curves show the data's growth and not a change of population.
        for name, uncertainty in models.predict_uncertainty(run, contexts, log.targets).items():
            findings = assessor.shared_findings + assessor.findings[name]
            evidence = assessor.estimates[name].evidence
            series[name].append(
                Snapshot(date, rows, assessor.summary.targets[name], findings, evidence, uncertainty)
            )
    latest = assessor.summary
    summary = MonitorSummary(
        decision=latest.decision,
        log=latest.log,
        rows=latest.rows,
        unit=latest.unit,
        propensities=latest.propensities,
        assumptions=latest.assumptions,
        notes=latest.notes,
        best=latest.best,
        by=latest.by,
        segments=latest.segments,
        checks=latest.checks,
        context=latest.context,
        cluster=latest.cluster,
        targets={
            name: summarize_snapshots(timeline, name, snapshots, seed) for name, snapshots in series.items()
        },
    )
    return Monitoring(summary)
