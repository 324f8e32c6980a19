import h5py
import numpy as np
import pytest


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    return {
        "observations": random.normal(size=(12, 3)),
        "actions": random.normal(size=(12, 2)),
        "rewards": random.normal(size=12),
        "terminals": np.arange(12) == 3,
        "timeouts": np.arange(12) == 8,
        "infos/action_log_probs": random.normal(size=12),
    }


@pytest.fixture
def hdf5_file(tmp_path, arrays):
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(arrays)
    return tmp_path / "log.hdf5"
