"""The checks that run before training, and the changes that they make to the log, so that models train once."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from opecast.data.bandit.folds import FoldSplit, split_clusters, split_rows
from opecast.data.bandit.log import BanditLog
from opecast.data.tables.header import quote_value
from opecast.estimation.bandit.checks.balance import find_confounding_groups
from opecast.estimation.bandit.checks.clusters import (
    MIN_ASSIGNMENT_CORRELATION,
    estimate_assignment_effect,
    find_clusters,
)
from opecast.estimation.bandit.checks.findings import Finding
from opecast.estimation.bandit.checks.leaks import find_caused_columns, find_outcome_columns
from opecast.estimation.bandit.checks.refitting import refit_targets
from opecast.estimation.bandit.checks.time import adjust_for_time, select_time_column
from opecast.estimation.results import Verdict


@dataclass(frozen=True)
class Screening:
    """A log that is ready for training.

    Attributes:
        log: The log without leaked columns, with its clusters and times set, and with refitted targets.
        findings: The findings that concern every target.
        target_findings: The finding on each target that was refitted.
        is_modified: Whether the context, propensities, targets or folds differ from the input's.
    """

    log: BanditLog
    findings: list[Finding] = field(default_factory=list)
    target_findings: dict[str, Finding] = field(default_factory=dict)
    is_modified: bool = False

    def split_folds(self, seed: int) -> FoldSplit | None:
        """Return folds that keep clusters whole, or None for the default split."""
        log = self.log
        # The behaviour model can learn a cluster's propensity only from that cluster's other rows.
        if log.cluster_codes is None or (log.cluster in log.features and _is_confounder(log)):
            return None
        return split_clusters(log.cluster_codes, seed)

    def complete_features(self, features: pd.DataFrame) -> pd.DataFrame:
        """Give new contexts the log's latest time, if the time was added to the context."""
        time = self.log.time
        return (
            features.assign(**{time: self.log.features[time].max()})
            if time and time in self.log.features and time not in features
            else features
        )


def screen_log(original: BanditLog, named_columns: Collection[str] = (), seed: int = 0) -> Screening:
    """Find leaks, clusters, rollouts and refittable targets. The user listed `named_columns` without a glob."""
    outcomes = list(find_outcome_columns(original, named_columns))
    findings = [finding for _, finding in outcomes]
    log = select_time_column(_drop_columns(original, [column for column, _ in outcomes if column]))

    clusters, cluster_findings = find_clusters(log)
    findings += cluster_findings
    if clusters:
        log = replace(log, cluster=clusters.column, cluster_codes=clusters.ids)
    log, time_findings = adjust_for_time(log)
    findings += time_findings
    if clusters and clusters.column in log.features.select_dtypes("category") and not _is_confounder(log):
        # No model sees the identifier of a cluster that it predicts.
        log = _drop_columns(log, [clusters.column])
        if log.propensities is None and original.cluster is None:
            reason = (
                f"The action is assigned by {quote_value(clusters.column)}, so that column cannot be adjusted for. "
                "The answer assumes that the assignment was random given the other columns; --cluster confirms that."
            )
            findings.append(Finding(Verdict.UNCERTAIN, reason, "clusters"))
    if log.propensities is not None:
        caused = dict(find_caused_columns(log))
        log = _drop_columns(log, list(caused))
        findings += caused.values()
    elif (groups := find_confounding_groups(log)) and groups[0] not in log.features and groups[0] != log.time:
        reason = (
            f"The choice of actions varies with {quote_value(groups[0])}, which is not in the context, so actions "
            "were compared within its groups. If it was known before the decision, add it to --context."
        )
        findings.append(Finding(Verdict.UNCERTAIN, reason, "balance"))

    folds = Screening(log).split_folds(seed)
    log, target_findings = refit_targets(log, folds or split_rows(len(log), seed))
    is_same = log.features is original.features and log.propensities is original.propensities
    return Screening(log, findings, target_findings, not is_same or bool(folds or target_findings))


def _is_confounder(log: BanditLog) -> bool:
    """Whether the clusters can be adjusted for, and need to be."""
    correlation = estimate_assignment_effect(log, np.asarray(log.cluster_codes)).correlation
    return log.propensities is None and correlation < MIN_ASSIGNMENT_CORRELATION


def _drop_columns(log: BanditLog, columns: list[str]) -> BanditLog:
    dates = tuple(column for column in log.date_columns if column not in columns)
    return replace(log, features=log.features.drop(columns=columns), date_columns=dates) if columns else log
