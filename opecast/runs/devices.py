"""The devices and the cluster environment that a run uses."""

import os
import signal
import sys

import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from opecast.runs.options import RunOptions
from opecast.utilities.errors import InputError
from opecast.utilities.processes import detect_launcher


def select_device(options: RunOptions) -> torch.device:
    accelerator = options.accelerator
    use_gpu = accelerator in ("gpu", "cuda") or (accelerator == "auto" and torch.cuda.is_available())
    return torch.device("cuda" if use_gpu else "cpu")


def check_devices(options: RunOptions) -> None:
    gpu_count = torch.cuda.device_count()
    if select_device(options).type == "cuda" and options.devices > gpu_count:
        raise InputError(f"{options.devices} GPU(s) were requested, and {gpu_count} are available.")
    if options.devices > 1 and hasattr(sys, "ps1"):
        raise InputError("Several devices need a script or the command line: a notebook runs on one.")


class SlurmStepEnvironment(SLURMEnvironment):
    """The tasks of one `srun` step. Lightning's class reads the whole job's layout, and rejects `--ntasks`."""

    def __init__(self) -> None:
        # Requeuing is left to the batch script, since Lightning's would save a checkpoint of its own.
        self.auto_requeue, self.requeue_signal = False, signal.SIGUSR1

    @property
    def main_address(self) -> str:
        nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_NODELIST"]
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Accept the settings, which `get_launcher_layout` took from the step."""


def select_cluster_environment() -> ClusterEnvironment | None:
    """Return the environment to use where Lightning's own detection is wrong, or None."""
    if launcher := detect_launcher():
        return TorchElasticEnvironment() if launcher == "torchrun" else SlurmStepEnvironment()
    # In a SLURM job with one task, Lightning would wait for srun to start the other devices' processes.
    return LightningEnvironment() if "SLURM_JOB_ID" in os.environ else None
