import random
import shutil
import signal
import time

import pytest
import torch

from opecast.cli import main
from tests.runs.helpers import TIMEOUT_SECONDS, assert_same_run


def wait_for_exit(process):
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


@pytest.mark.parametrize("name", ["fit", "assess", "rank", "compare", "monitor", "preferences", "transplant"])
def test_result_is_bit_identical_after_five_random_kills(name, commands, start_process, tmp_path):
    wait_for_exit(start_process(["--version"]))
    start_time = time.monotonic()
    assert wait_for_exit(start_process(commands(name, tmp_path / "uninterrupted"))) == 0
    max_delay, rng, kill_count = (time.monotonic() - start_time) / 2, random.Random(name), 0
    while kill_count < 5:
        process = start_process(commands(name, tmp_path / "killed"))
        process.join(rng.uniform(0.1, 1) * max_delay)
        rng.choice([process.kill, process.kill, process.terminate])()
        if wait_for_exit(process) == 0:
            # The command finished before the signal, so restart with shorter delays.
            shutil.rmtree(tmp_path / "killed")
            max_delay, kill_count = 0.6 * max_delay, 0
        else:
            assert process.exitcode in (-signal.SIGKILL, -signal.SIGTERM, 143)
            kill_count += 1
    assert wait_for_exit(start_process(commands(name, tmp_path / "killed"))) == 0
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "killed")


@pytest.mark.parametrize("step", [22, 30], ids=["mid-epoch", "epoch's end"])
@pytest.mark.parametrize("name", ["fit", "assess", "learn"])
def test_sigterm_saves_that_step_and_exits_with_143(name, step, commands, start_process, reference, tmp_path):
    assert wait_for_exit(start_process(commands(name, tmp_path), signal_at=(0, step, signal.SIGTERM))) == 143
    (saved,) = tmp_path.rglob("last.ckpt")
    assert torch.load(saved)["global_step"] == step
    main([*commands(name, tmp_path), *(["--ckpt_path", "last"] if name == "fit" else [])])
    assert_same_run(reference(name), tmp_path)


def test_restart_without_checkpoint_is_reported(commands, start_process, reference, tmp_path, capsys):
    wait_for_exit(start_process(commands("fit", tmp_path), signal_at=(0, 3, signal.SIGKILL)))
    main([*commands("fit", tmp_path), "--ckpt_path", "last"])
    assert "starts from the beginning" in capsys.readouterr().err
    assert_same_run(reference("fit"), tmp_path)


@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_corrupt_checkpoint_falls_back_to_previous(
    damage, commands, start_process, reference, tmp_path, capsys
):
    wait_for_exit(start_process(commands("assess", tmp_path), signal_at=(0, 50, signal.SIGKILL)))
    last = tmp_path / "checkpoints/reward/last.ckpt"
    content = bytearray(last.read_bytes())
    content[len(content) // 2] ^= 1
    last.write_bytes(content[:5000] if damage == "truncated" else content)
    main(commands("assess", tmp_path))
    message = capsys.readouterr().err
    assert "last.ckpt is damaged" in message and "resuming at step 30" in message
    assert_same_run(reference("assess"), tmp_path)


def test_failed_write_keeps_last_checkpoint(commands, start_process, reference, tmp_path):
    wait_for_exit(start_process(commands("assess", tmp_path), signal_at=(0, 20, signal.SIGKILL)))
    last = tmp_path / "checkpoints/reward/last.ckpt"
    before = last.read_bytes()
    assert wait_for_exit(start_process(commands("assess", tmp_path), max_file_bytes=len(before) // 2)) == 1
    assert last.read_bytes() == before and not list(tmp_path.rglob("*.partial"))
    main(commands("assess", tmp_path))
    assert_same_run(reference("assess"), tmp_path)


@pytest.mark.parametrize("name", ["assess", "fit"])
def test_repeated_finished_command_does_not_train(name, commands, reference, tmp_path, capsys):
    shutil.copytree(reference(name), tmp_path, dirs_exist_ok=True)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.ckpt")}
    main(commands(name, tmp_path))
    assert "already finished" in capsys.readouterr().err
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    assert_same_run(reference(name), tmp_path)
