import signal

import pytest
import torch

import opecast
from opecast.callbacks.run_checkpoint import RunCheckpoint
from opecast.cli import main
from tests.runs.child_process import create_signalling_hook
from tests.runs.helpers import (
    CONFIGS,
    assert_same_run,
    get_error_message,
    make_callback_flag,
    make_fit_arguments,
    read_last_checkpoint,
    read_metrics,
)


@pytest.fixture
def send_signal(monkeypatch):
    """`send_signal(step, signal_number)` signals this process once training reaches `step`."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda *arguments: monkeypatch.setattr(
        RunCheckpoint, "on_train_batch_end", create_signalling_hook(0, *arguments)
    )
    signal.signal(signal.SIGINT, previous_handler)


def test_early_stopping_saves_final_step_and_stays_finished(tmp_path, capsys):
    callback = make_callback_flag("EarlyStopping", monitor="squared_error", min_delta=1e9, patience=2)
    for _ in range(2):
        main(make_fit_arguments(tmp_path, callback))
        assert "step: 15" in capsys.readouterr().out
        assert read_metrics(tmp_path)["step"].tolist() == [5, 10, 15]
        assert read_last_checkpoint(tmp_path)["global_step"] == 15


def test_spearman_is_monitored_and_recorded_only_in_validation_epochs(tmp_path):
    flags = "--model.seeds=1 --model.hidden=[8] --data.steps_per_epoch=2 --trainer.check_val_every_n_epoch=2"
    early_stopping = make_callback_flag(
        "EarlyStopping", monitor="spearman", min_delta=9, patience=2, check_on_train_epoch_end=False
    )
    checkpoint = make_callback_flag("ModelCheckpoint", monitor="spearman", mode="max")
    directory = f"--trainer.default_root_dir={tmp_path}"
    main(
        ["fit", f"--config={CONFIGS}/porank/fqe.yaml", *flags.split(), directory, early_stopping, checkpoint]
    )
    assert read_metrics(tmp_path)["spearman"].notna().tolist() == [False, True] * 3
    assert len(list(tmp_path.glob("checkpoints/epoch=*.ckpt"))) == 1


def test_max_time_in_first_epoch_saves_trained_weights_and_resumes(tmp_path, monkeypatch, capsys):
    # The clock advances by one second per step.
    clock = {"seconds": 0}
    monkeypatch.setattr(
        "lightning.pytorch.callbacks.timer.time", type("Clock", (), {"monotonic": lambda: clock["seconds"]})
    )
    monkeypatch.setattr(
        RunCheckpoint, "on_train_batch_start", lambda *_: clock.update(seconds=clock["seconds"] + 1)
    )
    limits = ["--trainer.max_steps=-1", "--trainer.max_epochs=2"]
    for expected_step in (3, 6):
        main(make_fit_arguments(tmp_path, *limits, "--trainer.max_time=00:00:00:03"))
        checkpoint = read_last_checkpoint(tmp_path)
        assert "repeat the command to resume" in capsys.readouterr().out
        assert (
            checkpoint["global_step"] == expected_step and not checkpoint["callbacks"]["Keeper"]["finished"]
        )
        assert torch.isfinite(checkpoint["state_dict"]["best_losses"]).all()
    main(make_fit_arguments(tmp_path, *limits))
    assert read_last_checkpoint(tmp_path)["global_step"] == 10


def test_ctrl_c_saves_and_exits_with_130(send_signal, tmp_path, capsys):
    main(make_fit_arguments(tmp_path / "uninterrupted"))
    send_signal(7, signal.SIGINT)
    argv = make_fit_arguments(tmp_path / "interrupted")
    assert "Repeat the command to resume" in get_error_message(argv, capsys, status=130)
    assert read_last_checkpoint(tmp_path / "interrupted")["global_step"] == 7
    main(argv)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_ctrl_c_raises_keyboard_interrupt_in_python(send_signal, uniform_log):
    send_signal(2, signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        opecast.assess(
            uniform_log(), context=["x"], action="arm", reward="y", targets={"B": opecast.Always("B")}
        )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
