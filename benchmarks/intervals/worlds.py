"""Simulated bandit problems with a known truth, in two halves: one to tune on and one to report on.

A world is a population of contexts with every action's true mean reward. A problem draws a log from it under one
overlap regime. Even repeats come with the logger's propensities, and odd ones without.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import special, stats

from opecast.data.supervised import read_labelled_table
from opecast.utilities.fingerprint import derive_seed

REGIMES = ("good", "moderate", "poor", "deficient")
# How sharply the logger follows its own preferences, which offset away from the target's.
SHARPNESS = {"good": 0.25, "moderate": 1.0, "poor": 2.5, "deficient": 0.6}
# For continuous actions: how far the logger's mean is from the target, in its own standard deviations.
SHIFT = {"good": 0.3, "moderate": 1.0, "poor": 2.0, "deficient": 0.5}
UNSUPPORTED_SHARE = 0.35
POPULATION = 200_000

Draw = Callable[[np.random.Generator, np.ndarray, np.ndarray], np.ndarray]


@dataclass
class Population:
    """`means` is (contexts, actions), or a function of (rows, actions) if actions are continuous."""

    contexts: np.ndarray
    means: np.ndarray | Callable[[np.ndarray, np.ndarray], np.ndarray]
    draw: Draw
    best_guess: np.ndarray | None = None
    # In a randomised trial, a row exists only for the action that it was given.
    assigned: np.ndarray | None = None


@dataclass
class Problem:
    contexts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray | None
    target: np.ndarray
    truth: float
    # The logger's distribution function, with which a peer that needs discrete actions can bin them.
    logger_cdf: Callable[[np.ndarray], np.ndarray] | None = None
    # (rows, 2) true mean rewards of the logged action and of the target's favourite, where they are known.
    true_means: np.ndarray | None = None
    # The logger's probability of that favourite, over that of a uniform logger or of its own mode.
    target_overlap: np.ndarray | None = None


def standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(0)) / np.maximum(values.std(0), 1e-9)


def sample_surface(rng: np.random.Generator, contexts: np.ndarray, shape: str, outputs: int) -> np.ndarray:
    """Random functions of the contexts, with mean 0 and variance 1."""
    width = contexts.shape[1]
    basis = contexts
    if shape == "smooth":
        basis = np.sin(contexts @ rng.normal(0, 1.2 / width**0.5, (width, 12)) + rng.uniform(0, 6, 12))
    elif shape == "steps":
        splits = contexts[:, rng.integers(0, width, (2, 10))] > rng.normal(0, 0.6, (2, 10))
        basis = splits.all(1).astype(float)
    return standardise(basis @ rng.normal(size=(basis.shape[1], outputs)))


def add_noise(signal: np.ndarray, reward: str) -> tuple[np.ndarray, Callable]:
    """True means for a signal, and how rewards are drawn around them."""
    if reward in ("binary", "rare"):
        return special.expit(
            signal - (3.5 if reward == "rare" else 0.5)
        ), lambda rng, m: 1.0 * (rng.random(len(m)) < m)
    if reward == "lognormal":
        return np.exp(0.5 * signal), lambda rng, m: m * rng.lognormal(-0.5, 1, len(m))
    if reward == "student":
        return signal, lambda rng, m: m + 0.7 * rng.standard_t(3, len(m))
    return signal, lambda rng, m: m + rng.normal(0, 0.8, len(m))


def build_synthetic_population(
    rng: np.random.Generator, shape: str, reward: str, actions: int, width: int
) -> Population:
    contexts = rng.normal(size=(POPULATION, width))
    parts = sample_surface(rng, contexts, shape, actions + 1)
    means, noise = add_noise(0.7 * parts[:, :1] + 0.8 * parts[:, 1:] + rng.normal(0, 0.3, actions), reward)
    return Population(contexts, means, lambda rng, rows, taken: noise(rng, means[rows, taken]))


def build_dosing_population(rng: np.random.Generator, shape: str, reward: str) -> Population:
    contexts = rng.normal(size=(POPULATION, 5))
    base, ideal = sample_surface(rng, contexts, shape, 2).T

    def signal(rows: np.ndarray, doses: np.ndarray) -> np.ndarray:
        return 0.6 * base[rows] + 2 * np.exp(-0.4 * (doses - ideal[rows]) ** 2) - 1

    def draw(rng: np.random.Generator, rows: np.ndarray, doses: np.ndarray) -> np.ndarray:
        means, noise = add_noise(signal(rows, doses), reward)
        return noise(rng, means)

    return Population(
        contexts, lambda rows, doses: add_noise(signal(rows, doses), reward)[0], draw, 0.7 * ideal
    )


def get_public_path(*parts: str) -> Path:
    return Path(os.environ["OPECAST_DATA"], *parts)


def build_supervised_population(rng: np.random.Generator, name: str) -> Population:
    source = (
        (get_public_path("supervised", "BostonHousing.csv"), "medv") if name == "boston" else (name, None)
    )
    features, labels = read_labelled_table(*source)
    contexts = standardise(features.to_numpy(float))
    if labels.dtype.kind != "f":
        means = np.eye(labels.max() + 1)[labels]
        return Population(contexts, means, lambda _, rows, taken: means[rows, taken])
    scores = standardise(labels)

    def reward(rows: np.ndarray, guesses: np.ndarray) -> np.ndarray:
        return 1 - (guesses - scores[rows]) ** 2

    guess = contexts @ np.linalg.lstsq(contexts, scores)[0]
    return Population(contexts, reward, lambda _, rows, guesses: reward(rows, guesses), guess)


def build_ihdp_population(rng: np.random.Generator, file: int) -> Population:
    table = np.loadtxt(get_public_path("treatment", "ihdp", f"ihdp_npci_{file}.csv"), delimiter=",")
    means = table[:, 3:5]
    return Population(
        standardise(table[:, 5:]), means, lambda rng, rows, taken: rng.normal(means[rows, taken])
    )


def build_hillstrom_population(rng: np.random.Generator, reward: str) -> Population:
    table = pd.read_csv(get_public_path("treatment", "hillstrom", "hillstrom.csv"))
    contexts = pd.get_dummies(
        table[["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"]]
    )
    assigned, rewards = pd.factorize(table["treatment"], sort=True)[0], table[reward].to_numpy(float)
    # Each row stands for its own arm with weight 3, so a target's mean over these is the trial's own estimate.
    means = 3 * np.eye(3)[assigned] * rewards[:, None]
    return Population(
        standardise(contexts.to_numpy(float)), means, lambda _, rows, __: rewards[rows], None, assigned
    )


# Each world's rows and population.
HALVES = {
    "tuning": {
        "linear, binary": (
            500,
            partial(build_synthetic_population, shape="linear", reward="binary", actions=5, width=8),
        ),
        "smooth, normal": (
            2000,
            partial(build_synthetic_population, shape="smooth", reward="normal", actions=10, width=6),
        ),
        "steps, lognormal": (
            5000,
            partial(build_synthetic_population, shape="steps", reward="lognormal", actions=4, width=10),
        ),
        "smooth, rare": (
            50_000,
            partial(build_synthetic_population, shape="smooth", reward="rare", actions=3, width=5),
        ),
        "linear, Student": (
            1000,
            partial(build_synthetic_population, shape="linear", reward="student", actions=3, width=15),
        ),
        "dosing, normal": (2000, partial(build_dosing_population, shape="linear", reward="normal")),
        "breast cancer": (569, partial(build_supervised_population, name="breast_cancer")),
        "diabetes": (500, partial(build_supervised_population, name="diabetes")),
        "IHDP 1": (747, partial(build_ihdp_population, file=1)),
        "Hillstrom spend": (10_000, partial(build_hillstrom_population, reward="spend")),
    },
    "report": {
        "smooth, binary": (
            2000,
            partial(build_synthetic_population, shape="smooth", reward="binary", actions=8, width=8),
        ),
        "steps, normal": (
            50_000,
            partial(build_synthetic_population, shape="steps", reward="normal", actions=3, width=6),
        ),
        "linear, lognormal": (
            1000,
            partial(build_synthetic_population, shape="linear", reward="lognormal", actions=4, width=10),
        ),
        "smooth, Student": (
            500,
            partial(build_synthetic_population, shape="smooth", reward="student", actions=2, width=5),
        ),
        "dosing, binary": (5000, partial(build_dosing_population, shape="smooth", reward="binary")),
        "digits": (1797, partial(build_supervised_population, name="digits")),
        "wine": (500, partial(build_supervised_population, name="wine")),
        "Boston": (506, partial(build_supervised_population, name="boston")),
        "IHDP 2": (747, partial(build_ihdp_population, file=2)),
        "Hillstrom visits": (10_000, partial(build_hillstrom_population, reward="visit")),
    },
}
WORLDS = HALVES["tuning"] | HALVES["report"]


@cache
def build_population(world: str) -> Population:
    return WORLDS[world][1](np.random.default_rng(derive_seed(world)))


def build_problem(world: str, regime: str, repeat: int) -> Problem:
    rng = np.random.default_rng(derive_seed(world, regime, repeat))
    people = build_population(world)
    make = _build_discrete_problem if people.best_guess is None else _build_continuous_problem
    drawn = make(rng, people, WORLDS[world][0], regime, repeat)
    if repeat % 2:
        drawn.propensities = drawn.logger_cdf = None
    return drawn


def _mark_unsupported_rows(rng: np.random.Generator, contexts: np.ndarray) -> np.ndarray:
    side = sample_surface(rng, contexts, "linear", 1)[:, 0]
    return side > np.quantile(side, 1 - UNSUPPORTED_SHARE)


def _build_discrete_problem(
    rng: np.random.Generator, people: Population, rows: int, regime: str, repeat: int
) -> Problem:
    contexts, means = people.contexts, people.means
    count = means.shape[1]
    preference = 0.6 * sample_surface(rng, contexts, "linear", count)
    if people.assigned is None:
        # The target is a linear policy that has learned something, and it depends on the contexts alone.
        design = np.column_stack([contexts, np.ones(len(contexts))])
        advantage = design @ np.linalg.lstsq(design, means - means.mean(1, keepdims=True))[0]
        preference += advantage / advantage.std()
    favourite = np.eye(count)[preference.argmax(1)]
    target = favourite if repeat % 4 < 2 else 0.8 * favourite + 0.2 / count
    logger = special.softmax(
        SHARPNESS[regime] * (sample_surface(rng, contexts, "linear", count) - 0.5 * favourite), 1
    )
    if regime == "deficient":
        logger *= 1 - favourite * _mark_unsupported_rows(rng, contexts)[:, None]
        logger /= logger.sum(1, keepdims=True)
    chosen = rng.integers(0, len(contexts), rows if people.assigned is None else 4 * rows)
    taken = (logger[chosen].cumsum(1)[:, :-1] < rng.random((len(chosen), 1))).sum(1)
    if people.assigned is not None:
        kept = np.flatnonzero(taken == people.assigned[chosen])[:rows]
        chosen, taken = chosen[kept], taken[kept]
    truth = float((target * means).sum(1).mean())
    rewards, best = people.draw(rng, chosen, taken), favourite[chosen].argmax(1)
    true_means = means[chosen[:, None], np.column_stack([taken, best])] if people.assigned is None else None
    return Problem(
        contexts[chosen],
        taken,
        rewards,
        logger[chosen, taken],
        target[chosen],
        truth,
        None,
        true_means,
        count * logger[chosen, best],
    )


def _build_continuous_problem(
    rng: np.random.Generator, people: Population, rows: int, regime: str, repeat: int
) -> Problem:
    contexts = people.contexts
    drift, offset = sample_surface(rng, contexts, "linear", 2).T
    target = people.best_guess + 0.2 * drift
    spread = 0.5 if regime == "poor" else 0.8
    centres = target + SHIFT[regime] * spread * (0.7 + 0.7 * offset)
    chosen = rng.integers(0, len(contexts), rows)
    floor = np.full(rows, -np.inf)
    if regime == "deficient":
        floor = np.where(_mark_unsupported_rows(rng, contexts), (target + 0.6 - centres) / spread, -np.inf)[
            chosen
        ]
    logger = stats.truncnorm(floor, np.inf, centres[chosen], spread)
    taken = logger.ppf(rng.random(rows))
    truth = float(people.means(np.arange(len(contexts)), target).mean())
    rewards = people.draw(rng, chosen, taken)
    true_means = np.column_stack([people.means(chosen, actions) for actions in (taken, target[chosen])])
    overlap = logger.pdf(target[chosen]) * spread * (2 * np.pi) ** 0.5
    return Problem(
        contexts[chosen],
        taken,
        rewards,
        logger.pdf(taken),
        target[chosen],
        truth,
        logger.cdf,
        true_means,
        overlap,
    )
