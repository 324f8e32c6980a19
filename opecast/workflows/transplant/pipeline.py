"""A `transplant` run: assess MELD on each snapshot of the records, and predict the test period's survival."""

import numpy as np
import pandas as pd

from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.log_parts import take_rows
from opecast.data.liver.decisions import Decisions
from opecast.data.liver.meld import TEST_START
from opecast.data.liver.optn import Recipients
from opecast.estimation.transplant import (
    TransplantSummary,
    fit_censoring,
    summarise_snapshot,
    summarise_subgroups,
    summarise_survival,
)
from opecast.report.transplant import TransplantStudy
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from opecast.utilities.fingerprint import compute_digest
from opecast.workflows.assess.pipeline import assess_log
from opecast.workflows.settings import ModelSettings


def run_study(
    recipients: Recipients,
    decisions: Decisions,
    dates: list[np.datetime64],
    horizon: float,
    deaths_only: bool,
    settings: ModelSettings,
    options: RunOptions,
) -> TransplantStudy:
    train, test = decisions.take(decisions.dates < TEST_START), decisions.take(decisions.dates >= TEST_START)
    log, features = (
        train.to_bandit_log(recipients.name, horizon, fit_censoring(train)),
        test.get_patients(test.chosen),
    )
    weights, years = ~test.censored / fit_censoring(test), np.where(test.censored, np.nan, test.years)
    encoding, snapshots, predictions = BanditEncoding.fit([log]), [], {}
    digests = {
        "the liver file": compute_digest(decisions.dates.astype(int), decisions.candidates, decisions.years)
    }
    with Run(
        "transplant", options, {"horizon": horizon, "deaths_only": deaths_only} | settings.settings(), digests
    ) as run:
        for date in dates:
            part = take_rows(log, np.flatnonzero(train.dates < date), f"{log.name} before {date}")
            assessment = assess_log(run, part, settings, encoding=encoding, prefix=f"{date}-")
            predictions[str(date)] = frame = assessment.models.ensemble.predict(
                features[[]], features.to_numpy()
            )
            frame["residual"], frame["weight"] = (years - frame["mean"]) ** 2, weights
            headline = assessment.record.targets["MELD"].headline
            snapshots.append(summarise_snapshot(date, len(part), frame, headline, options.seed))
        record = TransplantSummary(
            file=recipients.name,
            simulated=recipients.simulated,
            horizon=horizon,
            deaths_only=deaths_only,
            patients=len(recipients.frame),
            left_out=recipients.left_out,
            censored_share=float(decisions.censored.mean()),
            test=summarise_survival(test, weights),
            snapshots=snapshots,
            subgroups=summarise_subgroups(features, predictions, options.seed),
        )
        rows = (
            features.join(frame).assign(row=test.rows, years=years, at=date)
            for date, frame in predictions.items()
        )
        result = TransplantStudy(record, pd.concat(rows, ignore_index=True))
        run.publish(
            result.summary,
            result.render_html,
            rows={"rows": result.rows},
            tables={"snapshots": result.table()},
        )
    return result
