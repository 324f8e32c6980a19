import pytest

from opecast import InputError
from opecast.utilities.processes import get_launcher_layout, is_rank_zero

SRUN = "SLURM_STEP_NUM_TASKS=4 SLURM_NNODES=2 SLURM_PROCID=1"
TORCHRUN = "TORCHELASTIC_RUN_ID=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=2 RANK=0"


@pytest.fixture
def set_environment(monkeypatch):
    return lambda text: [monkeypatch.setenv(*assignment.split("=")) for assignment in text.split()]


@pytest.mark.parametrize(
    ("variables", "expected_layout", "expected_rank_zero"),
    [
        (SRUN, {"devices": 2, "num_nodes": 2}, False),
        (f"{SRUN} SLURM_STEP_NUM_NODES=1", {"devices": 4, "num_nodes": 1}, False),
        (f"{SRUN} {TORCHRUN}", {"devices": 2, "num_nodes": 4}, True),
        (f"{SRUN} SLURM_PTY_PORT=1", {}, True),
        ("LOCAL_RANK=1 SLURM_PROCID=0", {}, False),
    ],
)
def test_layout_and_rank_come_from_launcher(variables, expected_layout, expected_rank_zero, set_environment):
    set_environment(variables)
    assert (get_launcher_layout(), is_rank_zero()) == (expected_layout, expected_rank_zero)


def test_uneven_task_counts_are_refused(set_environment):
    set_environment(f"{SRUN} SLURM_STEP_TASKS_PER_NODE=3,1")
    with pytest.raises(InputError, match="ntasks-per-node"):
        get_launcher_layout()
