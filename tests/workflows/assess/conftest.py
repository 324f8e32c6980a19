import pytest

import opecast


@pytest.fixture
def assess():
    """`opecast.assess` with the columns of `uniform_log`, and a short training."""

    def run(log, target=None, **arguments):
        defaults = {
            "context": ["x"],
            "action": "arm",
            "reward": "y",
            "propensity": "p",
            "max_steps": 45,
            "members": 10,
        }
        target = opecast.Always("B") if target is None else target
        return opecast.assess(log, **{**defaults, "targets": {"new": target}, **arguments})

    return run
