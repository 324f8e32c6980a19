import pytest

from opecast.datamodules.trajectories import TrajectoryDataModule
from opecast.runs.options import RunOptions
from opecast.runs.run import Run


@pytest.fixture(scope="session")
def estimate_returns():
    """Train one kind of worker on a log, and return its estimates."""

    def train_worker(kind, log, policies, steps, discount=None, horizon=None, batch_size=128, **settings):
        data = TrajectoryDataModule(log, policies, discount, horizon, batch_size=batch_size)
        with Run("test", RunOptions(), {}, {}) as run:
            worker = run.fit("worker", lambda: kind(data.spec, **settings), data, steps, validate=False)
            return run.predict(worker, data)[0]

    return train_worker
