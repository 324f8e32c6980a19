"""Writing a ranking's results."""

from opecast.estimation.ranking.results import RankingOutputs, RankingSummary
from opecast.report.rank import Ranking
from opecast.runs.run import Run

EXTRA_OUTPUTS = ("estimates.csv",)


def publish_ranking(run: Run, summary: RankingSummary, outputs: RankingOutputs) -> Ranking:
    result, columns = Ranking(summary), outputs.columns
    run.publish(
        result.summary,
        lambda: result.render_html(redact=bool(run.options.wandb)),
        tables={
            "ranking": result.table(),
            "estimates": result.estimates(),
            "workers": result.workers(redact=True),
        },
        histograms={name: columns[name].numpy() for name in ("epistemic", "aleatoric") if name in columns},
        csv_files={"estimates": result.estimates()},
    )
    return result
