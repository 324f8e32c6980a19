import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# The suite runs one process a core, so each keeps to one thread.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    """The directory of public data sets that OPECAST_DATA names."""
    directory = os.environ.get("OPECAST_DATA")
    if not directory:
        pytest.skip("OPECAST_DATA does not name the directory of public data sets")
    return Path(directory)


@pytest.fixture
def uniform_log():
    """A uniform logger over A and B. Always taking A is worth 0.4, and B 0.8."""

    def build_log(rows=600, seed=0):
        rng = np.random.default_rng(seed)
        arm = rng.choice(["A", "B"], rows)
        reward = rng.random(rows) < np.where(arm == "A", 0.4, 0.8)
        return pd.DataFrame({"x": rng.normal(size=rows), "arm": arm, "y": reward.astype(float), "p": 0.5})

    return build_log


@pytest.fixture(scope="session")
def mdp():
    from tests.small_mdp import SmallMDP

    return SmallMDP()


@pytest.fixture(scope="session")
def example():
    from opecast.data.point_mass import point_mass

    return point_mass()
