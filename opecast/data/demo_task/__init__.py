"""The demo's ranking task, written by `python -m benchmarks.make_demo_task`.

The policies are snapshots of three PPO runs. Snapshots of a fourth run wrote the log, which is simulated.
"""

from pathlib import Path

ENVIRONMENT = "HalfCheetah-v5"
DIRECTORY = Path(__file__).parent
POLICIES = DIRECTORY / "policies"
LOG = DIRECTORY / "simulated_halfcheetah.npz"
RETURNS = DIRECTORY / "returns.csv"
