"""`opecast assess --episode`: each target's expected return over an episode."""

from opecast.data.bandit.columns import Columns
from opecast.data.bandit.tables import Source
from opecast.data.episodes.tables import parse_return_settings, read_episode_log
from opecast.report.assess_result import Assessment
from opecast.runs.options import RunOptions
from opecast.utilities.errors import InputError
from opecast.workflows.settings import ModelSettings


def assess_episodes(
    source: Source, columns: Columns, settings: ModelSettings, options: RunOptions
) -> Assessment:
    for name in ("members", "components", "reward_model"):
        if getattr(settings, name) != getattr(ModelSettings, name):
            raise InputError(
                f"{name} does not apply to episodes, whose models have one member for each fold."
            )
    log = read_episode_log(source, columns := parse_return_settings(columns))

    from opecast.workflows.assess.episode_pipeline import run_episode_assessment

    return run_episode_assessment(log, columns.settings(), settings.max_steps, options)
