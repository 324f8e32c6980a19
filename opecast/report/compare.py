"""The result of `compare`, in words, as a table and as a page."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from opecast.estimation.results import Verdict, format_level
from opecast.report.assess_result import MAX_DETAILED_TARGETS, describe_checks
from opecast.report.decision import build_segment_context, build_segment_tables
from opecast.report.result import Result
from opecast.utilities.terminal import format_interval, format_number

if TYPE_CHECKING:
    from opecast.estimation.bandit.comparison import CompareSummary, RankedLog  # noqa: F401 (the base class names it)

# Expected errors within this factor of each other count as tied.
MAX_TIED_RATIO = 1.25


class Comparison(Result["CompareSummary"]):
    template = "compare.html"

    def table(self) -> pd.DataFrame:
        tables = {
            name: self.build_ranking_table(target.ranking) for name, target in self.record.targets.items()
        }
        return pd.concat(tables, names=["target"]).reset_index("target").reset_index(drop=True)

    def extra_tables(self) -> dict[str, pd.DataFrame]:
        return build_segment_tables(self.record)

    def remarks(self) -> list[str]:
        lines = [
            f"{name}: {_describe_ranking(target.ranking)}" for name, target in self.record.targets.items()
        ]
        return [*lines, *describe_checks(self.record.checks), *self.record.notes]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        detailed = list(self.summary["targets"].items())[:MAX_DETAILED_TARGETS]
        charts = {name: _plot_ranking(pd.DataFrame(target["ranking"])) for name, target in detailed}
        return {"charts": charts, "describe_ranking": _describe_ranking} | build_segment_context(
            self.record, redact
        )

    def build_ranking_table(self, ranking: Sequence["RankedLog"]) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "log": entry.log,
                "expected error": entry.headline.expected_error,
                "value": entry.headline.value,
                f"{format_level(self.record.decision.level)} interval": format_interval(
                    entry.headline.interval
                ),
                "rows": entry.rows,
                "effective rows": round(entry.effective_rows),
                "verdict": entry.headline.verdict.value,
            }
            for entry in ranking
        )


def _describe_ranking(ranking: Sequence["RankedLog"]) -> str:
    best, second, *_ = ranking
    lines = [
        f"Use {best.log}: its expected error is {format_number(best.total_error, 2)}, against "
        f"{format_number(second.total_error, 2)} for {second.log}."
    ]
    if second.total_error <= MAX_TIED_RATIO * best.total_error:
        lines.append("The two are close, and either will serve about as well.")
    if best.headline.verdict != Verdict.RELIABLE:
        lines.append(f"Even so, its answer is {best.headline.verdict}. {best.headline.reasons[0]}")
    if shifted := [entry.log for entry in ranking if entry.extrapolation_error > entry.own_error]:
        lines.append(
            f"Most of the error of {', '.join(shifted)} comes from the change to the shared contexts."
        )
    return " ".join(lines)


def _plot_ranking(frame: pd.DataFrame) -> str:
    from opecast.report.page import COLOURS, create_figure, encode_figure

    with create_figure(9, 0.9 + 0.35 * len(frame)) as figure:
        errors, variances, values = figure.subplots(1, 3, sharey=True)
        errors.barh(frame.index, frame.expected_error, 0.6)
        variances.barh(frame.index, frame.epistemic, 0.6, color=COLOURS[1])
        values.hlines(frame.index, *zip(*frame.interval, strict=True), color=COLOURS[2], linewidth=2.5)
        values.plot(frame.value, frame.index, "o", color=COLOURS[2])
        errors.set_yticks(frame.index, [name[-40:] for name in frame["log"]])
        errors.set(title="Expected error", ylim=(len(frame) - 0.5, -0.5))
        variances.set(title="Epistemic variance")
        values.set(title="Value on its own contexts")
        for axes in (errors, variances, values):
            # Long log names leave each chart room for only a few tick labels.
            axes.locator_params("x", nbins=3)
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
        return encode_figure(figure)
