"""The reward ensemble's error on the true mean rewards of unseen rows, beside a tuned LightGBM's."""

import lightgbm
import numpy as np
import pandas as pd

# LightGBM trains on the other rows, which are as many as a fold of the ensemble sees.
TEST_ROWS = slice(None, None, 5)
LEAF_COUNTS = (4, 8, 31)


def measure_ensemble(models, slots, true_means: np.ndarray, overlap: np.ndarray) -> dict:
    """Column 1 of `true_means` is that of the action in each row's `slots`, whose logging rate is `overlap`."""
    rows = np.arange(len(true_means))
    means, epistemic = (
        np.column_stack([part[:, 0], part.numpy()[rows, slots]]) for part in models.uncertainty[:2]
    )
    errors = (means - true_means) ** 2
    measured = {"model_error": float(errors[TEST_ROWS].mean() ** 0.5)}
    for name, mask in (("frequent", overlap > 0.6), ("rare", overlap < 0.2)):
        if mask.sum() >= 50:
            measured[f"calibration_{name}"] = float(epistemic[mask, 1].mean() / errors[mask, 1].mean())
    return measured


def measure_lightgbm(
    contexts: pd.DataFrame, actions: np.ndarray, rewards: np.ndarray, true_means: np.ndarray
) -> float:
    """`actions` is (rows, 2), the logged one first. Leaves and trees are chosen by early stopping, then refitted."""
    is_training = np.ones(len(rewards), bool)
    is_training[TEST_ROWS] = False
    dtype = float if actions.dtype.kind == "f" else pd.CategoricalDtype(np.unique(actions))
    inputs = [contexts.assign(action=pd.Series(column).astype(dtype)) for column in actions.T]
    settings = {
        "objective": "binary" if np.isin(rewards, (0, 1)).all() else "regression",
        "learning_rate": 0.05,
        "min_data_in_leaf": 10,
        "verbose": -1,
    }
    data = lightgbm.Dataset(
        inputs[0][is_training], rewards[is_training], params=settings, free_raw_data=False
    )
    shuffled = np.random.default_rng(0).permutation(is_training.sum())
    validation, training = (data.subset(part) for part in np.split(shuffled, [len(shuffled) // 5]))
    trials = []
    for leaves in LEAF_COUNTS:
        stop = lightgbm.early_stopping(40, verbose=False)
        model = lightgbm.train(
            settings | {"num_leaves": leaves}, training, 2000, [validation], callbacks=[stop]
        )
        trials.append((min(model.best_score["valid_0"].values()), leaves, model.best_iteration))
    _, leaves, tree_count = min(trials)
    model = lightgbm.train(settings | {"num_leaves": leaves}, data, round(1.15 * tree_count))
    predictions = np.column_stack([model.predict(table[TEST_ROWS]) for table in inputs])
    return float(np.mean((predictions - true_means[TEST_ROWS]) ** 2) ** 0.5)
