"""Simulated logs with known values: trap worlds, each with one violated assumption, and clean worlds with none.

Each function draws one log. The tuning half and the report half call them with different arguments and seeds.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from opecast import Always
from opecast.utilities.fingerprint import derive_seed


@dataclass
class Problem:
    """`value` is the true value of the target "new". `is_null` means that no target beats the logger."""

    frame: pd.DataFrame
    value: float
    options: dict[str, Any] = field(default_factory=dict)
    is_null: bool = False

    def build_arguments(self) -> dict[str, Any]:
        propensity = "p" if "p" in self.frame else None
        defaults = {"context": ["x*"], "action": "a", "reward": "y", "targets": {"new": Always(1)}}
        return defaults | {"propensity": propensity} | self.options


def draw_contexts(rng, row_count, width=3):
    return pd.DataFrame(rng.normal(size=(row_count, width))).add_prefix("x")


def draw_dates(times):
    return np.datetime64("2023-03-01") + (times * 300).astype(int)


def draw_binary(rng, probabilities, size=None):
    return (rng.random(size or len(probabilities)) < probabilities) * 1


def draw_clusters(rng, group_count, sizes, assigned, numeric=False, fitted=False, slopes=False, context="x*"):
    """Groups with random effects on the reward or, with `slopes`, on the action's effect. Every policy is worth 0."""
    group = rng.permutation(np.repeat(np.arange(group_count), sizes(rng, group_count)))
    frame = draw_contexts(rng, len(group))
    frame["unit"] = group + 1000 if numeric else [f"g{index}" for index in group]
    frame["a"] = rng.integers(2, size=group_count)[group] if assigned else rng.integers(2, size=len(group))
    effects = rng.normal(0, 0.6, group_count)[group] * (2 * frame.a - 1 if slopes else 1)
    frame["y"] = 0.5 * frame.x0 + effects + rng.normal(size=len(group))
    return Problem(frame if fitted else frame.assign(p=0.5), 0, {"context": [context]}, is_null=True)


def draw_switchback(rng, day_count):
    """The action is assigned by day, and each day has its own shock."""
    day = np.sort(rng.integers(day_count, size=2500))
    frame = draw_contexts(rng, 2500).assign(a=rng.integers(2, size=day_count)[day], p=0.5)
    frame["at"] = np.datetime64("2023-03-01T00:00") + 1440 * day + rng.integers(1440, size=2500)
    return Problem(
        frame.assign(y=rng.normal(0, 0.4, day_count)[day] + rng.normal(size=2500)), 0, is_null=True
    )


def draw_leak(rng, kind, fitted=False):
    """A column that the action caused is selected by the context's glob."""
    frame = draw_contexts(rng, 2500).assign(a=rng.integers(2, size=2500))
    if kind == "mediator":
        frame["x_after"] = 0.4 * frame.a + rng.normal(size=2500)
        frame["y"], value = frame.x_after + 0.3 * frame.x0 + rng.normal(0, 0.5, 2500), 0.4
    elif kind == "status":
        opened = draw_binary(rng, 0.3 + 0.25 * frame.a)
        frame["x_after"] = np.where(opened, "opened", rng.choice(["sent", "bounced"], 2500))
        frame["y"], value = draw_binary(rng, 0.1 + 0.6 * opened), 0.1 + 0.6 * 0.55
    else:
        visit = draw_binary(rng, 0.3 + 0.2 * frame.a)
        bought = visit * draw_binary(rng, 0.5, 2500)
        frame["x_visit"], frame["x_bought"] = visit, bought
        frame["y"], value = bought * rng.gamma(4, 5, 2500), 0.5 * 0.5 * 20
    return Problem(frame if fitted else frame.assign(p=0.5), value)


def draw_fitted_target(rng, learner, width, independent=False):
    """A policy fitted on the log itself or, if `independent`, on another log. Its value is simulated."""

    def draw_log(row_count):
        frame = draw_contexts(rng, row_count, width).assign(a=rng.integers(2, size=row_count), p=0.5)
        return frame.assign(y=draw_binary(rng, compute_mean(frame, frame.a)))

    def compute_mean(frame, actions):
        return expit(-0.8 + 0.5 * frame.x0 + 0.25 * (2 * actions - 1) * frame.x1)

    frame, population = draw_log(2000), draw_contexts(rng, 20_000, width)
    training, columns = draw_log(2000) if independent else frame, list(population)
    if isinstance(learner(), LinearRegression | HistGradientBoostingRegressor):
        models = [learner().fit(rows[columns], rows.y) for _, rows in training.groupby("a")]

        def choose_actions(rows):
            return (models[1].predict(rows[columns]) > models[0].predict(rows[columns])) * 1

        target = choose_actions(frame)
    else:
        target = learner().fit(training[columns], np.where(training.y, training.a, 1 - training.a))
        choose_actions = target.predict
    return Problem(
        frame, compute_mean(population, choose_actions(population)).mean(), {"targets": {"new": target}}
    )


def draw_null_rules(rng, target_count, binary):
    frame = draw_contexts(rng, 1500, 8).assign(a=rng.integers(2, size=1500), p=0.5)
    frame["y"] = draw_binary(rng, 0.3, 1500) if binary else 0.3 + frame.x0 + rng.normal(size=1500)
    rules = frame.filter(like="x").to_numpy() @ rng.normal(size=(8, target_count)) > 0
    targets = {"new" if index == 0 else f"rule {index}": rule * 1 for index, rule in enumerate(rules.T)}
    return Problem(frame, 0.3, {"targets": targets}, is_null=True)


def draw_rollout(rng, rollout, season, propensity=None):
    """The action has no effect, but its share and the baseline both change with time."""
    times, grid = rng.random(2500), np.linspace(0, 1, 10_001)
    frame = draw_contexts(rng, 2500).assign(day=draw_dates(times), a=draw_binary(rng, rollout(times)))
    frame["y"] = season(times) + 0.3 * frame.x0 + rng.normal(size=2500)
    return Problem(frame.assign(p=propensity) if propensity else frame, season(grid).mean(), is_null=True)


def draw_drift(rng, effect):
    """The effect changes with time. The true value is that of the last tenth of the log."""
    times = np.sort(rng.random(3000))
    frame = draw_contexts(rng, 3000).assign(day=draw_dates(times), a=rng.integers(2, size=3000), p=0.5)
    frame["y"] = frame.a * effect(times) + 0.3 * frame.x0 + rng.normal(size=3000)
    return Problem(frame, effect(np.linspace(0.9, 1, 100)).mean())


def draw_unavailable(rng, is_blocked, fitted=False):
    """Action 2 is impossible in some rows, and would earn nothing there."""
    frame = draw_contexts(rng, 3000).assign(
        x_tier=rng.choice(list("ABCDE"), 3000, p=[0.3, 0.3, 0.2, 0.16, 0.04])
    )
    blocked = is_blocked(frame).to_numpy()
    frame["a"] = rng.integers(3 - blocked)
    frame["y"] = draw_binary(rng, 0.3 + 0.25 * frame.a)
    frame = frame if fitted else frame.assign(p=1 / (3 - blocked))
    return Problem(frame, 0.8 * (1 - blocked.mean()), {"targets": {"new": Always(2)}})


def draw_stores(rng, store_count, row_count, numeric=False):
    """Each store's quality raises both its rewards and its use of action 1, which has no effect."""
    store, quality = rng.integers(store_count, size=row_count), rng.normal(size=store_count)
    frame = draw_contexts(rng, row_count).assign(a=draw_binary(rng, expit(quality[store])))
    frame["x_store"] = store if numeric else [f"store {index}" for index in store]
    return Problem(frame.assign(y=0.6 * quality[store] + rng.normal(size=row_count)), 0, is_null=True)


def draw_rewards(rng, draw, mean, row_count=2000):
    """A randomised log whose rewards have the distribution `draw`."""
    frame = draw_contexts(rng, row_count).assign(a=rng.integers(2, size=row_count), p=0.5)
    return Problem(frame.assign(y=draw(rng, row_count)), mean, is_null=True)


def draw_doses(rng, response, dose, noise):
    frame = draw_contexts(rng, 2500).assign(a=rng.uniform(0, 20, 2500), p=0.05)
    frame["y"] = response(frame.a.to_numpy()) + noise * (0.5 * frame.x0 + rng.normal(size=2500))
    return Problem(
        frame, float(response(np.array(dose))), {"continuous": True, "targets": {"new": Always(dose)}}
    )


def draw_clean(rng, row_count, action_count, reward, fitted=False, ramp=False):
    """Confounding by the context alone, with ids, dates and whole-number columns that carry no correlation."""

    def draw_population(count):
        frame = draw_contexts(rng, count, 4).assign(
            x_age=rng.integers(18, 90, count), x_spend=rng.lognormal(size=count)
        )
        frame["x_region"] = rng.integers(6, size=count)
        base = np.sin(frame.x0) + (frame.x_age - 54) / 50 + 0.1 * frame.x_region - 0.3
        signal = base.to_numpy()[:, None] + 0.5 * frame[["x1", "x2", "x3"]].to_numpy()[:, :action_count]
        return frame, expit(signal) if reward == "binary" else np.exp(
            0.3 * signal
        ) if reward == "skewed" else signal

    def choose_actions(frame):
        return frame[["x1", "x2", "x3"]].to_numpy()[:, :action_count].argmax(1)

    (frame, means), (population, all_means) = draw_population(row_count), draw_population(100_000)
    times, rows = rng.random(row_count), np.arange(row_count)
    logits = 0.4 * frame[["x0", "x2", "x1"]].to_numpy()[:, :action_count]
    logits[:, 0] += ramp * 3 * (times - 0.5)
    probabilities = softmax(logits, 1)
    actions = (probabilities.cumsum(1)[:, :-1] < rng.random((row_count, 1))).sum(1)
    mean = means[rows, actions] + ramp * times
    draws = {"binary": draw_binary(rng, mean), "skewed": mean * rng.lognormal(-0.32, 0.8, row_count)}
    frame = frame.assign(
        a=actions, y=draws.get(reward, mean + rng.normal(size=row_count)), day=draw_dates(times)
    )
    frame = frame.assign(
        user=rng.integers(row_count // 8, size=row_count), x_region=frame.x_region.map("r{}".format)
    )
    value = all_means[np.arange(len(population)), choose_actions(population)].mean() + ramp / 2
    targets = {"new": choose_actions(frame), "first": Always(0)}
    return Problem(
        frame if fitted else frame.assign(p=probabilities[rows, actions]), value, {"targets": targets}
    )


def draw_equal_sizes(size):
    return lambda rng, count: np.full(count, size)


def draw_skewed_sizes(rng, count):
    return np.ceil(rng.lognormal(1.2, 1, count)).astype(int)


def draw_purchases(rate):
    return lambda rng, count: draw_binary(rng, rate, count) * rng.lognormal(3.5, 1, count)


BOOSTED = partial(HistGradientBoostingRegressor, max_iter=30, random_state=0)
TRAP_WORLDS = {
    "tuning": {
        "clusters: users": partial(draw_clusters, group_count=100, sizes=draw_equal_sizes(25), assigned=True),
        "clusters: slopes": partial(
            draw_clusters,
            group_count=80,
            sizes=draw_equal_sizes(30),
            assigned=False,
            slopes=True,
            context="*",
        ),
        "leak: mediator": partial(draw_leak, kind="mediator"),
        "leak: funnel": partial(draw_leak, kind="funnel"),
        "fitted: boosted": partial(draw_fitted_target, learner=BOOSTED, width=5),
        "fitted: linear": partial(draw_fitted_target, learner=LinearRegression, width=10),
        "fitted: logistic": partial(draw_fitted_target, learner=LogisticRegression, width=8),
        "many targets: binary": partial(draw_null_rules, target_count=20, binary=True),
        "time: ramp": partial(draw_rollout, rollout=lambda t: 0.15 + 0.7 * t, season=lambda t: t),
        "time: fading": partial(draw_drift, effect=lambda t: 0.6 - 0.9 * t),
        "support: level": partial(draw_unavailable, is_blocked=lambda frame: frame.x_tier == "E"),
        "levels: 150 stores": partial(draw_stores, store_count=150, row_count=3000),
        "levels: 700 stores": partial(draw_stores, store_count=700, row_count=3000),
        "tails: Pareto 1.3": partial(
            draw_rewards, draw=lambda rng, count: rng.pareto(1.3, count), mean=1 / 0.3
        ),
        "tails: rare spend": partial(draw_rewards, draw=draw_purchases(0.005), mean=0.005 * np.exp(4)),
        "kernel: peak": partial(
            draw_doses, response=lambda a: np.exp(-((a - 8) ** 2) / 2), dose=8.0, noise=0.2
        ),
        "kernel: step": partial(draw_doses, response=lambda a: 0.5 * (a < 12), dose=11.99, noise=0.3),
    },
    "report": {
        "clusters: numeric ids": partial(
            draw_clusters, group_count=400, sizes=draw_skewed_sizes, assigned=True, numeric=True, fitted=True
        ),
        "clusters: 30 schools": partial(
            draw_clusters, group_count=30, sizes=draw_equal_sizes(70), assigned=True, context="*"
        ),
        "clusters: switchback": partial(draw_switchback, day_count=60),
        "leak: status": partial(draw_leak, kind="status"),
        "leak: funnel, fitted": partial(draw_leak, kind="funnel", fitted=True),
        "fitted: boosted stumps": partial(
            draw_fitted_target, learner=partial(BOOSTED, max_leaf_nodes=4), width=12
        ),
        "fitted: linear, wide": partial(draw_fitted_target, learner=LinearRegression, width=20),
        "fitted: tree": partial(
            draw_fitted_target, learner=partial(DecisionTreeClassifier, max_depth=4), width=6
        ),
        "many targets: normal": partial(draw_null_rules, target_count=40, binary=False),
        "time: staged rollout": partial(
            draw_rollout, rollout=lambda t: np.where(t < 0.6, 0.25, 0.75), season=lambda t: np.cos(4 * t)
        ),
        "time: wrong propensity": partial(
            draw_rollout, rollout=lambda t: 0.2 + 0.6 * t, season=lambda t: t**2, propensity=0.5
        ),
        "time: reversal": partial(draw_drift, effect=lambda t: np.where(t < 0.7, 0.4, -0.3)),
        "support: range, fitted": partial(
            draw_unavailable, is_blocked=lambda frame: frame.x1 < -1.6, fitted=True
        ),
        "support: two columns": partial(
            draw_unavailable, is_blocked=lambda frame: (frame.x0 > 0.5) & (frame.x2 > 0.6)
        ),
        "levels: 500 stores": partial(draw_stores, store_count=500, row_count=3000),
        "levels: numeric stores": partial(draw_stores, store_count=120, row_count=3000, numeric=True),
        "tails: lognormal 2.2": partial(
            draw_rewards, draw=lambda rng, count: rng.lognormal(0, 2.2, count), mean=np.exp(2.42)
        ),
        "tails: losses": partial(
            draw_rewards, draw=lambda rng, count: -rng.pareto(1.6, count), mean=-1 / 0.6
        ),
        "tails: rare spend": partial(draw_rewards, draw=draw_purchases(0.015), mean=0.015 * np.exp(4)),
        "kernel: kink": partial(draw_doses, response=lambda a: -np.abs(a - 6), dose=6.0, noise=0.3),
        "kernel: root": partial(draw_doses, response=np.sqrt, dose=0.3, noise=0.2),
        "kernel: threshold": partial(draw_doses, response=lambda a: 1.0 * (a > 5), dose=5.02, noise=0.6),
    },
}
CLEAN_WORLDS = {
    "tuning": {
        "clean: binary": partial(draw_clean, row_count=2000, action_count=2, reward="binary"),
        "clean: normal, fitted": partial(
            draw_clean, row_count=1500, action_count=3, reward="normal", fitted=True
        ),
        "clean: known ramp": partial(draw_clean, row_count=2000, action_count=2, reward="normal", ramp=True),
        "clean: boosted elsewhere": partial(draw_fitted_target, learner=BOOSTED, width=5, independent=True),
        "clean: smooth doses": partial(draw_doses, response=lambda a: np.sin(a / 5), dose=9.0, noise=0.5),
    },
    "report": {
        "clean: normal": partial(draw_clean, row_count=3000, action_count=3, reward="normal"),
        "clean: binary, fitted": partial(
            draw_clean, row_count=2500, action_count=2, reward="binary", fitted=True
        ),
        "clean: skewed, small": partial(draw_clean, row_count=600, action_count=2, reward="skewed"),
        "clean: linear elsewhere": partial(
            draw_fitted_target, learner=LinearRegression, width=12, independent=True
        ),
        "clean: quadratic doses": partial(
            draw_doses, response=lambda a: -(((a - 10) / 8) ** 2), dose=12.0, noise=0.7
        ),
    },
}


def draw_problem(half: str, world: str, repeat: int) -> Problem:
    return (TRAP_WORLDS[half] | CLEAN_WORLDS[half])[world](
        np.random.default_rng(derive_seed(half, world, repeat))
    )
