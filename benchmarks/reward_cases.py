"""The reward ensemble alone, on a category with thousands of levels and on a reward that is mostly zero.

OPECAST_DATA=... python -m benchmarks.reward_cases
"""

import numpy as np
import pandas as pd

import opecast
from benchmarks.intervals.worlds import get_public_path
from benchmarks.reward_error import measure_ensemble, measure_lightgbm


def compare_on_levels(level_count: int, row_count: int = 20_000) -> None:
    """Each simulated store has its own mean reward and its own effect of the action."""
    rng = np.random.default_rng(level_count)
    contexts = pd.DataFrame(rng.normal(size=(row_count, 3))).add_prefix("x")
    stores, actions = rng.integers(level_count, size=row_count), rng.integers(2, size=row_count)
    levels, effects = rng.normal(0, [[0.8], [0.4]], (2, level_count))[:, stores]
    both = np.column_stack([actions, np.ones_like(actions)])
    means = (levels + np.sin(contexts["x0"].to_numpy()))[:, None] + both * (0.3 + effects[:, None])
    contexts["x_store"] = pd.Categorical([f"store {store}" for store in stores])
    rewards = rng.normal(means[:, 0])
    models = opecast.assess(
        contexts.assign(a=actions, y=rewards), context=["x*"], action="a", reward="y", propensity=0.5,
        targets={"new": opecast.Always(1)}, cluster="none",
    ).models  # fmt: skip
    measured = measure_ensemble(models, 1, means, np.ones(row_count))
    print(level_count, "levels:", measured, "LightGBM:", measure_lightgbm(contexts, both, rewards, means))


def compare_on_spend() -> None:
    table = pd.read_csv(get_public_path("treatment", "hillstrom", "hillstrom.csv"))
    arms = ["Mens E-Mail", "No E-Mail"]
    models = opecast.assess(
        table, context=["recency", "history", "mens", "womens", "zip_code", "newbie", "channel"], action="treatment",
        reward="spend", propensity=1 / 3, targets={arm: opecast.Always(arm) for arm in arms},
    ).models  # fmt: skip
    mens, none = models.uncertainty.mean[:, 1:].mean(0).tolist()
    observed = table.groupby("treatment")["spend"].mean()[arms]
    print(
        f"Effect of the men's e-mail on spend: {mens - none:.2f}; in the data: {-observed.diff().iloc[1]:.2f}"
    )


if __name__ == "__main__":
    compare_on_levels(2000)
    compare_on_spend()
