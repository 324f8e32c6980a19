"""Training on a slate log, and assessing its targets."""

from collections.abc import Collection

from opecast.data.bandit.log import BanditLog
from opecast.data.recommender.slates import SlateLog
from opecast.estimation.recommender.slates import assess_slates, screen_slates
from opecast.report.assess_result import Assessment
from opecast.runs.run import Run
from opecast.workflows.assess.models import fit_models
from opecast.workflows.settings import ModelSettings


def assess_slate_log(
    slates: SlateLog,
    run: Run,
    first_slot: BanditLog,
    settings: ModelSettings,
    pool: None = None,
    named_columns: Collection[str] = (),
) -> Assessment:
    """With `slates` bound, this takes the place of `assess_log`."""
    screening = screen_slates(slates, named_columns, run.options.seed)
    models = fit_models(run, screening, settings)
    assessor = assess_slates(slates, screening, models, run.options.seed)
    return Assessment(assessor.summary, assessor.rows, models, None)
