"""`opecast transplant`: what the liver allocation records could say about MELD, era by era (DataCOPE, 4.2)."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from opecast.data.bandit.log import MIN_ROWS
from opecast.data.liver.decisions import build_decisions
from opecast.data.liver.meld import FINAL_RULE, MELD_START, TEST_END, TEST_START
from opecast.data.liver.optn import read_recipients
from opecast.data.liver.simulator import simulate_liver_file
from opecast.data.tables.writing import write_csv
from opecast.runs.options import RunOptions
from opecast.utilities.errors import InputError
from opecast.utilities.validation import check_number
from opecast.workflows.settings import ModelSettings

if TYPE_CHECKING:
    from opecast.report.transplant import TransplantStudy

SNAPSHOTS = (np.datetime64("1998-01-01"), FINAL_RULE, np.datetime64("2001-01-01"), MELD_START, TEST_START)
MIN_ORGANS = 5 * MIN_ROWS


def transplant(
    liver: Any,
    *,
    simulate: bool = False,
    horizon: float = 5.0,
    deaths_only: bool = False,
    members: int = 50,
    **run_options: Any,
) -> "TransplantStudy":
    """Evaluate MELD from each snapshot of the records, and check the answers on the transplants that followed.

    Args:
        liver: The OPTN liver file, as LIVER_DATA.DAT with its .htm file beside it, or as any table.
        simulate: First write a simulated file at the path `liver`, unless one is there.
        horizon: The reward is the years lived, of the first `horizon` after the transplant.
        deaths_only: Keep only the patients who died, as the paper's authors do. It biases survival downward.
        members: Networks in the ensemble, a multiple of 5.
        run_options: `out`, `seed`, `accelerator`, `devices`, `precision` and `wandb`.
    """
    options, settings = RunOptions(**run_options), ModelSettings(members)
    check_number("horizon", horizon, 0, 100, exclude_minimum=True)
    if simulate:
        if not isinstance(liver, str | os.PathLike) or Path(liver).suffix.lower() != ".csv":
            raise InputError("To simulate, give the path of the .csv file to write.")
        if not (path := Path(liver).expanduser()).exists():
            write_csv(simulate_liver_file(options.seed), path)
    recipients = read_recipients(liver)
    if simulate and not recipients.simulated:
        raise InputError(f"{recipients.name} exists and is not simulated. Give a new path to write to.")
    decisions = build_decisions(recipients, horizon, deaths_only, options.seed)
    train_count, test_count = np.sum(decisions.dates < TEST_START), np.sum(decisions.dates >= TEST_START)
    if min(train_count, test_count) < MIN_ORGANS:
        raise InputError(
            f"{recipients.name} has {train_count:,} usable transplants before {TEST_START}, and {test_count:,} from "
            f"then until {TEST_END}. The study needs {MIN_ORGANS} of each, with nine other recipients waiting."
        )
    dates = [date for date in SNAPSHOTS if np.sum(decisions.dates < date) >= MIN_ORGANS]

    from opecast.workflows.transplant.pipeline import run_study

    return run_study(recipients, decisions, dates, horizon, deaths_only, settings, options)
