"""Runs a command in a child process, and injects a signal or a write failure.

As a script: python -m tests.runs.child_process RANK:STEP:SIGNAL ARGUMENTS...
"""

import os
import resource
import signal
import sys

import torch._dynamo  # noqa: F401  (the first optimiser would import it, in every child)

import opecast.cli.lightning
import opecast.report.assess
import opecast.workflows.assess.pipeline
import opecast.workflows.rank.pipeline
from opecast.callbacks import run_checkpoint


def create_signalling_hook(rank, step, signal_number):
    """Return a `RunCheckpoint.on_train_batch_end` that first sends a signal to `rank` at `step`."""
    on_batch_end = run_checkpoint.RunCheckpoint.on_train_batch_end

    def send_signal(self, trainer, *args):
        if (trainer.global_rank, trainer.global_step) == (rank, step):
            os.kill(os.getpid(), signal_number)
        on_batch_end(self, trainer, *args)

    return send_signal


def run_command(argv, signal_at=None, max_file_bytes=None):
    run_checkpoint.SECONDS_BETWEEN_SAVES = 0.0
    if signal_at:
        run_checkpoint.RunCheckpoint.on_train_batch_end = create_signalling_hook(*signal_at)
    if max_file_bytes:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    opecast.cli.main(argv)


if __name__ == "__main__":
    run_command(sys.argv[2:], tuple(map(int, sys.argv[1].split(":"))))
