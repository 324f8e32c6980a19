"""Simulated bandit logs from labelled tables, as in the DataCOPE paper (section 4, appendices B and C)."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from opecast.data.bandit.log import require_rows
from opecast.data.bandit.tables import Columns
from opecast.data.tables import read_table
from opecast.data.tables.encoding import FeatureEncoder
from opecast.utilities.errors import InputError

BUILT_IN = ("breast_cancer", "diabetes", "digits", "wine")
MAX_CLASSES = 20
ROLES = ("action", "reward", "propensity", "target")


@dataclass(frozen=True)
class SimulatedLog:
    """`frame` has the context, and the columns action, reward, propensity and target.

    `true_rewards` is what the target earns in each row. It is for scoring an estimate, never for making one.
    """

    frame: pd.DataFrame
    context: list[str]
    continuous: bool
    true_rewards: np.ndarray

    @property
    def true_value(self) -> float:
        return float(self.true_rewards.mean())

    def columns(self, with_propensity: bool = True) -> Columns:
        propensity = "propensity" if with_propensity else None
        return Columns(self.context, "action", "reward", propensity, {"target": "target"}, self.continuous)


def read_labelled_table(
    source: str | Path | pd.DataFrame, label: str | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """Features and labels: class codes as integers, or a regression target as floats."""
    if isinstance(source, str) and source in BUILT_IN:
        features, labels = getattr(datasets, f"load_{source}")(return_X_y=True, as_frame=True)
        return features.astype(float), labels.to_numpy()
    if label is None:
        raise InputError(f"Name the label column, or choose a built-in data set: {', '.join(BUILT_IN)}.")
    table = read_table(source, [label])
    require_rows(table.name, len(table))
    features = table.features(table.match(["*"], exclude=[table.resolve(label)]))
    features = features.rename(columns={role: f"feature {role}" for role in ROLES})
    classes = table.labels(label)
    is_regression = (
        table.features([label]).dtypes.iloc[0] == "float64" and len(classes.categories) > MAX_CLASSES
    )
    return features, table.numbers(label) if is_regression else classes.codes.astype(np.int64)


def supervised_to_bandit(
    source: str | Path | pd.DataFrame = "diabetes",
    label: str | None = None,
    noise: float = 0.3,
    target_noise: float = 0.1,
    bias_feature: str | None = None,
    bias_quantile: float = 0.4,
    also_seen: np.ndarray | None = None,
    seed: int = 0,
    greedy: bool = False,
) -> SimulatedLog:
    """Log a linear policy's predictions of the labels, with a small network as the target policy.

    A prediction earns 1 for the right class, or 1 - (prediction - label)² / Var(label) in regression.

    Args:
        source: One of `BUILT_IN`, or any table.
        label: The table's label column.
        noise: Label noise for the logger: the share of random classes, or a variance in units of the label's.
        target_noise: The same for the target.
        bias_feature: The logger learns only from rows where this feature is at most its `bias_quantile`.
        also_seen: Positions of further rows that the logger learns from.
        greedy: The logger always takes its most probable action, as in the paper's code, and its propensity is 1.
    """
    features, labels = read_labelled_table(source, label)
    inputs = FeatureEncoder.fit([features]).transform(features).astype(float)
    seen = np.ones(len(labels), bool)
    if bias_feature is not None:
        values = read_table(features, name="the labelled table").numbers(bias_feature)
        seen = values <= np.quantile(values, bias_quantile)
        seen[[] if also_seen is None else also_seen] = True
    continuous = labels.dtype.kind == "f"
    simulate = _simulate_regression if continuous else _simulate_classification
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        roles, true_rewards = simulate(inputs, labels, seen, noise, target_noise, seed, greedy)
    return SimulatedLog(
        features.assign(**dict(zip(ROLES, roles, strict=True))), list(features), continuous, true_rewards
    )


Simulation = tuple[tuple[np.ndarray, ...], np.ndarray]


def _simulate_classification(
    inputs: np.ndarray,
    labels: np.ndarray,
    seen: np.ndarray,
    noise: float,
    target_noise: float,
    seed: int,
    greedy: bool,
) -> Simulation:
    rng = np.random.default_rng(seed)
    classes = np.unique(labels)

    def add_label_noise(share: float) -> np.ndarray:
        return np.where(rng.random(len(labels)) < share, rng.choice(classes, len(labels)), labels)

    noisy_labels = add_label_noise(noise)[seen]
    seen_classes, probabilities = np.unique(noisy_labels), np.ones((len(labels), 1))
    if len(seen_classes) > 1:
        probabilities = LogisticRegression(max_iter=200).fit(inputs[seen], noisy_labels).predict_proba(inputs)
    if greedy:
        probabilities = np.eye(len(seen_classes))[probabilities.argmax(1)]
    drawn = (probabilities.cumsum(1)[:, :-1] < rng.random((len(labels), 1))).sum(1)
    target = (
        MLPClassifier((64,), max_iter=40, random_state=seed)
        .fit(inputs, add_label_noise(target_noise))
        .predict(inputs)
    )
    actions = seen_classes[drawn]
    propensities = probabilities[np.arange(len(labels)), drawn]
    return (actions, (actions == labels).astype(float), propensities, target), (target == labels).astype(
        float
    )


def _simulate_regression(
    inputs: np.ndarray,
    labels: np.ndarray,
    seen: np.ndarray,
    noise: float,
    target_noise: float,
    seed: int,
    greedy: bool,
) -> Simulation:
    rng = np.random.default_rng(seed)
    centre, scale = labels.mean(), labels.std()
    scores = (labels - centre) / scale
    noisy_labels = (scores + rng.normal(0, noise**0.5, len(scores)))[seen]
    means = Ridge().fit(inputs[seen], noisy_labels).predict(inputs)
    residual_std = max(np.std(noisy_labels - means[seen]), 1e-3)
    actions = means if greedy else rng.normal(means, residual_std)
    network = MLPRegressor(hidden_layer_sizes=(64,), max_iter=100, learning_rate_init=3e-3, random_state=seed)
    target = network.fit(inputs, scores + rng.normal(0, target_noise**0.5, len(scores))).predict(inputs)
    densities = np.ones(len(actions)) if greedy else stats.norm.pdf(actions, means, residual_std) / scale
    roles = centre + scale * actions, 1 - (actions - scores) ** 2, densities, centre + scale * target
    return roles, 1 - (target - scores) ** 2
