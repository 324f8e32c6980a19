"""Flags that `collect` and `rollout` share."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace


def add_simulation_flags(parser: ArgumentParser, out: str) -> None:
    parser.add_argument("env", metavar="ENV", help="Gymnasium id, such as HalfCheetah-v5 or CartPole-v1")
    parser.add_argument("policies", metavar="POLICY", nargs="+", help="policy files, or directories of them")
    parser.add_argument("--out", required=True, metavar=out, help="file to write")
    parser.add_argument("--seed", type=int, default=0, help="seed of the start states and the action noise")
    parser.add_argument(
        "--horizon", type=int, metavar="T", help="maximum steps per episode; by default the task's time limit"
    )
    parser.add_argument(
        "--deterministic", action="store_true", help="take central actions instead of sampling"
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="number of processes; by default one for each core"
    )


def get_simulation_options(args: Namespace) -> dict[str, Any]:
    return {
        name: args[name] for name in ("env", "policies", "out", "seed", "horizon", "deterministic", "jobs")
    }
