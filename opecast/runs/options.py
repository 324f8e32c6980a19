"""The options of every command that trains. Only `seed` and `precision` affect the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_choice, check_integer

ACCELERATORS = ("auto", "cpu", "gpu", "cuda")
PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")


def _define_option(default: Any, help_text: str, **flag_arguments: Any) -> Any:
    """Return a field whose metadata are the `add_argument` keywords of its flag."""
    return field(default=default, metadata={"help": help_text, **flag_arguments})


@dataclass(frozen=True)
class RunOptions:
    """Keyword arguments of the Python functions. Each field but `flags` is also a command-line flag."""

    out: str | Path | None = _define_option(None, "output directory; repeat to resume", metavar="DIR")  # noqa: RUF009
    seed: int = _define_option(0, "seed of all randomness", type=int)
    accelerator: str = _define_option("auto", "where to train", choices=ACCELERATORS)
    devices: int = _define_option(1, "GPUs or CPU processes per machine", type=int, metavar="N")
    precision: str | None = _define_option(None, "precision of the networks", choices=PRECISIONS)
    wandb: str | None = _define_option(None, "track the run in this W&B project", metavar="PROJECT")
    wandb_name: str | None = _define_option(None, "name of the W&B run", metavar="NAME")
    wandb_group: str | None = _define_option(None, "group of the W&B run", metavar="GROUP")
    wandb_tags: str | Sequence[str] | None = _define_option(
        None, "tags of the W&B run", type=list[str] | str | None, metavar="A,B"
    )
    # The parsed command line, which is saved as config.yaml.
    flags: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("accelerator", self.accelerator, ACCELERATORS)
        if self.precision is not None:
            check_choice("precision", self.precision, PRECISIONS)
        check_integer("devices", self.devices)
        check_integer("seed", self.seed, 0, 2**32 - 1)
        if self.out is not None and Path(self.out).is_file():
            raise InputError(f"{self.out} is a file; the output must be a directory.")
        if not self.wandb and (self.wandb_name or self.wandb_group or self.wandb_tags):
            raise InputError(
                "A W&B name, group or tags need a project: add --wandb PROJECT (wandb= in Python)."
            )
