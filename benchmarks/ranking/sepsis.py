"""ICU-Sepsis (Choudhary et al. 2024): 716 states seen through 47 features, 25 treatments, and exact returns."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.ranking.simulated import Task

PATIENT_COUNTS = (2200, 5000, 1000)
HORIZON, TERMINAL_STATE = 200, 713


class TablePolicy(torch.nn.Module):
    """Action probabilities of the nearest state."""

    def __init__(self, features: np.ndarray, probabilities: np.ndarray) -> None:
        super().__init__()
        self.features, self.probabilities = (
            torch.tensor(features).float(),
            torch.tensor(probabilities).float(),
        )

    def forward(self, observations: Tensor) -> Tensor:
        distances = self.features.square().sum(1) - 2 * observations @ self.features.T
        return self.probabilities[distances.argmin(1)]


def build_task(index: int) -> Task:
    """The clinicians' policy, with 10% of random treatments, writes the log."""
    arrays = np.load(Path(find_spec("icu_sepsis").origin).parent / "envs" / "assets" / "dynamics.npz")
    transitions, starts, features = arrays["tx_mat"], arrays["d_0"], arrays["state_cluster_centers"]
    rewards = (transitions * arrays["r_mat"]).sum(-1)[:TERMINAL_STATE]
    inner, expert = transitions[:TERMINAL_STATE, :, :TERMINAL_STATE], arrays["expert_policy"][:TERMINAL_STATE]

    def compute_values(policy: np.ndarray) -> np.ndarray:
        matrix = np.eye(TERMINAL_STATE) - np.einsum("sa,sat->st", policy, inner)
        return np.linalg.solve(matrix, (policy * rewards).sum(1))

    action_values, one_hot = rewards + inner @ compute_values(expert), np.eye(25)
    best, worst = one_hot[action_values.argmax(1)], one_hot[action_values.argmin(1)]
    uniform = np.full_like(expert, 1 / 25)
    tables = {
        "clinicians": expert,
        "random": uniform,
        "no_treatment": one_hot[np.zeros(TERMINAL_STATE, int)],
        **{f"improved_{share}": share * best + (1 - share) * expert for share in (0.3, 0.6, 1.0)},
        **{f"worsened_{share}": share * worst + (1 - share) * expert for share in (0.3, 0.6, 1.0)},
    }
    random, logger, rows = np.random.default_rng(index), 0.9 * expert + 0.1 * uniform, []
    for state in random.choice(len(starts), PATIENT_COUNTS[index], p=starts):
        while state < TERMINAL_STATE:
            action = random.choice(25, p=logger[state])
            next_state = random.choice(len(starts), p=transitions[state, action])
            rows.append((state, action, next_state))
            state = next_state
    states, actions, next_states = np.array(rows).T
    log = {"observations": features[states], "actions": actions, "next_observations": features[next_states]}
    log |= {"rewards": (next_states == 714) * 1.0, "terminals": next_states >= TERMINAL_STATE}
    return Task(
        log,
        {name: TablePolicy(features[:TERMINAL_STATE], table) for name, table in tables.items()},
        {name: float(starts[:TERMINAL_STATE] @ compute_values(table)) for name, table in tables.items()},
        HORIZON,
    )
