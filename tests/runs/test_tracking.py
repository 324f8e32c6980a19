import http.server
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

import opecast
from opecast.cli import main
from tests.runs.helpers import CONFIGS, TIMEOUT_SECONDS, make_callback_flag, make_fit_arguments, read_metrics

BLOCK_SIZE, HEADER_SIZE = 32768, 7


@pytest.fixture(scope="module", autouse=True)
def isolate_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "wandb-home"))
        yield


@pytest.fixture(autouse=True)
def stop_wandb_service():
    yield
    wandb.teardown()


def read_records(directory):
    """Yield what offline runs logged. Their files are in LevelDB's log format, after a header."""
    for path in sorted(directory.glob("wandb/offline-run-*/*.wandb")):
        content, offset, payload = path.read_bytes(), HEADER_SIZE, b""
        while offset + HEADER_SIZE <= len(content):
            _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
            payload += content[offset + HEADER_SIZE : offset + HEADER_SIZE + length]
            offset += HEADER_SIZE + length
            offset += -offset % BLOCK_SIZE if -offset % BLOCK_SIZE < HEADER_SIZE else 0
            if chunk_type in (1, 4):
                yield Record.FromString(payload)
                payload = b""


def read_runs(directory):
    return [record.run for record in read_records(directory) if record.HasField("run")]


def read_history(directory):
    """Return a row for each logged step. A table or a histogram keeps one of its fields."""
    return pd.DataFrame(
        {(item.nested_key or [item.key])[0]: json.loads(item.value_json) for item in record.history.item}
        for record in read_records(directory)
        if record.HasField("history")
    )


def assert_curves_match_metrics(directory):
    history = read_history(directory)
    assert (history["_step"].diff().dropna() > 0).all()
    for stage, rows in read_metrics(directory).groupby("stage"):
        curve = history[[f"{stage}/step", f"{stage}/loss"]].dropna()
        np.testing.assert_allclose(curve, rows[["step", "loss"]])


def test_assess_logs_results_but_no_identifiers(uniform_log, tmp_path):
    log = uniform_log()
    log.index = log["email"] = [f"person{index}@example.com" for index in log.index]
    columns = {"context": ["*"], "action": "arm", "reward": "y", "targets": {"B": opecast.Always("B")}}
    names = {"wandb": "trial", "wandb_name": "first", "wandb_group": "study", "wandb_tags": ["a", "b"]}
    result = opecast.assess(log, **columns, **names, members=10, max_steps=40, out=tmp_path)
    run = read_runs(tmp_path)[0]
    assert (run.project, run.display_name, run.run_group, run.tags) == tuple(names.values())
    assert {item.key: item.value_json for item in run.config.update}["members"] == "10"
    assert run.host != socket.gethostname()
    assert_curves_match_metrics(tmp_path)
    last_row = read_history(tmp_path).iloc[-1].dropna()
    assert last_row["targets/B/value"] == result.summary["targets"]["B"]["value"]
    assert {"epistemic/B", "aleatoric/B", "targets", "estimates"} <= set(last_row.index)
    files = {entry.path for record in read_records(tmp_path) for entry in record.artifact.manifest.contents}
    assert {"report.html", "reward/last.ckpt", "behaviour/last.ckpt"} <= files
    assert not [name for name in files if name.endswith((".parquet", ".pt", ".csv"))]
    assert not any(record.HasField("environment") for record in read_records(tmp_path))
    for pattern in ("report.html", "last.ckpt", "*.wandb", "*.table.json"):
        assert {b"@example.com" in path.read_bytes() for path in tmp_path.rglob(pattern)} == {False}, pattern


def test_finished_run_gets_curves_once_when_wandb_is_added(commands, reference, tmp_path):
    shutil.copytree(reference("rank"), tmp_path, dirs_exist_ok=True)
    for _ in range(2):
        main([*commands("rank", tmp_path), "--wandb", "trial", "--wandb-tags", "a,b"])
    assert read_runs(tmp_path)[0].tags == ["a", "b"]
    assert_curves_match_metrics(tmp_path)
    assert read_history(tmp_path)["dynamics/loss"].count() > 0
    best = json.loads((tmp_path / "summary.json").read_text())["ranking"][0]
    last_row = read_history(tmp_path).iloc[-1].dropna()
    assert "ranking" in last_row and last_row[f"ranking/{best['policy']}/score"] == best["score"]


def test_resumed_fit_and_test_log_to_one_run_in_order(start_process, tmp_path):
    monitor = make_callback_flag("LearningRateMonitor", logging_interval="step")
    argv = make_fit_arguments(
        tmp_path, f"--config={CONFIGS}/wandb.yaml", monitor, "--trainer.log_every_n_steps=2"
    )
    start_process(argv, signal_at=(0, 7, signal.SIGTERM)).join(TIMEOUT_SECONDS)
    main(argv)
    main(["test", f"--config={tmp_path}/config.yaml", "--ckpt_path=last"])
    ids = [run.run_id for run in read_runs(tmp_path)]
    assert len(ids) >= 3 and len(set(ids)) == 1
    assert_curves_match_metrics(tmp_path)
    history = read_history(tmp_path)
    assert history["fit/step"].dropna().is_monotonic_increasing
    assert history.filter(like="fit/lr-").count().min() >= 10
    assert history["test/squared_error"].iloc[-1] > 0


def test_stock_logger_gets_config_and_keeps_id(tmp_path):
    logger = {"class_path": "WandbLogger", "init_args": {"save_dir": str(tmp_path), "group": "lr study"}}
    (tmp_path / "logger.yaml").write_text(yaml.safe_dump({"trainer": {"logger": logger}}))
    main(make_fit_arguments(tmp_path / "out", f"--config={tmp_path}/logger.yaml", "--trainer.max_steps=5"))
    main(["fit", f"--config={tmp_path}/out/config.yaml", "--trainer.max_steps=10"])
    runs = read_runs(tmp_path)
    assert len(runs) >= 2 and len({run.run_id for run in runs}) == 1 and runs[0].run_group == "lr study"
    config = {item.key: item.value_json for record in read_records(tmp_path) for item in record.config.update}
    assert json.loads(config["model"])["init_args"]["members"] == 10
    assert read_history(tmp_path)["held_out_loss"].count() == 2


def test_sweep_trial_gets_own_directory_and_logs_metric(tmp_path, monkeypatch):
    sweep = yaml.safe_load((CONFIGS / "sweep.yaml").read_text())
    argv = [word.replace("configs/", f"{CONFIGS}/") for word in sweep["command"] if "$" not in word]
    argv += [
        f"--{name}={choice.get('min') or choice['values'][-1]}"
        for name, choice in sweep["parameters"].items()
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "trial1")
    main([*argv, "--trainer.max_steps=2"])
    assert sweep["metric"]["name"] in read_history(tmp_path / "runs/sweep/trial1")


def test_wandb_is_off_by_default(reference):
    assert not list(reference("assess").glob("wandb*"))


def test_missing_api_key_fails_before_training(commands, tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    inherited = {
        name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "NETRC"))
    }
    address = f"http://127.0.0.1:{server.server_port}"
    environment = {
        **inherited,
        "HOME": str(tmp_path),
        "WANDB_BASE_URL": address,
        "WANDB_ERROR_REPORTING": "false",
    }
    argv = [sys.executable, "-m", "opecast", *commands("assess", tmp_path / "out"), "--wandb", "trial"]
    try:
        result = subprocess.run(
            argv, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=200
        )
    finally:
        server.shutdown()
    assert result.returncode == 2 and "wandb login" in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out/checkpoints").exists()
