"""Training on a streamed log's sample, and one pass that scores every row."""

import shutil
from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from torch import distributed

from opecast.data.bandit.columns import Columns
from opecast.data.recommender.streams import StreamedLog
from opecast.estimation.bandit.assessment import Assessor
from opecast.estimation.bandit.screening import screen_log
from opecast.estimation.recommender.buckets import Totals
from opecast.estimation.recommender.streamed import list_groupings, summarize_stream
from opecast.report.assess_result import Assessment
from opecast.runs.checkpoints import CorruptFileError, load_tensors, save_tensors
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.files import write_atomically
from opecast.utilities.fingerprint import compute_digest
from opecast.utilities.terminal import print_status
from opecast.workflows.assess.models import fit_models
from opecast.workflows.assess.scoring import BatchScorer
from opecast.workflows.settings import ModelSettings

ROWS_FILE = "rows.parquet"


def run_streamed_assessment(
    stream: StreamedLog, columns: Columns, settings: ModelSettings, options: RunOptions, digest_name: str
) -> Assessment | None:
    """Return None if the checks reject the given propensities, since fitted ones need every row in memory."""
    screening = screen_log(stream.sample, columns.context, options.seed)
    if screening.log.propensities is None:
        return None
    digests = stream.sample.compute_digests() | {
        digest_name: compute_digest(stream.dataset.compute_checksums())
    }
    with Run("assess", options, {**columns.settings(), **settings.settings()}, digests) as run:
        models = fit_models(run, screening, settings)
        sampled, groupings = Assessor(screening, models, options.seed), list_groupings(screening.log)
        totals = _score_shards(run, BatchScorer(stream, sampled, models, groupings, run.device))
        summary = summarize_stream(sampled, totals, groupings, stream.dataset.row_count)
        result = Assessment(summary, sampled.rows, models, None)
        run.publish(
            result.summary,
            lambda: result.render_html(redact=bool(options.wandb)),
            tables={"targets": result.table(), "estimates": result.estimates(redact=True)},
        )
    return result


def _score_shards(run: Run, scorer: BatchScorer) -> Totals:
    """Score this process's shards, or load those that an earlier run finished, and add every process's totals."""
    rank, count = (
        (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    )
    shards, directory = scorer.stream.dataset.shards, run.get_checkpoint_directory("scores")
    needs_rows = run.output_directory is not None and not (run.output_directory / ROWS_FILE).exists()

    def iterate_totals() -> Iterator[Totals]:
        for index in range(rank, len(shards), count):
            path = directory and directory / f"{index}.pt"
            rows_path = directory / "rows" / f"{index}.arrow" if directory and needs_rows else None
            totals = _load_totals(path) if path and (rows_path is None or rows_path.exists()) else None
            if totals is None:
                print_status(f"scores: part {index + 1} of {len(shards)}")
                totals = _score_shard(scorer, index, rows_path)
                if path:
                    save_tensors(vars(totals), path)
            yield totals

    parts = [reduce(Totals.add, iterate_totals()) if rank < len(shards) else None] * count
    if count > 1:
        distributed.all_gather_object(parts, parts[0])
    if directory and needs_rows and run.recorder:
        paths = [directory / "rows" / f"{index}.arrow" for index in range(len(shards))]
        # A process on another machine may not share this directory.
        for index in (index for index, path in enumerate(paths) if not path.exists()):
            _score_shard(scorer, index, paths[index])
        with run.recorder.directory.write(ROWS_FILE) as path:
            _concatenate_rows(paths, path)
        shutil.rmtree(directory / "rows")
    return reduce(Totals.add, filter(None, parts))


def _load_totals(path: Path) -> Totals | None:
    try:
        return Totals(**load_tensors(path)) if path.exists() else None
    except CorruptFileError:
        return None


def _score_shard(scorer: BatchScorer, index: int, rows_path: Path | None) -> Totals:
    scored = scorer.iterate_scores(index)
    if rows_path is None:
        return reduce(Totals.add, (totals for totals, _ in scored))
    totals, rows = next(scored)
    with write_atomically(rows_path) as path, pa.ipc.new_stream(str(path), rows.schema) as writer:
        writer.write_table(rows)
        for more, rows in scored:
            totals = totals.add(more)
            writer.write_table(rows)
    return totals


def _concatenate_rows(paths: list[Path], output_path: Path) -> None:
    with pa.OSFile(str(paths[0])) as file:
        schema = pa.ipc.open_stream(file).schema
    labels = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    with pyarrow.parquet.ParquetWriter(
        output_path, schema, use_dictionary=labels, write_statistics=labels
    ) as writer:
        for path in paths:
            with pa.OSFile(str(path)) as file:
                for batch in pa.ipc.open_stream(file):
                    writer.write_batch(batch)
