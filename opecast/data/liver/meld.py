"""The Model for End-stage Liver Disease, and the eras of allocation that led to it."""

import numpy as np

FINAL_RULE = np.datetime64("2000-01-01")
MELD_START = np.datetime64("2002-02-27")
TEST_START = np.datetime64("2003-05-01")
TEST_END = np.datetime64("2005-01-01")


def get_era(until: np.datetime64) -> str:
    """The rule in force just before `until`, with the paper's dates."""
    return "IoM" if until <= FINAL_RULE else "Final Rule" if until <= MELD_START else "MELD"


def compute_meld_score(
    creatinine: np.ndarray, bilirubin: np.ndarray, inr: np.ndarray, dialysis: np.ndarray
) -> np.ndarray:
    """Return 9.57 ln(creatinine) + 3.78 ln(bilirubin) + 11.2 ln(INR) + 6.43 (Kamath et al. 2001), unrounded.

    As in the rule of 2002, values under 1 count as 1, and creatinine is at most 4, and 4 on dialysis.

    >>> compute_meld_score(*np.array([[1.0], [0.5], [1.0], [0.0]])).tolist()
    [6.43]
    """
    creatinine = np.where(dialysis > 0, 4.0, np.clip(creatinine, 1, 4))
    return (
        9.57 * np.log(creatinine)
        + 3.78 * np.log(np.maximum(bilirubin, 1))
        + 11.2 * np.log(np.maximum(inr, 1))
        + 6.43
    )
