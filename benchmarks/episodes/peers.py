"""Fitted Q evaluation with LightGBM, one regression for each step and target, backward from the horizon."""

import lightgbm
import numpy as np
import pandas as pd


def estimate_with_fqe(table: pd.DataFrame, arguments: dict, target: np.ndarray) -> float:
    contexts = pd.get_dummies(table[arguments["context"]]).to_numpy(float)
    actions, steps, ids = (table[name].to_numpy() for name in ("action", "step", "id"))
    values, settings = np.zeros(ids.max() + 1), {"objective": "l2", "num_leaves": 8, "learning_rate": 0.15}
    for step in range(steps.max(), -1, -1):
        rows = np.flatnonzero(steps == step)
        is_complete = (
            np.isin(ids[rows], ids[steps == step + 1]) | table["end"].to_numpy()[rows] | (step == steps.max())
        )
        outcomes = table["reward"].to_numpy()[rows] + arguments["discount"] * values[ids[rows]]
        inputs, predictions = np.column_stack([contexts[rows], actions[rows]]), outcomes[is_complete].mean()
        if is_complete.sum() >= 20:
            categorical = [contexts.shape[1]] * (target.ndim == 2 and target.shape[1] > 4)
            data = lightgbm.Dataset(
                inputs[is_complete], outcomes[is_complete], categorical_feature=categorical
            )
            model = lightgbm.train(
                settings | {"min_data_in_leaf": 10, "max_bin": 63, "verbosity": -1}, data, 40
            )
            if target.ndim == 1:
                predictions = model.predict(np.column_stack([contexts[rows], target[rows]]))
            else:
                indices, choices = np.nonzero(target[rows])
                by_action = model.predict(np.column_stack([contexts[rows[indices]], choices]))
                predictions = np.bincount(indices, by_action * target[rows[indices], choices])
        values[ids[rows]] = predictions
    return float(values.mean())
