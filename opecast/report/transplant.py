"""The result of `transplant`, as sentences, a table and a report."""

from typing import Any

import pandas as pd

from opecast.estimation.transplant import TransplantSummary
from opecast.report.result import Result
from opecast.utilities.terminal import format_interval

PANELS = {
    "Predicted years (dashed: actual)": "predicted",
    "Epistemic variance": "epistemic",
    "Aleatoric variance": "aleatoric",
    "Squared residual": "residual",
}
HEADINGS = {
    "at": "records before",
    "rows": "organs",
    "predicted": "predicted years",
    "epistemic_ratio": "epistemic, times overall",
    "residual_ratio": "residual, times overall",
}


class TransplantStudy(Result[TransplantSummary]):
    """`rows` has one row for each snapshot and each recipient of the test period."""

    template = "transplant.html"

    def __init__(self, record: TransplantSummary, rows: pd.DataFrame) -> None:
        super().__init__(record)
        self.rows = rows

    def table(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.summary["snapshots"])
        frame["error"] = frame.predicted - self.record.test.value
        columns = ["at", "era", "rows", "predicted", "error", "epistemic", "aleatoric", "residual"]
        return frame[columns].rename(columns=HEADINGS)

    def opening(self) -> list[str]:
        record = self.record
        first, last = (
            f"{abs(snapshot.predicted - record.test.value):.2f}"
            for snapshot in (record.snapshots[0], record.snapshots[-1])
        )
        sentence = (
            f"{'Simulated records' if record.simulated else 'Records'} from before {record.snapshots[-1].at} "
        )
        sentence += f"predict the average survival under MELD to within {last} years."
        if len(record.snapshots) > 1:
            sentence += f" Those from before {record.snapshots[0].at} are off by {first} years."
        return [sentence]

    def remarks(self) -> list[str]:
        record, test = self.record, self.record.test
        return [
            *["The data is simulated. Nothing here is a finding about real patients."] * record.simulated,
            f"The {test.rows:,} recipients of the test period, under MELD, lived {test.value:.2f} ± "
            f"{test.stderr:.2f} of their first {record.horizon:g} years.",
            "Only patients who died are kept, so survival is biased downward."
            if record.deaths_only
            else f"Survivors are kept. For {record.censored_share:.0%}, follow-up ended early, so similar patients "
            "who were followed for longer are reweighted to stand for them.",
        ]

    def build_page_context(self, redact: bool) -> dict[str, Any]:
        from opecast.report.curves import plot_over_time

        snapshots = self.summary["snapshots"]
        groups = {group["rule"]: group["snapshots"] for group in self.summary["subgroups"]}
        columns = ["at", "epistemic", "epistemic_ratio", "residual", "residual_ratio"]
        return {
            "chart": plot_over_time(
                {"all test recipients": snapshots, **groups}, PANELS, self.record.test.value
            ),
            "correlations": pd.DataFrame(
                {"records before": row.at, **row.correlations} for row in self.record.snapshots
            ),
            "groups": {
                rule: pd.DataFrame(rows)[columns].rename(columns=HEADINGS) for rule, rows in groups.items()
            },
            "strict": pd.DataFrame(
                {
                    "records before": row.at,
                    "years": row.strict_meld.value,
                    "95% interval": format_interval(row.strict_meld.interval),
                    "verdict": row.strict_meld.verdict,
                    "why": row.strict_meld.reasons[0],
                }
                for row in self.record.snapshots
            ),
        }
