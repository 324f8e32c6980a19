"""Whether a log is streamed, which keeps memory flat. It imports no torch."""

from pathlib import Path

from opecast.data.bandit.columns import Always, Columns, Probabilities
from opecast.data.bandit.models import is_model
from opecast.data.bandit.tables import Source
from opecast.data.recommender.streams import sample_log
from opecast.data.tables.batches import open_parquet_dataset
from opecast.report.assess_result import Assessment
from opecast.runs.directory import RunDirectory
from opecast.runs.options import RunOptions
from opecast.workflows.settings import ModelSettings

MIN_STREAMED_ROWS = 2_000_000
# The entry of run.json's data that marks a streamed run.
FILES_DIGEST = "the files"


def assess_streamed_log(
    source: Source, columns: Columns, settings: ModelSettings, options: RunOptions
) -> Assessment | None:
    """Assess a large Parquet log in batches. Return None for a log or options that need every row in memory."""
    is_supported = (
        columns.propensity is not None
        and settings.reward_model is None
        and columns.action_features is None
        and not columns.list_set_options(["continuous", "by"])
        and all(
            isinstance(spec, str | Always | Probabilities) or is_model(spec)
            for spec in columns.targets.values()
        )
    )
    dataset = open_parquet_dataset(source) if is_supported else None
    if dataset is None or dataset.row_count < MIN_STREAMED_ROWS:
        return None
    # A run that began in memory resumes there.
    identity = options.out and RunDirectory(Path(options.out)).read_identity()
    stream = (
        None
        if identity and FILES_DIGEST not in identity["data"]
        else sample_log(dataset, columns, options.seed)
    )
    if stream is None:
        return None

    from opecast.workflows.assess.streaming_pipeline import run_streamed_assessment

    return run_streamed_assessment(stream, columns, settings, options, FILES_DIGEST)
