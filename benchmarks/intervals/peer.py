"""The peers' doubly robust estimates, with cross-fitted boosted reward models."""

import numpy as np
from obp.ope import DoublyRobust, RegressionModel
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

from benchmarks.intervals.worlds import Problem

BINS = 10


def estimate_with_obp(problem: Problem) -> dict[str, float]:
    actions, propensities, target = problem.actions, problem.propensities, problem.target
    if target.ndim == 1:
        # obp 0.4.1 has no continuous actions, so they are cut at their deciles.
        edges = np.r_[-np.inf, np.quantile(actions, np.arange(1, BINS) / BINS), np.inf]
        actions, target = np.digitize(actions, edges) - 1, np.eye(BINS)[np.digitize(target, edges) - 1]
        if problem.logger_cdf:
            propensities = problem.logger_cdf(edges[actions + 1]) - problem.logger_cdf(edges[actions])
    if propensities is None:
        propensities = _fit_propensities(problem.contexts, actions, target.shape[1])
    binary = np.isin(problem.rewards, (0, 1)).all()
    trees = (HistGradientBoostingClassifier if binary else HistGradientBoostingRegressor)(random_state=0)
    predicted = RegressionModel(trees, n_actions=target.shape[1]).fit_predict(
        problem.contexts, actions, problem.rewards, n_folds=3, random_state=0
    )
    inputs = {
        "reward": problem.rewards,
        "action": actions,
        "pscore": propensities,
        "action_dist": target[..., None],
        "estimated_rewards_by_reg_model": predicted,
    }
    interval = DoublyRobust().estimate_interval(**inputs, n_bootstrap_samples=1000, random_state=0)
    low, high = (interval[f"95.0% CI ({side})"] for side in ("lower", "upper"))
    return {
        "value": float(DoublyRobust().estimate_policy_value(**inputs)),
        "low": float(low),
        "high": float(high),
    }


def estimate_with_doubleml(problem: Problem) -> dict[str, float]:
    """A policy's scores are its probabilities times the scores of each action's average potential outcome."""
    from doubleml import DoubleMLAPO, DoubleMLData
    from lightgbm import LGBMRegressor

    np.random.seed(0)
    data = DoubleMLData.from_arrays(problem.contexts, problem.rewards, problem.actions)
    trees = LGBMRegressor(
        n_estimators=100, num_leaves=8, learning_rate=0.05, min_child_samples=10, verbose=-1
    )
    known = None if problem.propensities is None else {"d": {"ml_m": problem.propensities[:, None]}}
    scores = np.zeros(len(problem.rewards))
    for action, probabilities in enumerate(problem.target.T):
        model = DoubleMLAPO(data, trees, LogisticRegression(max_iter=300), action)
        scores += probabilities * model.fit(external_predictions=known).psi_elements["psi_b"].ravel()
    half_width = 1.96 * scores.std() / len(scores) ** 0.5
    return {"low": scores.mean() - half_width, "high": scores.mean() + half_width}


def _fit_propensities(contexts: np.ndarray, actions: np.ndarray, count: int) -> np.ndarray:
    probabilities = np.zeros((len(actions), count))
    for train, test in KFold(3, shuffle=True, random_state=0).split(contexts):
        model = LogisticRegression(max_iter=300).fit(contexts[train], actions[train])
        probabilities[np.ix_(test, model.classes_)] = model.predict_proba(contexts[test])
    # The customary floor: without it, one near-zero estimate would decide the peer's error.
    return probabilities[np.arange(len(actions)), actions].clip(0.01)
