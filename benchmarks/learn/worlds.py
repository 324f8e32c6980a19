"""Worlds for policy learning: real covariates with simulated decisions and outcomes, so true values are known.

A world's population is a public table, and a log is an independent sample of its rows. OPECAST_DATA names the
directory of the public data.
"""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn import datasets

MAX_POPULATION = 16_000


def get_data_path(name: str) -> Path:
    return Path(os.environ["OPECAST_DATA"], "treatment", name)


@cache
def load_covariates(name: str) -> pd.DataFrame:
    if name == "acic":
        frame = pd.read_parquet(get_data_path("acic2016/covariates.parquet"))
    elif name == "ihdp":
        frame = pd.read_csv(get_data_path("ihdp/ihdp_npci_1.csv"), header=None).iloc[:, 5:].add_prefix("x")
    elif name == "hillstrom":
        frame = pd.read_csv(get_data_path("hillstrom/hillstrom.csv")).iloc[:, :8]
    elif name == "lalonde":
        frame = pd.read_stata(get_data_path("lalonde/cps_mixtape.dta")).iloc[:, 2:-1].astype(float)
    else:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).data
    return frame.iloc[:MAX_POPULATION]


def standardize(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / values.std(0).clip(1e-12)


def draw_surface(shape: str, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw a standardised function of random columns of `inputs`."""
    level_counts = np.array([min(len(np.unique(column)), 10) for column in inputs.T]) ** 2
    a, b, c, d = inputs[:, rng.choice(inputs.shape[1], 4, False, level_counts / level_counts.sum())].T
    cuts = rng.uniform(-0.4, 0.4, 3)
    surfaces = {
        "dense": inputs @ rng.normal(size=inputs.shape[1]),
        "sparse": a - 0.7 * b + 0.4 * c,
        "tree": np.where(a > cuts[0], 1.0 + (b > cuts[1]), 1.5 * (c > cuts[2])),
        "smooth": np.sin(2 * a) + 0.5 * np.abs(b) + np.tanh(c + d),
        "product": a * b + 0.5 * c,
        "null": np.zeros(len(inputs)),
    }
    return standardize(surfaces[shape]) * rng.choice([-1, 1])


class Problem(NamedTuple):
    """A log, and each action's true mean reward on every row of the population."""

    log: pd.DataFrame
    population: pd.DataFrame
    means: np.ndarray
    logging_value: float
    has_propensities: bool

    def compute_value(self, actions: np.ndarray) -> float:
        return float(self.means[np.arange(len(self.means)), np.asarray(actions, int)].mean())

    def compute_regret(self, actions: np.ndarray) -> float:
        return float(self.means.max(1).mean()) - self.compute_value(actions)


@dataclass(frozen=True)
class World:
    """`effect` is a shape of `draw_surface`, or a function that returns the means and the logger's probabilities.

    `strength` is the effect's standard deviation, in units of the noise or of log-odds. `logger` is `uniform`, or
    depends on the context with propensities that are `given` or `hidden`.
    """

    covariates: str
    effect: str | Callable[[], tuple[np.ndarray, np.ndarray | None]]
    row_count: int
    logger: str
    strength: float = 0.5
    action_count: int = 2
    is_binary: bool = False


def load_acic_setting(setting: int) -> tuple[np.ndarray, np.ndarray]:
    rows = pd.read_parquet(get_data_path("acic2016/outcomes.parquet"), filters=[("setting", "==", setting)])
    return rows[["mu0", "mu1"]].to_numpy(float), np.column_stack([1 - rows.propensity, rows.propensity])


def load_ihdp_surface(replication: int) -> tuple[np.ndarray, None]:
    """The treatment costs its mean effect, since it would otherwise suit nearly every child."""
    means = pd.read_csv(get_data_path(f"ihdp/ihdp_npci_{replication}.csv"), header=None)[[3, 4]].to_numpy()
    return means - means.mean(0), None


def load_digit_rewards() -> tuple[np.ndarray, None]:
    return 0.1 + 0.7 * np.eye(10)[datasets.load_digits().target], None


WORLDS = {
    "tuning": {
        "acic_setting_27": World("acic", lambda: load_acic_setting(27), 4000, "hidden"),
        "ihdp_surface_1": World("ihdp", lambda: load_ihdp_surface(1), 747, "hidden"),
        "acic_tree": World("acic", "tree", 3000, "uniform", 0.3),
        "lalonde_dense": World("lalonde", "dense", 3000, "hidden", 0.3),
        "lalonde_product": World("lalonde", "product", 3000, "given", 0.4, 4),
        "hillstrom_smooth": World("hillstrom", "smooth", 8000, "uniform", 0.5, 3, True),
        "cancer_sparse": World("breast_cancer", "sparse", 600, "given"),
    },
    "report": {
        "acic_setting_57": World("acic", lambda: load_acic_setting(57), 4000, "hidden"),
        "ihdp_surface_2": World("ihdp", lambda: load_ihdp_surface(2), 747, "hidden"),
        "acic_smooth": World("acic", "smooth", 4000, "given", 0.4, 3),
        "lalonde_tree": World("lalonde", "tree", 5000, "hidden", 0.3),
        "hillstrom_sparse": World("hillstrom", "sparse", 10_000, "uniform", 0.4, 2, True),
        "diabetes_product": World("diabetes", "product", 600, "uniform", 0.8),
        "digits_classes": World("digits", load_digit_rewards, 3000, "uniform", 0.5, 10, True),
    },
    "null": {
        "ihdp_null": World("ihdp", "null", 747, "hidden"),
        "lalonde_null": World("lalonde", "null", 1000, "given", 0.0, 3),
        "hillstrom_null": World("hillstrom", "null", 2000, "uniform", 0.0, 2, True),
    },
}


def draw_problem(name: str, seed: int) -> Problem:
    world = next(group[name] for group in WORLDS.values() if name in group)
    rng, population = (
        np.random.default_rng([zlib.crc32(name.encode()), seed]),
        load_covariates(world.covariates),
    )
    inputs = standardize(pd.get_dummies(population).to_numpy(float)).clip(-3, 3)
    inputs = inputs[:, inputs.std(0) > 0]
    baseline = 0.7 * draw_surface("smooth", inputs, rng) + 0.7 * draw_surface("dense", inputs, rng)
    if callable(world.effect):
        means, probabilities = world.effect()
    else:
        effects = [
            draw_surface(world.effect, inputs, rng) + rng.normal(0, 0.3) * (world.effect != "null")
            for _ in range(1, world.action_count)
        ]
        means = baseline[:, None] + world.strength * np.column_stack([0 * baseline, *effects])
        means, probabilities = (
            expit(0.7 * baseline[:, None] - 1.5 + means - baseline[:, None]) if world.is_binary else means,
            None,
        )
    if probabilities is None:
        scores = [
            0.5 * baseline * rng.choice([-1, 1]) + 0.5 * draw_surface("sparse", inputs, rng)
            for _ in range(1, world.action_count)
        ]
        logits = np.column_stack([0 * baseline, *scores]) * (world.logger != "uniform")
        probabilities = 0.85 * softmax(logits, 1) + 0.15 / world.action_count
    rows = rng.integers(len(population), size=world.row_count)
    actions = (rng.random((len(rows), 1)) > probabilities[rows].cumsum(1)[:, :-1]).sum(1)
    expected = means[rows, actions]
    rewards = rng.binomial(1, expected) if world.is_binary else rng.normal(expected)
    log = population.iloc[rows].reset_index(drop=True).assign(action=actions, reward=rewards)
    if world.logger != "hidden":
        log["propensity"] = probabilities[rows, actions]
    return Problem(log, population, means, float((means * probabilities).sum(1).mean()), "propensity" in log)
