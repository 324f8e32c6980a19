"""A linear process whose values have a closed form."""

import numpy as np
import pandas as pd
from scipy.special import expit

ROLES = {"context": ["x"], "action": "arm", "reward": "y", "propensity": "p", "episode": "id"}


def simulate_episodes(count=300, horizon=4, seed=0, effect=0.5, delay=0, decay=0.5, confounding=0.5):
    """The reward is x - 0.2·a plus noise, and a treatment raises x by `effect`, `delay` steps after the next."""
    rng = np.random.default_rng(seed)
    x, pending, frames = rng.normal(size=count), [0] * delay, []
    for step in range(horizon):
        probability = expit(confounding * x)
        treated = rng.random(count) < probability
        columns = {"id": np.arange(count), "t": step, "x": x, "arm": np.where(treated, "B", "A")}
        columns |= {"y": x - 0.2 * treated + 0.3 * rng.normal(size=count)}
        frames.append(pd.DataFrame(columns | {"p": np.where(treated, probability, 1 - probability)}))
        pending.append(treated)
        x = decay * x + effect * pending.pop(0) + 0.5 * rng.normal(size=count)
    return pd.concat(frames).sort_values(["id", "t"], ignore_index=True)


def compute_treated_value(horizon=4, delay=0, discount=1.0):
    """The expected return of always taking B. That of always taking A is 0."""
    return sum(discount**step * (1 - 0.5 ** max(step - delay, 0) - 0.2) for step in range(horizon))
