"""CPU seconds of `opecast.assess` and of scope-rl's doubly robust estimate, on 5,000 episodes and five targets.

    python -m benchmarks.episodes.speed WORLD [--peer-targets N]

scope-rl fits FQE once for each target, at its default of 10,000 updates. It needs scope-rl and d3rlpy on the path.
"""

import argparse
import contextlib
import io
import tempfile
import time

import numpy as np
import pandas as pd

import opecast
from benchmarks.episodes.worlds import REPORT


def time_scope_rl(table: pd.DataFrame, arguments: dict, target_count: int) -> float:
    """The targets are untrained networks, since the time does not depend on what they choose."""
    import d3rlpy
    from scope_rl.ope import CreateOPEInput, OffPolicyEvaluation
    from scope_rl.ope.discrete import DoublyRobust
    from scope_rl.policy import EpsilonGreedyHead

    table = table.sort_values(["id", "step"])
    states = pd.get_dummies(table[arguments["context"]]).fillna(0).to_numpy(np.float32)
    horizon, action_count = int(table["step"].max()) + 1, int(table["action"].max()) + 1
    is_last = (table["step"] == horizon - 1).to_numpy(float)
    log = {name: table[name].to_numpy() for name in ("action", "reward")}
    log |= {"state": states, "pscore": table["propensity"].to_numpy(), "done": is_last, "terminal": is_last}
    log |= {"size": len(table), "n_trajectories": len(table) // horizon, "step_per_trajectory": horizon}
    log |= {
        "action_type": "discrete",
        "n_actions": action_count,
        "state_dim": states.shape[1],
        "dataset_id": 0,
    }
    log |= dict.fromkeys(["action_dim", "action_meaning", "action_keys", "state_keys", "info"])
    log |= {"behavior_policy": "logger"}
    policies = []
    for index in range(target_count):
        network = d3rlpy.algos.DQNConfig().create()
        network.create_impl(states.shape[1:], action_count)
        policies.append(EpsilonGreedyHead(network, f"target {index}", action_count, 0.1, random_state=0))
    start = time.process_time()
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        inputs = CreateOPEInput(device="cpu").obtain_whole_inputs(
            log, policies, require_value_prediction=True, random_state=0
        )
        OffPolicyEvaluation(log, [DoublyRobust()]).estimate_policy_value(inputs)
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("world", choices=REPORT)
    parser.add_argument("--peer-targets", type=int, default=5)
    args = parser.parse_args()
    table, arguments = REPORT[args.world]().simulate_log(0, 5000)
    start = time.process_time()
    opecast.assess(table, **arguments)
    print(f"opecast, {len(table):,} rows and 5 targets: {time.process_time() - start:.1f} s", flush=True)
    if args.peer_targets:
        print(
            f"scope-rl, {args.peer_targets} targets: {time_scope_rl(table, arguments, args.peer_targets):.1f} s"
        )


if __name__ == "__main__":
    main()
