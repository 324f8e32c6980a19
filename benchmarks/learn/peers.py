"""The peers. Each takes a problem and returns its policy's action on every row of the population."""

import warnings

import numpy as np
import pandas as pd
from econml.policy import DRPolicyForest
from lightgbm import LGBMClassifier, LGBMRegressor, early_stopping

from benchmarks.learn.worlds import Problem

LIGHTGBM = {"n_jobs": 1, "verbose": -1, "random_state": 0}
REGULARIZED = {"learning_rate": 0.05, "num_leaves": 8, "colsample_bytree": 0.7, **LIGHTGBM}


def encode_contexts(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    inputs = pd.get_dummies(pd.concat([problem.log[list(problem.population)], problem.population]))
    return np.split(inputs.to_numpy(float), [len(problem.log)])


def run_t_learner(problem: Problem) -> np.ndarray:
    """Fit LightGBM to each action's rows, with the number of trees chosen on a fifth of them."""
    (inputs, population), predictions = encode_contexts(problem), []
    for _, rows in problem.log.groupby("action"):
        x, y, count = inputs[rows.index], rows["reward"].to_numpy(), len(rows) // 5
        model = LGBMRegressor(n_estimators=1000, **REGULARIZED)
        stopping = early_stopping(30, verbose=False)
        model.fit(x[count:], y[count:], eval_set=[(x[:count], y[:count])], callbacks=[stopping])
        model = LGBMRegressor(n_estimators=max(model.best_iteration_, 10), **REGULARIZED).fit(x, y)
        predictions.append(model.predict(population))
    return np.argmax(predictions, 0)


def run_forest(problem: Problem, **settings) -> np.ndarray:
    inputs, population = encode_contexts(problem)
    forest = DRPolicyForest(n_jobs=1, random_state=0, **settings)
    with warnings.catch_warnings(action="ignore"):
        forest.fit(problem.log["reward"].to_numpy(), problem.log["action"].to_numpy(), X=inputs)
        return forest.predict(population)


def run_lightgbm_forest(problem: Problem) -> np.ndarray:
    return run_forest(
        problem,
        model_regression=LGBMRegressor(n_estimators=150, **REGULARIZED),
        model_propensity=LGBMClassifier(n_estimators=30, min_child_samples=50, **REGULARIZED),
        min_propensity=0.03,
        min_samples_leaf=20,
        n_estimators=200,
        cv=3,
    )


PEERS = {"T-learner": run_t_learner, "forest": run_forest, "LightGBM forest": run_lightgbm_forest}
