"""Assessing an episode log, and publishing the result."""

from collections.abc import Mapping
from typing import Any

from opecast.data.episodes.log import EpisodeLog
from opecast.estimation.sequential.assessment import EpisodeAssessor
from opecast.report.assess_result import Assessment
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.workflows.assess.pipeline import publish_assessment
from opecast.workflows.episodes.models import fit_return_estimates


def run_episode_assessment(
    log: EpisodeLog, column_settings: Mapping[str, Any], max_steps: int, options: RunOptions
) -> Assessment:
    with Run("assess", options, {**column_settings, "max_steps": max_steps}, log.compute_digests()) as run:
        estimates = fit_return_estimates(
            run, log, max_steps=max_steps, named_columns=column_settings["context"]
        )
        assessor = EpisodeAssessor(estimates, list(log.decisions.features))
        result = Assessment(assessor.summary, assessor.rows, estimates, None)
        publish_assessment(run, result)
    return result
