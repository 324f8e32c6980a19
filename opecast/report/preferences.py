"""The result of `preferences`, as sentences, a table and a report."""

import math
from typing import Any

import pandas as pd

from opecast.estimation.preferences.results import PreferenceSummary
from opecast.estimation.results import Verdict
from opecast.report.result import Result


class PreferenceChoice(Result[PreferenceSummary]):
    """`rows` has each target pair's scores under the best set's reward model, and then under every set's."""

    template = "preferences.html"

    def __init__(self, record: PreferenceSummary, rows: pd.DataFrame) -> None:
        super().__init__(record)
        self.rows = rows

    def table(self) -> pd.DataFrame:
        names = {"expected_error": "expected error", "target_error": "error on the target's labels"}
        columns = ["set", "pairs", "expected_error", "epistemic", "aleatoric", "target_error"]
        return pd.DataFrame(self.summary["ranking"])[columns].dropna(axis=1).rename(columns=names)

    def remarks(self) -> list[str]:
        failures = [f"- {check.detail}" for check in self.record.checks if not check.passed]
        return [*self.describe_choice(), f"Verdict: {self.record.verdict}.", *failures, *self.list_notes()]

    def describe_choice(self) -> list[str]:
        """The headline, which names a winner only if the checks support one, and then the baseline."""
        record, best = self.record, self.record.ranking[0]
        errors = _describe_errors(best.expected_error, best.metrics.target_error)
        if better := ", ".join(record.better_on_labels):
            headline = (
                f"The target's labels favour {better}, although {best.set} has the lowest expected error."
            )
        elif record.verdict == Verdict.UNSUPPORTED:
            source = "any of these sets" if record.ranking[1:] else best.set
            headline = f"The data does not show that a reward model from {source} suits the target."
        elif record.too_close:
            headline = f"Too close to tell apart: {', '.join([best.set, *record.too_close])}. {best.set} has {errors}."
        elif record.ranking[1:]:
            headline = f"{best.set} suits the target best, with {errors}."
        else:
            headline = f"{best.set} is the only set, so it is its own judge. It has {errors}."
        if baseline := record.longer_wins:
            return [
                headline,
                f'The baseline "longer wins" has {_describe_errors(baseline.expected_error, baseline.target_error)}.',
            ]
        return [headline]

    def list_notes(self) -> list[str]:
        record, notes = self.record, []
        if not record.longer_wins:
            notes.append(
                'There is no baseline "longer wins": the target\'s responses have no texts, or equal lengths.'
            )
        if record.ranking[1:] and not math.isnan(record.pooled.target_error):
            notes.append(
                f"All the sets pooled get {record.pooled.target_error:.1%} of the target's labels wrong."
            )
        if long_count := record.target.long + sum(row.counts.long for row in record.ranking):
            notes.append(
                f"{long_count:,} pairs hold a text longer than the embedding model's window, "
                "which was embedded in parts."
            )
        return notes + [
            f"{row.set}: {row.counts.unlabelled:,} pair(s) without a label were left out."
            for row in record.ranking
            if row.counts.unlabelled
        ]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        uncertain = self.rows.nlargest(10, "epistemic")
        texts = [column for column in ("prompt", "first", "second") if uncertain[column].any()]
        listed = uncertain[["row", *texts, "first_wins", "epistemic"]].rename(
            columns={"first_wins": "P(first wins)"}
        )
        listed[texts] = listed[texts].map(lambda text: text if len(text) <= 100 else text[:99] + "…")
        return {"chart": self._plot_errors(), "uncertain": None if redact else listed}

    def _plot_errors(self) -> str:
        from opecast.report.page import create_figure, encode_figure

        ranking = pd.DataFrame(self.summary["ranking"])
        if baseline := self.summary["longer_wins"]:
            ranking = pd.DataFrame([*self.summary["ranking"], {"set": '"longer wins"', **baseline}])
        with create_figure(8, max(2.6, 0.8 + 0.28 * len(ranking))) as figure:
            sets, pairs = figure.subplots(1, 2, width_ratios=[1.2, 1])
            sets.plot(ranking.expected_error, ranking.index, "o", label="expected")
            if ranking.target_error.notna().all():
                sets.plot(ranking.target_error, ranking.index, "x", label="on the target's labels")
                sets.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2)
            sets.axvline(0.5, color="grey", linestyle=":")
            sets.set_yticks(ranking.index, [name[:32] for name in ranking["set"]])
            sets.set(xlabel="error rate (dotted: random)", ylim=(len(ranking) - 0.5, -0.5))
            sets.grid(axis="y", alpha=0.3)
            sample = self.rows.iloc[:: 1 + len(self.rows) // 5000]
            pairs.scatter(sample.first_wins, sample.epistemic, s=6, alpha=0.5, linewidths=0)
            pairs.set(xlabel="P(first wins), by the first set", ylabel="epistemic variance", xlim=(0, 1))
            return encode_figure(figure)


def _describe_errors(expected: float, measured: float) -> str:
    suffix = "" if math.isnan(measured) else f", and {measured:.0%} on the target's labels"
    return f"an expected error of {expected:.0%}{suffix}"
