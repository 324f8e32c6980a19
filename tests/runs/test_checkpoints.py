from pathlib import Path

import pandas as pd
import pytest
import torch

import opecast


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_loaded_checkpoint_predicts_on_unencoded_rows(tmp_path):
    log = pd.DataFrame(
        {"age": range(1000, 1400), "town": ["Aa", "Bb"] * 200, "arm": ["x", "x", "y", "y"] * 100}
    )
    log["y"] = 500.0 + 100 * (log["arm"] == "y") + 50 * (log["town"] == "Bb") + log["age"] % 7
    columns = {"context": ["age", "town"], "action": "arm", "reward": "y", "propensity": 0.5}
    result = opecast.assess(log, **columns, targets={"y": opecast.Always("y")}, max_steps=150, out=tmp_path)
    new = pd.DataFrame({"Town": ["bb", "Aa"], "age": [1100, None]})
    predicted = opecast.load_checkpoint(tmp_path / "checkpoints/reward/last.ckpt").predict(new, ["y", "x"])
    pd.testing.assert_frame_equal(predicted, result.models.ensemble.predict(new, ["y", "x"]))
    assert predicted["mean"].tolist() == pytest.approx([653, 503], abs=8)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda checkpoint, marker: checkpoint.update(extra=TouchOnUnpickle(marker)), "more than tensors"),
        (
            lambda checkpoint, marker: checkpoint["opecast"].update(module="pathlib.Path"),
            "not one of opecast's",
        ),
        (lambda checkpoint, marker: checkpoint["opecast"].update(format=99), "newer opecast"),
        (lambda checkpoint, marker: checkpoint["hyper_parameters"].update(members=10**9), "sizes"),
        (lambda checkpoint, marker: checkpoint.pop("opecast"), "not an opecast checkpoint"),
    ],
)
def test_invalid_checkpoint_is_refused_without_running_code(modify, message, reference, tmp_path):
    checkpoint = torch.load(reference("fit") / "checkpoints/last.ckpt")
    modify(checkpoint, tmp_path / "ran")
    torch.save(checkpoint, tmp_path / "tampered.ckpt")
    with pytest.raises(opecast.InputError, match=message):
        opecast.load_checkpoint(tmp_path / "tampered.ckpt")
    assert not (tmp_path / "ran").exists()
