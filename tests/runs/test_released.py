"""The files that commit 39a4379 wrote (format 1) still open, resume and predict."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
import torch

import opecast
from opecast.cli import main
from tests.runs.helpers import read_metrics

ARCHIVE = Path(__file__).parent / "released" / "format-1.tar.xz"
COMMANDS = ["assess", "compare", "monitor", "preferences", "transplant", "rank"]
CONFIG_NAMES = [
    "behaviour", "diabetes", "preferences", "doubly_robust", "dual_dice", "fqe", "importance_sampling",
    "model_based", "ranker", "sopr_t",
]  # fmt: skip

# Summary keys whose values are the output of a statistical method that may improve. Only their presence is checked.
METHOD_KEYS = {
    "interval", "rank_interval", "expected_error", "own_error", "reach_error", "gap_stderr", "stderr", "verdict",
    "reasons", "advice", "assumptions", "notes", "unit", "shortlist", "subgroups", "overlap_gaps", "format",
    "strict_meld",
}  # fmt: skip
# Format 1 imputed censored outcomes. They are now reweighted, which moves these runs' metrics and further training.
REWEIGHTED_COMMANDS = {"transplant"}
REOPENED_TOLERANCE = 0.01
# Training continues on today's optimiser code, so a resumed run agrees only within this tolerance.
RESUMED_TOLERANCE = 0.05


def list_mismatches(actual, expected, tolerance, path="summary"):
    """Compare a summary with a stored one. `actual` may have additional keys."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        mismatches = [f"{path}.{key} is missing" for key in expected if key not in actual]
        for key in expected.keys() & actual.keys() - METHOD_KEYS:
            mismatches += list_mismatches(actual[key], expected[key], tolerance, f"{path}.{key}")
        return mismatches
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return [
            mismatch
            for index, pair in enumerate(zip(actual, expected, strict=True))
            for mismatch in list_mismatches(*pair, tolerance, f"{path}[{index}]")
        ]
    if isinstance(expected, float):
        expected = pytest.approx(expected, rel=tolerance, abs=tolerance)
    return [] if actual == expected else [f"{path} is {actual}, expected {expected}"]


@pytest.fixture(scope="module")
def released_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def copy_run(released_directory, tmp_path, monkeypatch):
    """`copy_run(name)` copies a stored run and the inputs into the working directory, where its config finds them."""
    shutil.copytree(
        released_directory,
        tmp_path,
        ignore=shutil.ignore_patterns("finished", "interrupted"),
        dirs_exist_ok=True,
    )
    monkeypatch.chdir(tmp_path)
    return lambda name: Path(shutil.copytree(released_directory / name, name))


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def assert_predictions_match(directory, expected_directory):
    main(["predict", "--config", f"{directory}/config.yaml", "--ckpt_path", "last"])
    actual = pd.read_parquet(directory / "predictions.parquet")
    expected = pd.read_parquet(expected_directory / "predictions.parquet")
    # Format 1 numbered each target's columns, which now carry its name.
    columns = [name for name in expected if not name[-1].isdigit()]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("command", COMMANDS)
def test_finished_run_reopens_with_stored_summary(command, copy_run, released_directory, capsys):
    directory = copy_run(f"finished/{command}")
    (directory / "summary.json").unlink()
    main([command, "--config", f"{directory}/config.yaml"])
    assert "already finished" in capsys.readouterr().err
    expected = read_summary(released_directory / directory)
    tolerance = RESUMED_TOLERANCE if command in REWEIGHTED_COMMANDS else REOPENED_TOLERANCE
    assert list_mismatches(read_summary(directory), expected, tolerance) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_interrupted_run_resumes_to_stored_weights(command, copy_run, released_directory, capsys):
    directory = copy_run(f"interrupted/{command}")
    main([command, "--config", f"{directory}/config.yaml"])
    assert "resuming at step" in capsys.readouterr().err
    finished = released_directory / "finished" / command
    assert read_summary(directory).keys() >= read_summary(finished).keys()
    interrupted = released_directory / directory
    paths = [path.relative_to(interrupted) for path in interrupted.rglob("last.ckpt")]
    assert paths
    for path in paths:
        actual, expected = (
            dict(opecast.load_checkpoint(root / path).named_parameters()) for root in (directory, finished)
        )
        # An early-stopped ensemble predicts with its best weights, whenever its training ends.
        names = [name for name in expected if name.startswith("best.")] or list(expected)
        actual, expected = ({name: parameters[name] for name in names} for parameters in (actual, expected))
        if command in REWEIGHTED_COMMANDS:
            actual, expected = (
                torch.cat([each.flatten() for each in part.values()]) for part in (actual, expected)
            )
            assert (actual - expected).norm() < 0.2 * expected.norm()
        else:
            torch.testing.assert_close(actual, expected, rtol=0, atol=RESUMED_TOLERANCE)


@pytest.mark.parametrize("name", ["assess-binary", "assess-continuous"])
def test_training_from_scratch_gives_value_within_stored_interval(name, copy_run, released_directory):
    directory = copy_run(f"finished/{name}")
    main(["assess", "--config", f"{directory}/config.yaml"])
    actual, expected = read_summary(directory), read_summary(released_directory / directory)
    assert actual.keys() >= expected.keys()
    for target, stored in expected["targets"].items():
        assert stored["interval"][0] < actual["targets"][target]["value"] < stored["interval"][1]


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_finished_fit_directory_predicts_stored_values(name, copy_run, released_directory):
    directory = copy_run(f"finished/fit-{name}")
    assert_predictions_match(directory, released_directory / directory)


@pytest.mark.parametrize("name", CONFIG_NAMES)
def test_interrupted_fit_directory_resumes_to_stored_predictions(name, copy_run, released_directory, capsys):
    directory = copy_run(f"interrupted/fit-{name}")
    main(["fit", "--config", f"{directory}/config.yaml", "--ckpt_path", "last"])
    assert "resuming at step 27" in capsys.readouterr().err
    expected_directory = released_directory / f"finished/fit-{name}"
    assert read_metrics(directory)["step"].tolist() == read_metrics(expected_directory)["step"].tolist()
    assert_predictions_match(directory, expected_directory)


def test_every_checkpoint_loads_its_stored_parameters(released_directory):
    paths = list(released_directory.rglob("*.ckpt"))
    assert len(paths) > 40
    for path in paths:
        stored = torch.load(path)["state_dict"]
        parameters = dict(opecast.load_checkpoint(path).named_parameters())
        torch.testing.assert_close(parameters, {key: stored[key] for key in parameters}, rtol=0, atol=0)


def test_policy_files_load_with_stored_fingerprints(released_directory):
    stored = json.loads((released_directory / "finished/rank/run.json").read_text())["data"]
    digests = {opecast.load_policy(path).digest() for path in released_directory.glob("policies/*")}
    assert len(digests) == 5 and digests <= set(stored.values())
