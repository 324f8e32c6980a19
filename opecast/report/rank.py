"""The result of `rank`: its tables and its report."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from opecast.data.ranking.policy_tables import create_pseudonyms
from opecast.estimation.ranking.results import RankingSummary
from opecast.estimation.results import Verdict
from opecast.report.result import Result
from opecast.utilities.terminal import format_number

MAX_PLOTTED_POLICIES = 40
OPTIONAL_COLUMNS = (
    "model_return",
    "strayed",
    "normalised_model_score",
    "true_return",
    "normalised_true_score",
)
COVERAGE_COLUMNS = [
    "policy",
    "action_gap",
    "strayed",
    "written_off",
    "epistemic",
    "aleatoric",
    "cautious_return",
]


class Ranking(Result[RankingSummary]):
    """`order` lists the policies, best first."""

    template = "rank.html"

    @property
    def order(self) -> list[str]:
        return [row.policy for row in self.record.ranking]

    def table(self) -> pd.DataFrame:
        rows = pd.DataFrame(self.summary["ranking"]).dropna(axis=1, how="all")
        rows["rank"] = rows.index + 1
        rows["plausible ranks"] = [
            f"{best} to {worst}" if best < worst else str(best) for best, worst in rows["rank_interval"]
        ]
        if "interval" in rows:
            rows["95% interval"] = [_format_interval(interval) for interval in rows["interval"]]
        columns = [
            "rank",
            "policy",
            *(name for name in ("value", "95% interval") if name in rows),
            "probability_of_best",
            "score",
            "plausible ranks",
            *(name for name in OPTIONAL_COLUMNS if name in rows),
        ]
        return _format_headings(rows[columns].round({"score": 3, "probability_of_best": 3, "strayed": 2}))

    def estimates(self) -> pd.DataFrame:
        """Every worker's estimated returns, in the form that `estimates=` reads."""
        cells = [(worker, *cell) for worker, values in self.record.workers.items() for cell in values.items()]
        return pd.DataFrame(cells, columns=["worker", "policy", "estimate"])

    def workers(self, redact: bool = False) -> pd.DataFrame:
        """Each worker's weight, slope, agreement and quality. With `redact`, voters have pseudonyms."""
        rows = pd.DataFrame.from_dict(self.summary["reliability"], orient="index", dtype=float).round(4)
        voters = [name for name in rows.index if name not in self.record.workers]
        rows = rows.rename(create_pseudonyms(voters)) if redact else rows
        return rows.dropna(axis=1, how="all").rename_axis("worker").reset_index()

    def describe_order(self) -> str:
        """The headline, which names a winner only if the log supports one."""
        record, first, count = self.record, self.order[0], len(self.order)
        if count == 1:
            return f"{first} is the only policy, so there is nothing to rank."
        tied = next((group for group in record.tied if first in group), [])
        if record.verdict == Verdict.UNSUPPORTED and len(tied) < count:
            return f"The data does not support an order of these {count} policies."
        if tied:
            return f"{' and '.join(tied)} are tied for first of {count}: they take the same actions."
        probability = record.ranking[0].probability_of_best
        if count == len(record.shortlist) == 2:
            closeness = f"{first} is better with probability {probability:.0%}"
            return f"{first} and {self.order[1]} are too close to call: {closeness}."
        return (
            f"{first} ranks first of {count}, and is the best with probability {min(probability, 0.99):.0%}."
        )

    def describe_logging_policy(self) -> str:
        logging = self.record.logging_policy
        if logging is None:
            return "This ranker gives an order, and no values."
        return f"The logging policy's value is {format_number(logging.value)} ({_format_interval(logging.interval)})."

    def describe_quality(self) -> str:
        quality = self.record.quality
        if math.isnan(quality.regret_at_1):
            return "Spearman and regret are unavailable without the true returns of two ranked policies."
        spearman, regret_at_1, regret_at_3 = (format_number(value, 3) for value in vars(quality).values())
        return (
            f"Against the true returns: Spearman {spearman}, regret@1 {regret_at_1}, regret@3 {regret_at_3}."
        )

    def remarks(self) -> list[str]:
        record = self.record
        shortlist = f" Shortlist: {', '.join(record.shortlist)}." * (record.verdict != Verdict.UNSUPPORTED)
        return [
            self.describe_order(),
            f"Verdict: {record.verdict}.{shortlist}",
            *(f"- {reason}" for reason in record.reasons),
            self.describe_logging_policy(),
            f"Each return is the {record.unit}.",
            self.describe_quality(),
        ]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        details = {check.detail for check in self.record.checks}
        return {
            "notes": [reason for reason in self.record.reasons if reason not in details],
            "coverage": _format_headings(
                pd.DataFrame(self.summary["ranking"])[COVERAGE_COLUMNS].dropna(axis=1, how="all").round(3)
            ),
            # The space keeps the heading distinct from a worker named "policy".
            "estimates": pd.DataFrame(self.record.workers, index=self.order)
            .rename_axis("policy ")
            .reset_index(),
            "chart": self._plot_ranks(),
            "plotted_count": min(len(self.order), MAX_PLOTTED_POLICIES),
        }

    def _plot_ranks(self) -> str:
        from opecast.report.page import COLOURS, create_figure, encode_figure

        rows = self.record.ranking[:MAX_PLOTTED_POLICIES]
        indices = np.arange(len(rows))
        names = [name if len(name) <= 32 else f"…{name[-31:]}" for name in self.order[: len(rows)]]
        with create_figure(9.0, max(2.6, 1.2 + 0.24 * len(rows))) as figure:
            ranks, wins = figure.subplots(1, 2, sharey=True)
            ranks.hlines(
                indices,
                *np.transpose([row.rank_interval for row in rows]),
                color=COLOURS[0],
                linewidth=5,
                alpha=0.3,
            )
            ranks.plot(indices + 1, indices, "o")
            ranks.set(title="Rank, with its 90% interval", xlabel="rank", yticks=indices, yticklabels=names)
            matrix = np.array(self.record.wins)[: len(rows), : len(rows)]
            extent = (0.5, len(rows) + 0.5, len(rows) - 0.5, -0.5)
            image = wins.imshow(matrix, cmap="RdBu", vmin=0, vmax=1, aspect="auto", extent=extent)
            wins.set(title="Probability that the row beats the column", xlabel="rank of the other policy")
            for axes in (ranks, wins):
                axes.xaxis.get_major_locator().set_params(integer=True)
            figure.colorbar(image)
            return encode_figure(figure)


def _format_interval(interval: Sequence[float]) -> str:
    return " to ".join(map(format_number, interval))


def _format_headings(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.rename(columns=lambda name: name.replace("_", " "))
