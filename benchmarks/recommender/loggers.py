"""Simulated logs that several policies wrote, and obp's estimators for several loggers on them."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.recommender.problem import Problem, sample_actions, sample_rewards


class World(NamedTuple):
    """Each logger is a softmax of the scores times its `sharpness`. Infinity makes it deterministic."""

    sharpness: tuple[float, ...]
    shares: tuple[float, ...]
    has_all_propensities: bool
    is_binary: bool = False
    action_count: int = 8
    row_count: int = 4000


WORLDS = {
    "tuning": {
        "opposed": World((2.0, -3.0), (0.5, 0.5), True),
        "opposed, own propensity": World((2.0, -3.0), (0.5, 0.5), False),
        "production, own propensity": World((np.inf, 0.0), (0.8, 0.2), False),
    },
    "report": {
        "three": World((3.0, 0.0, -2.0), (0.3, 0.1, 0.6), True, is_binary=True, action_count=10),
        "three, own propensity": World(
            (3.0, 0.0, -2.0), (0.3, 0.1, 0.6), False, is_binary=True, action_count=10
        ),
        "production": World((np.inf, 0.5), (0.7, 0.3), True, action_count=5),
        "production, own propensity": World((np.inf, 0.5), (0.7, 0.3), False, action_count=5),
    },
}


def build_problem(world: World, seed: int) -> Problem:
    rng, (count, rows) = np.random.default_rng(seed), world[-2:]
    contexts, indices = rng.normal(size=(rows, 5)), np.arange(rows)
    scores = np.tanh(contexts @ rng.normal(size=(5, count)) / 2) + 0.5 * rng.normal(size=count)
    means = expit(scores - 1) if world.is_binary else scores
    first, second = (scores + contexts @ rng.normal(size=(5, count)) / 5 for _ in range(2))
    policies = np.stack([softmax(min(each, 1e9) * first, axis=1) for each in world.sharpness], 1)
    loggers = rng.choice(len(world.shares), rows, p=world.shares)
    actions = sample_actions(policies[indices, loggers], rng)
    rewards, propensities = (
        sample_rewards(means[indices, actions], world.is_binary, rng),
        policies[indices, :, actions],
    )
    targets = {"greedy": np.eye(count)[second.argmax(1)], "uniform": np.full((rows, count), 1 / count)}
    frame = pd.DataFrame(contexts).add_prefix("x")
    frame = frame.assign(
        action=actions, reward=rewards, policy=loggers, propensity=propensities[indices, loggers]
    )
    arguments = {
        "context": ["x*"],
        "action": "action",
        "reward": "reward",
        "propensity": "propensity",
        "logger": "policy",
    }
    if world.has_all_propensities:
        frame, arguments["logger_probs"] = frame.join(pd.DataFrame(propensities).add_prefix("by_")), "by_"

    def estimate_with_obp() -> dict[str, dict[str, float]]:
        from lightgbm import LGBMRegressor
        from obp import ope

        model = ope.RegressionModel(
            LGBMRegressor(num_leaves=8, learning_rate=0.07, verbose=-1, n_jobs=1), count
        )
        predicted = model.fit_predict(contexts, actions, rewards, n_folds=3, random_state=0)
        methods = {
            "naive DR": ope.MultiLoggersNaiveDoublyRobust(),
            "weighted DR": ope.MultiLoggersWeightedDoublyRobust(),
        } | ({"balanced DR": ope.MultiLoggersBalancedDoublyRobust()} if world.has_all_propensities else {})
        logged = {
            "reward": rewards,
            "action": actions,
            "pscore": frame["propensity"].to_numpy(),
            "stratum_idx": loggers,
        }
        logged |= {
            "pscore_avg": propensities @ np.bincount(loggers) / rows,
            "estimated_rewards_by_reg_model": predicted,
        }
        return {
            name: {
                key: method.estimate_policy_value(action_dist=policy[..., None], **logged)
                for key, method in methods.items()
            }
            for name, policy in targets.items()
        }

    truths = {name: float((policy * means).sum(1).mean()) for name, policy in targets.items()}
    arguments["targets"] = {name: pd.DataFrame(policy) for name, policy in targets.items()}
    return Problem(frame, arguments, truths, estimate_with_obp)
