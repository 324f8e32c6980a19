import json
import shutil

import pandas as pd
import pytest
import torch
from filelock import FileLock

import opecast
from opecast.runs.options import RunOptions
from opecast.runs.run import Run
from tests.runs.helpers import get_error_message


def publish_results(directory):
    table = pd.DataFrame({"value": [1]})
    with Run("test", RunOptions(out=directory), {}, {}, extra_outputs=["estimates.csv"]) as run:
        run.publish({"value": 1}, lambda: "report", rows={"rows": table}, csv_files={"estimates": table})


def test_changed_settings_or_data_are_refused_by_name(commands, reference, tmp_path, capsys):
    directory = reference("assess")
    argv, summary = commands("assess", directory), (directory / "summary.json").read_bytes()
    assert "seed was 0 and is now 1" in get_error_message([*argv, "--seed", "1"], capsys)
    assert "targets was ['1'] and is now ['1', '2']" in get_error_message([*argv, "--always", "2"], capsys)
    log = pd.read_csv(argv[1], dtype=str)
    log.loc[300, "y"] = "0.5"
    log.to_csv(tmp_path / "log0.csv", index=False)
    assert "the log has changed" in get_error_message(
        [argv[0], str(tmp_path / "log0.csv"), *argv[2:]], capsys
    )
    assert "the command was 'assess'" in get_error_message(commands("rank", directory), capsys)
    assert (directory / "summary.json").read_bytes() == summary


def test_locked_directory_is_refused(tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(opecast.InputError, match="in use by another run"):
        publish_results(tmp_path)


@pytest.mark.parametrize(
    "name", ["config.yaml", "metrics.csv", "summary.json", "estimates.csv", "checkpoints"]
)
def test_user_file_in_new_directory_is_refused_on_entry(name, tmp_path):
    (tmp_path / name).write_text("user data")
    with pytest.raises(opecast.InputError, match=f"{name}.*overwrite"):
        publish_results(tmp_path)
    assert (tmp_path / name).read_text() == "user data" and not (tmp_path / "run.json").exists()


@pytest.mark.parametrize("name", ["report.html", "rows.parquet", "estimates.csv"])
def test_output_is_replaced_only_while_unmodified(name, tmp_path):
    publish_results(tmp_path / "original")
    publish_results(shutil.copytree(tmp_path / "original", tmp_path / "copy"))
    (tmp_path / "copy" / name).write_text("user data")
    with pytest.raises(opecast.InputError, match=name):
        publish_results(tmp_path / "copy")
    assert (tmp_path / "copy" / name).read_text() == "user data"


def test_input_in_output_directory_is_refused_before_training(commands, tmp_path, capsys):
    argv = commands("assess", tmp_path)
    pd.read_csv(argv[1])[["x"]].to_parquet(tmp_path / "pool.parquet")
    assert "pool.parquet exists" in get_error_message([*argv, f"--pool={tmp_path}/pool.parquet"], capsys)
    assert not (tmp_path / "checkpoints").exists()


def test_newer_directory_format_is_refused(tmp_path):
    publish_results(tmp_path)
    path = tmp_path / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(opecast.InputError, match="newer opecast"):
        publish_results(tmp_path)


def test_run_uses_float32_and_restores_default_dtype(uniform_log):
    columns = {"context": ["x"], "action": "arm", "reward": "y", "propensity": "p"}
    torch.set_default_dtype(torch.float64)
    try:
        result = opecast.assess(
            uniform_log(), **columns, targets={"B": opecast.Always("B")}, members=10, max_steps=20
        )
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert result.summary["targets"]["B"]["value"] == pytest.approx(0.8, abs=0.06)
