import numpy as np
import torch


class SmallMDP:
    """Three one-hot states and two actions, with random transitions, and an ending from the last state."""

    moves = np.array(
        [[[0.8, 0.2, 0], [0.1, 0.9, 0]], [[0.7, 0.3, 0], [0, 0.2, 0.8]], [[0.5, 0, 0.5], [0, 0.1, 0.9]]]
    )
    rewards = np.array([[0.2, 0.0], [0.5, 0.3], [1.0, 2.0]])
    stops = np.array([[0, 0], [0, 0], [0, 0.1]])
    action_1_probabilities = {"timid": 0.3, "bold": 0.75}  # noqa: RUF012

    def log(self, episodes=1500, length=20):
        random, rows = np.random.default_rng(0), []
        for _ in range(episodes):
            state = 0
            for step in range(length):
                action = random.integers(2)
                following = int(np.searchsorted(self.moves[state, action].cumsum(), random.random()))
                ended = random.random() < self.stops[state, action]
                rows.append(
                    (state, action, self.rewards[state, action], following, ended, step == length - 1)
                )
                state = following
                if ended:
                    break
        states, actions, rewards, following, terminals, timeouts = map(np.array, zip(*rows, strict=True))
        arrays = {"observations": np.eye(3)[states], "next_observations": np.eye(3)[following]}
        return arrays | {"actions": actions, "rewards": rewards, "terminals": terminals, "timeouts": timeouts}

    def policies(self):
        return {
            name: lambda states, probability=probability: torch.tensor([1 - probability, probability]).expand(
                len(states), 2
            )
            for name, probability in self.action_1_probabilities.items()
        }

    def returns(self, discount, horizon):
        """By dynamic programming."""
        answers = []
        for probability in self.action_1_probabilities.values():
            values = np.zeros(3)
            for _ in range(horizon or 5000):
                values = (self.rewards + discount * (1 - self.stops) * (self.moves @ values)) @ [
                    1 - probability,
                    probability,
                ]
            answers.append(values[0])
        return np.array(answers)
