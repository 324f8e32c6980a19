import json

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.data.bandit.encoding import BanditEncoding
from opecast.data.bandit.folds import split_rows
from opecast.data.bandit.tables import Columns, read_bandit_log


def simulate_stores(store_count, seed=0):
    """Odd stores take B at 0.8 and earn 1 more. The action has no effect, so every policy is worth 0.5."""
    rng = np.random.default_rng(seed)
    store = rng.permutation(10_000) % store_count
    arm = np.where(rng.random(10_000) < 0.2 + 0.6 * (store % 2), "B", "A")
    names = [f"s{index}" for index in store]
    return pd.DataFrame(
        {"store": names, "x": rng.normal(size=10_000), "arm": arm, "y": rng.normal(store % 2, 0.5)}
    )


def test_confounder_with_many_levels_is_adjusted_for():
    targets = {"B": opecast.Always("B")}
    columns = {"context": ["store", "x"], "action": "arm", "reward": "y"}
    result = opecast.assess(simulate_stores(2000), **columns, targets=targets, members=10, max_steps=200)
    assert result.summary["targets"]["B"]["value"] == pytest.approx(0.5, abs=0.06)


def test_training_inputs_do_not_depend_on_outcomes_in_their_fold():
    frame, folds = simulate_stores(200).assign(p=0.5), split_rows(10_000, 0)
    columns, rows = Columns(["store"], "arm", "y", "p"), folds.get_rows(0)
    encoding = BanditEncoding.fit([log := read_bandit_log(frame.copy(), columns)])
    frame.loc[rows, ["arm", "y"]] = frame.loc[rows[::-1], ["arm", "y"]].to_numpy()
    before, after = (
        encoding.encode_training_contexts(each, folds) for each in (log, read_bandit_log(frame, columns))
    )
    np.testing.assert_allclose(before[rows], after[rows], atol=1e-4)
    assert np.abs(before - after).max() > 0.1
    assert np.corrcoef(encoding.contexts.transform(log.features)[:, 0], before[:, 0])[0, 1] > 0.98


def test_width_does_not_grow_with_the_number_of_levels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(60, size=(3000, 30))).add_prefix("c").map("v{}".format)
    frame = frame.assign(arm=rng.integers(2, size=3000), y=frame["c29"].str.len() + rng.normal(0, 0.3, 3000))
    contexts = BanditEncoding.fit([read_bandit_log(frame, Columns(["*"], "arm", "y"))]).contexts
    assert contexts.size < 280 and "c29" in contexts.columns
    assert contexts.notes[5:] == [f"{25 - len(contexts.columns)} more such columns are not used."]


def test_spec_holds_no_personal_value():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"email": [f"user{index % 10}@example.org" for index in range(300)], "salary": np.nan}
    )
    frame = frame.assign(
        name=[f"name{index}" for index in range(300)], arm=rng.integers(2, size=300), y=rng.random(300)
    )
    frame.loc[7, ["email", "salary"]] = "once@example.org", 87654.25
    encoding = BanditEncoding.fit([read_bandit_log(frame, Columns(["*"], "arm", "y"))])
    spec = json.dumps(encoding.to_spec())
    assert "example" not in spec and "8765" not in spec and "'name' is not used" in spec
    assert len(encoding.contexts.parts[0].hashes) == 10
