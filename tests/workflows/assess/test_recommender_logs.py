import json

import numpy as np
import pandas as pd
import pytest

import opecast
from benchmarks.recommender import slates
from opecast.cli import main
from opecast.data.recommender import streams
from opecast.data.tables import batches
from opecast.utilities.errors import InputError
from opecast.workflows.assess import scoring, streaming
from tests.data.recommender.test_recommender_reading import build_decision, write_dsjson
from tests.runs.helpers import ROOT, assert_same_run
from tests.runs.test_processes import find_free_port, launch_python, wait_for_exit

SHORT_TRAINING = ["--members", "10", "--max-steps", "15"]
ROW_COUNT, SAMPLE_ROW_COUNT = 24_000, 600


def test_slates_from_the_command_line(tmp_path):
    problem = slates.build_problem(
        slates.World("additive", True, slot_count=2, action_count=3, row_count=400), 0
    )
    top = problem.arguments["targets"]["top"]
    problem.frame.assign(t0=top[:, 0], t1=top[:, 1], size=1 + problem.frame.index % 2).to_csv(
        tmp_path / "log.csv"
    )
    flags = "--context * --action s0,s1 --propensity p0,p1 --reward r0,r1 --target t0,t1 --always 0,1 --baseline 0,1"
    flags += " --weights size --by x0 --level 0.99"
    main(
        ["assess", str(tmp_path / "log.csv"), *flags.split(), *SHORT_TRAINING, "--out", str(tmp_path / "run")]
    )
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    low, high = summary["targets"]["t0,t1"]["interval"]
    assert low < problem.truths["top"] < high
    assert summary["rows"] == sum(segment["rows"] for segment in summary["segments"]) == 400
    assert (
        summary["context"] == [f"x{index}" for index in range(5)]
        and "per slate" in summary["decision"]["sentence"]
    )
    assert pd.read_parquet(tmp_path / "run" / "rows.parquet")["slot"].tolist() == [1, 2] * 800
    assert "Pseudo-inverse" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("has_tags", [True, False])
def test_dsjson_from_the_command_line(tmp_path, has_tags):
    path = write_dsjson(tmp_path / "log.gz", [build_decision(index, has_tags) for index in range(200)])
    main(["assess", str(path), "--always", "0", *SHORT_TRAINING, "--out", str(tmp_path / "run")])
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert summary["logging_policy"]["value"] == pytest.approx(0.2) and summary["context"] == [
        "Geo.dma",
        "age",
    ]


@pytest.fixture
def large_log(tmp_path, monkeypatch):
    """Three files that count as large. Users have 8 rows each, and a sample rarely has two of them."""
    monkeypatch.setattr(streaming, "MIN_STREAMED_ROWS", ROW_COUNT)
    monkeypatch.setattr(streams, "MAX_SAMPLE_ROWS", SAMPLE_ROW_COUNT)
    monkeypatch.setattr(batches, "MAX_BATCH_ROWS", 5000)
    rng = np.random.default_rng(0)
    arm, user = rng.choice(["A", "B"], ROW_COUNT), rng.permutation(ROW_COUNT) // 8
    frame = pd.DataFrame({"x": rng.normal(size=ROW_COUNT), "arm": arm, "p": 0.5, "user_id": user})
    frame["y"] = (
        frame["x"] + (arm == "B") + 0.7 * rng.normal(size=ROW_COUNT)[user] + rng.normal(size=ROW_COUNT)
    )
    frame["size"], frame["rule"] = 1 + (frame["x"] > 0), np.where(frame["x"] > 1, "C", "B")
    (tmp_path / "log").mkdir()
    for index, part in frame.groupby(frame.index // (ROW_COUNT // 3)):
        part.to_parquet(tmp_path / "log" / f"{index}.parquet", row_group_size=3000)
    return frame


def assess_files(tmp_path, out=None, **options):
    arguments = {
        "context": ["x"],
        "action": "arm",
        "reward": "y",
        "propensity": "p",
        "members": 10,
        "max_steps": 15,
    }
    targets = {"B": opecast.Always("B"), "rule": "rule"}
    return opecast.assess(
        tmp_path / "log", targets=targets, out=out and tmp_path / out, **arguments | options
    )


def test_streamed_estimates_are_those_of_all_the_rows(large_log, tmp_path):
    summary = assess_files(tmp_path, "run", weights="size", cost={"B": 0.25}).summary
    rows = pd.read_parquet(tmp_path / "run" / "rows.parquet")
    target, terms = summary["targets"]["B"], rows.query("target == 'B'")["term"].to_numpy(float)
    assert summary["rows"] == len(terms) == ROW_COUNT and rows["row"].max() == ROW_COUNT // 3
    shares, is_treated = large_log["size"] / large_log["size"].sum(), large_log["arm"] == "B"
    assert summary["logging_policy"]["value"] == pytest.approx(shares @ (large_log["y"] - 0.25 * is_treated))
    assert target["estimators"]["ipw"]["value"] == pytest.approx(
        shares @ (2 * is_treated * large_log["y"]) - 0.25
    )
    assert target["estimators"]["dr"]["value"] == pytest.approx(shares @ terms, rel=1e-5)
    assert target["changed_fraction"] == pytest.approx(shares @ ~is_treated)

    error = np.linalg.norm((shares * (terms - shares @ terms)).groupby(large_log["user_id"]).sum())
    assert summary["cluster"] == "user_id" and target["verdict"] == "reliable"
    assert target["value"] == pytest.approx(shares @ terms, abs=error / 2)
    assert np.ptp(target["interval"]) == pytest.approx(2 * 1.96 * error, rel=0.1)
    assert summary["targets"]["rule"]["unsupported_mass"] == pytest.approx(shares @ (large_log["x"] > 1))
    assert summary["targets"]["rule"]["verdict"] == "unsupported" and summary["decision"]["target"] == "B"


def test_an_interrupted_pass_resumes(large_log, tmp_path, monkeypatch):
    expected, scored = assess_files(tmp_path, "whole").summary, []
    iterate_scores = scoring.BatchScorer.iterate_scores

    def record_shard(scorer, index):
        scored.append(index)
        if scored == [0, 1]:
            raise KeyboardInterrupt
        return iterate_scores(scorer, index)

    monkeypatch.setattr(scoring.BatchScorer, "iterate_scores", record_shard)
    with pytest.raises(KeyboardInterrupt):
        assess_files(tmp_path, "resumed")
    assert assess_files(tmp_path, "resumed").summary == expected and scored == [0, 1, 1, 2]
    assert (tmp_path / "resumed" / "rows.parquet").read_bytes() == (
        tmp_path / "whole" / "rows.parquet"
    ).read_bytes()

    large_log.iloc[-ROW_COUNT // 3 :].assign(user_id=0).to_parquet(tmp_path / "log" / "2.parquet")
    with pytest.raises(InputError, match="the files has changed"):
        assess_files(tmp_path, "resumed")


STREAMING_PROGRAM = """
import sys
from pathlib import Path
from tests.workflows.assess import test_recommender_logs as case

case.streaming.MIN_STREAMED_ROWS, case.streams.MAX_SAMPLE_ROWS = case.ROW_COUNT, case.SAMPLE_ROW_COUNT
case.batches.MAX_BATCH_ROWS = 5000
case.assess_files(Path(sys.argv[1]), "shared", accelerator="cpu")
"""


def test_two_processes_share_the_files_and_give_one_process_answer(large_log, tmp_path):
    assess_files(tmp_path, "single", accelerator="cpu")
    (tmp_path / "program.py").write_text(STREAMING_PROGRAM)
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-port {find_free_port()}".split()
    process = launch_python(
        *torchrun, tmp_path / "program.py", tmp_path, environment={"PYTHONPATH": str(ROOT)}
    )
    assert wait_for_exit(process).returncode == 0
    assert_same_run(tmp_path / "single", tmp_path / "shared", tolerance=1e-5)
    single, shared = (pd.read_parquet(tmp_path / name / "rows.parquet") for name in ("single", "shared"))
    pd.testing.assert_frame_equal(shared, single, atol=1e-4)
    assert len(single) == 2 * ROW_COUNT


def test_a_fault_outside_the_sample_names_its_file_and_row(large_log, tmp_path):
    part = large_log.iloc[-ROW_COUNT // 3 :].reset_index(drop=True)
    part.assign(p=part["p"].mask(part.index == 7000, 0.0)).to_parquet(tmp_path / "log" / "2.parquet")
    with pytest.raises(InputError, match=r"2\.parquet.*'p', row 7001"):
        assess_files(tmp_path)
