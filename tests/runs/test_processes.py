import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from opecast.cli import main
from tests.runs.helpers import ROOT, TIMEOUT_SECONDS, assert_same_run, make_fit_arguments, read_metrics


def launch_python(*arguments, environment=None):
    env = os.environ | (environment or {})
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=env,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_exit(process):
    try:
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    finally:
        process.kill()
    print(stderr, file=sys.stderr)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def make_slurm_environment(task_index, **variables):
    """Return the variables of `srun --ntasks=2`, which sets no SLURM_NTASKS_PER_NODE."""
    job = {"JOB_ID": 1, "JOB_NAME": "job", "NODELIST": "127.0.0.1", "NNODES": 1, "NODEID": 0}
    step = {"NTASKS": 2, "STEP_NUM_TASKS": 2, "PROCID": task_index, "LOCALID": task_index}
    return {f"SLURM_{name}": str(value) for name, value in (job | step | variables).items()}


def test_rank_on_two_processes_equals_one(commands, reference, tmp_path):
    result = wait_for_exit(launch_python("-m", "opecast", *commands("rank", tmp_path), "--devices", "2"))
    assert result.returncode == 0 and result.stdout.count("Report:") == 1
    assert_same_run(reference("rank"), tmp_path, tolerance=1e-5)


def test_two_torchrun_nodes_inside_slurm_equal_one_process(commands, reference, tmp_path):
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    # Rank zero runs in SLURM task 1. The other node has its own directory, to show that it writes nothing.
    nodes = [
        launch_python(
            *f"{torchrun} --node-rank {index} -m opecast".split(),
            *commands("assess", tmp_path / str(index)),
            environment=make_slurm_environment(1 - index),
        )
        for index in range(2)
    ]
    first, second = map(wait_for_exit, nodes)
    assert (first.returncode, second.returncode) == (0, 0)
    assert "Report:" in first.stdout and second.stdout == "" and not (tmp_path / "1").exists()
    assert_same_run(reference("assess"), tmp_path / "0", tolerance=1e-5)


def test_checkpoint_resumes_on_other_process_count(commands, start_process, reference, tmp_path):
    argv = commands("fit", tmp_path)
    start_process(argv, signal_at=(0, 7, signal.SIGTERM)).join(TIMEOUT_SECONDS)
    child = ["-m", "tests.runs.child_process", f"1:19:{signal.SIGTERM}"]
    assert wait_for_exit(launch_python(*child, *argv, "--trainer.devices", "2")).returncode == 143
    main([*argv, "--ckpt_path", "last"])
    assert_same_run(reference("fit"), tmp_path, tolerance=1e-5)


def test_killed_rank_ends_run_with_one_line(commands, tmp_path):
    child = ["-m", "tests.runs.child_process", f"1:20:{signal.SIGKILL}"]
    result = wait_for_exit(launch_python(*child, *commands("assess", tmp_path), "--devices", "2"))
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert re.search("another process of this run has exited|terminated with code -9", result.stderr)
    assert (tmp_path / "checkpoints/reward/last.ckpt").exists() and not (tmp_path / "summary.json").exists()


def test_srun_tasks_of_job_named_bash_form_one_run(commands, reference, tmp_path):
    port = {"MASTER_PORT": str(find_free_port())}
    tasks = [
        launch_python(
            "train.py",
            *commands("fit", tmp_path),
            environment=port | make_slurm_environment(index, JOB_NAME="bash"),
        )
        for index in range(2)
    ]
    assert ["Saved" in wait_for_exit(task).stdout for task in tasks] == [True, False]
    assert_same_run(reference("fit"), tmp_path, tolerance=1e-5)


def test_hpc_checkpoint_of_other_job_is_ignored(commands, reference, tmp_path, monkeypatch):
    (tmp_path / "hpc_ckpt_1.ckpt").write_bytes((reference("fit") / "checkpoints/last.ckpt").read_bytes())
    monkeypatch.chdir(tmp_path)
    for name, value in make_slurm_environment(0, STEP_NUM_TASKS=1).items():
        monkeypatch.setenv(name, value)
    main(make_fit_arguments("."))
    assert read_metrics(tmp_path)["step"].tolist() == [5, 10, 15, 20]


@pytest.mark.parametrize(("srun_status", "expected_calls"), [(143, "requeue 42\n"), (0, ""), (2, "")])
def test_documented_batch_script_requeues_only_after_sigterm(srun_status, expected_calls, tmp_path):
    script = re.search(r"```bash\n(#!/bin/bash.*?)```", (ROOT / "docs/runs.md").read_text(), re.DOTALL)[1]
    assert "--signal=TERM@" in script and "--requeue" in script
    for name, body in {"srun": f"exit {srun_status}", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "SLURM_JOB_ID": "42", "SCRATCH": str(tmp_path)}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == (expected_calls, srun_status)
