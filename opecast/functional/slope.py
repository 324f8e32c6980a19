"""Selecting an estimator's threshold without the true value."""

from collections.abc import Callable, Sequence

from opecast.functional.estimators import Estimate


def select_threshold(estimator: Callable[[float], Estimate], thresholds: Sequence[float]) -> float:
    """SLOPE (Su, Srinath and Krishnamurthy 2020), for `thresholds` in order from least to most biased.

    Return the last threshold whose interval, value ± one standard error, intersects those of all earlier ones.

    >>> import torch
    >>> scores = torch.tensor([-1.0, 1.0])
    >>> select_threshold(lambda bias: Estimate(scores + bias, scores), [0.0, 1.5, 3.0])
    1.5
    """
    low, high, selected = -float("inf"), float("inf"), thresholds[0]
    for threshold in thresholds:
        estimate = estimator(threshold)
        value, error = float(estimate.value), float(estimate.standard_error)
        low, high = max(low, value - error), min(high, value + error)
        if low > high:
            break
        selected = threshold
    return selected
