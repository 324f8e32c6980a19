"""Assessing a bandit log, and publishing the result."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.tables import Pool
from opecast.estimation.bandit.collection import rank_pool
from opecast.estimation.bandit.screening import screen_log
from opecast.estimation.recommender.assessors import create_assessor
from opecast.report.assess_result import Assessment
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.assess.models import fit_models
from opecast.workflows.settings import ModelSettings


def run_assessment(
    log: BanditLog,
    pool: Pool | None,
    column_settings: Mapping[str, Any],
    settings: ModelSettings,
    options: RunOptions,
    assess: Callable[..., Assessment] | None = None,
) -> Assessment:
    """Train on a validated log, assess its targets and publish the result. `assess` replaces `assess_log`."""
    digests = log.compute_digests() | ({} if pool is None else {"the pool": pool.digest()})
    outputs = [] if pool is None else ["pool.parquet"]
    with Run(
        "assess", options, {**column_settings, **settings.settings()}, digests, extra_outputs=outputs
    ) as run:
        result = (assess or assess_log)(
            run, log, settings, pool, named_columns=column_settings.get("context", ())
        )
        publish_assessment(run, result)
    return result


def publish_assessment(run: Run, result: Assessment) -> None:
    is_uploaded, rounded = bool(run.options.wandb), result.round_private_intervals()
    run.publish(
        result.summary,
        lambda: result.render_html(redact=is_uploaded),
        rows={"rows": result.rows, **({} if result.pool is None else {"pool": result.pool})},
        tables={
            "targets": rounded.table(),
            "estimates": result.estimates(redact=True),
        },
        uploaded_summary=rounded.summary,
        histograms={
            f"{kind}/{name}": rows[kind].to_numpy()
            for name, rows in (result.rows.groupby("target") if is_uploaded else ())
            for kind in ("epistemic", "aleatoric")
        },
    )


def assess_log(
    run: Run,
    log: BanditLog,
    settings: ModelSettings,
    pool: Pool | None = None,
    encoding: BanditEncoding | None = None,
    prefix: str = "",
    named_columns: Collection[str] = (),
) -> Assessment:
    """Screen the log, fit the models and assess each target. `encoding` and `prefix` serve runs on several logs."""
    screening = screen_log(log, named_columns, run.options.seed)
    # A shared encoding has the columns from before the screening.
    models = fit_models(
        run, screening, settings, encoding if screening.log.features is log.features else None, prefix
    )
    assessor = create_assessor(screening, models, run.options.seed)
    summary, pool_rows = assessor.summary, None
    if pool is not None:
        uncertainty = models.predict_uncertainty(run, pool.features, pool.targets)
        summary, pool_rows = rank_pool(
            summary, pool, uncertainty, screening, models.encoding, run.options.seed
        )
    return Assessment(summary, assessor.rows, models, pool_rows)
