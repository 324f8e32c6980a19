"""A reward model's error on pairs: as a judge model expects it, and as measured on labels."""

import math

import numpy as np

from opecast.estimation.preferences.results import PairScores


def compute_judge(sets: list[PairScores], pooled: PairScores, weights: np.ndarray) -> np.ndarray:
    """Average the pooled model, which has the most data, with the sets' models in the proportions `weights`.

    The weight of a set that opposes the plain mean of the sets, as flipped labels would, is shared among all of them.

    >>> sets = [PairScores(np.array([chance]), np.zeros(1), np.zeros(1)) for chance in (0.9, 0.7, 0.2)]
    >>> [compute_judge(sets, sets[1], weights).round(2).tolist() for weights in np.eye(3)]
    [[0.8], [0.7], [0.65]]
    """
    probabilities = np.array([scores.first_wins for scores in sets])
    mean = probabilities.mean(0)
    is_opposed = (probabilities - 0.5) @ (mean - 0.5) < 0
    return (pooled.first_wins + weights @ np.where(is_opposed[:, None], mean, probabilities)) / 2


def compute_expected_errors(choices: np.ndarray, judge: np.ndarray) -> np.ndarray:
    """Return 1/2 - m (q - 1/2), the probability that the choice m loses if the first wins with probability q.

    `choices` is 1 for the first response, -1 for the second and 0 for no preference.

    >>> compute_expected_errors(np.array([1.0, -1.0, 0.0]), np.array([0.75, 0.75, 0.75])).tolist()
    [0.25, 0.75, 0.5]
    """
    return 0.5 - choices * (judge - 0.5)


def compute_label_errors(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return 1 where `probabilities` favours the loser, 0.5 for no preference, and NaN for a pair with no winner.

    >>> compute_label_errors(np.array([0.9, 0.2, 0.5, 0.7]), np.array([1, 1, 0, 0.5])).tolist()
    [0.0, 1.0, 0.5, nan]
    """
    return np.where(
        labels == 0.5,
        np.nan,
        compute_expected_errors(np.sign(probabilities - 0.5), 0.5 + np.sign(labels - 0.5) / 2),
    )


def compute_error_rate(probabilities: np.ndarray, labels: np.ndarray) -> float:
    errors = compute_label_errors(probabilities, labels)
    return float(np.nanmean(errors)) if np.isfinite(errors).any() else math.nan
