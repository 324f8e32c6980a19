"""What a learned policy does, as the share of each action and as a few rules."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.subgroup_rules import Condition
from opecast.data.tables.dates import MIN_NUMERIC_DATE
from opecast.estimation.learning.allocation import compute_mass
from opecast.estimation.learning.effects import CANDIDATES
from opecast.estimation.learning.learner import Learner
from opecast.estimation.learning.records import PolicySummary, RuleSummary
from opecast.estimation.learning.tree import Leaf, predict_tree_scores
from opecast.estimation.results import mark_private

APPROXIMATION_DEPTH = 2
NEGATIONS = {">": "<=", "<=": ">", "=": "!=", "is missing": "is known"}


def summarize_policy(
    learner: Learner, log: BanditLog, labels: Sequence[str], columns: list[str]
) -> PolicySummary:
    """`labels` name the candidate actions, and the policy reads `columns`."""
    (depth, budget, control), weights = learner.constraints, learner.weights / learner.weights.sum()
    features, mass = learner.features, learner.policies.mass
    leaves = learner.policies.leaves or learner.fit_tree(mass, APPROXIMATION_DEPTH)
    scores = predict_tree_scores(leaves, features)
    tree_mass = mass if depth else compute_mass(scores, None)
    rules = []
    for leaf in leaves:
        rows = leaf.compute_mask(features)
        probabilities = tree_mass[rows.argmax()]
        # Of a leaf that the budget divides, the treatment is named.
        action = int((probabilities + (probabilities > 0) * (np.arange(len(labels)) != control)).argmax())
        text = describe_leaf(leaf, features, log.date_columns)
        rules.append(RuleSummary(text, labels[action], float(probabilities[action]), float(weights @ rows)))
    shares = weights @ mass
    preferred, allowed = (
        compute_mass(each, learner.allocate_budget(each, budget)) for each in (learner.gains, learner.scores)
    )
    return PolicySummary(
        depth=depth,
        budget=budget,
        control=None if budget is None else labels[control],
        logging_treated_fraction=budget
        and float(np.average(~learner.data.indicators[:, control], weights=learner.data.sample_weights)),
        actions={
            labels[index]: float(shares[index])
            for index in np.argsort(-shares, kind="stable")
            if shares[index]
        },
        rules=rules,
        agreement=float(weights @ np.minimum(mass, tree_mass).sum(1)),
        fallback_fraction=float(weights @ np.abs(preferred - allowed).sum(1) / 2),
        columns=columns,
        effect_model=dict(zip(CANDIDATES, learner.rule.effects.weights.tolist(), strict=True)),
    )


def describe_leaf(leaf: Leaf, features: pd.DataFrame, date_columns: Sequence[str]) -> str:
    """Join the leaf's conditions. Of two bounds on one side of a column, only the later and tighter one is kept."""
    parts = {}
    for condition, is_met in leaf.path:
        column, value, cells = condition.column, condition.value, features[condition.column]
        sign = condition.operator if is_met else NEGATIONS[condition.operator]
        if sign in (">", "<=") and cells.nunique() == 2 and column not in date_columns:
            sign, value = "=", float(cells.max() if sign == ">" else cells.min())
        elif column in date_columns and isinstance(value, float) and cells.min() <= MIN_NUMERIC_DATE:
            value = str(pd.Timestamp(value, unit="D").round("s")).removesuffix(" 00:00:00")
        text = str(Condition(column, sign, value))
        if not is_met and value is not None and cells.isna()[leaf.compute_mask(features)].any():
            text = f"({text} or missing)"
        parts[column, sign, value if sign == "!=" else None] = text
    return mark_private(" and ".join(parts.values())) if parts else "every row"
