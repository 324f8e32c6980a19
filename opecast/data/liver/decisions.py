"""Each transplant as a decision: one organ, its recipient, and nine others who were waiting that day."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from opecast.data.bandit.log import BanditLog
from opecast.data.bandit.targets import build_deterministic_target
from opecast.data.liver.meld import TEST_END, compute_meld_score
from opecast.data.liver.optn import Recipients
from opecast.utilities.fingerprint import derive_seed

CANDIDATE_COUNT = 10
FEATURES = [
    "abo_mismatch",
    "age",
    "creatinine",
    "dialysis",
    "inr",
    "life_support",
    "bilirubin",
    "weight_difference",
]


@dataclass(frozen=True)
class Decisions:
    """Attributes:
    candidates: (organs, CANDIDATE_COUNT, FEATURES), in random order.
    chosen: The recipient's index among them.
    years: The recipient's survival, up to the horizon.
    censored: Whether follow-up ended before death and before the horizon, so that `years` is a placeholder.
    followed: The years until death, the end of follow-up or the horizon, whichever is first.
    rows: The recipient's row in the file.
    """

    dates: np.ndarray
    candidates: np.ndarray
    chosen: np.ndarray
    years: np.ndarray
    censored: np.ndarray
    followed: np.ndarray
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.dates)

    def take(self, organs: np.ndarray) -> "Decisions":
        return Decisions(*(values[organs] for values in vars(self).values()))

    def get_patients(self, indices: np.ndarray) -> pd.DataFrame:
        """The features of one candidate for each organ."""
        return pd.DataFrame(self.candidates[np.arange(len(self)), indices], columns=FEATURES)

    def select_by_meld(self) -> np.ndarray:
        values = dict(zip(FEATURES, np.moveaxis(self.candidates, -1, 0), strict=True))
        return compute_meld_score(
            values["creatinine"], values["bilirubin"], values["inr"], values["dialysis"]
        ).argmax(1)

    def to_bandit_log(self, name: str, horizon: float, follow_up_probabilities: np.ndarray) -> BanditLog:
        """The bandit log, with MELD as its target. All that is known of an organ is in its candidates' features.

        A censored survival is a missing reward, and `follow_up_probabilities` reweight the others.
        """
        choice = self.select_by_meld()
        meld = build_deterministic_target(choice, self.chosen)
        return BanditLog(
            name,
            pd.DataFrame(index=pd.RangeIndex(len(self))),
            self.chosen,
            self.years,
            tuple(f"candidate {index + 1}" for index in range(CANDIDATE_COUNT)),
            {"MELD": meld},
            declared_range=(0.0, horizon),
            candidates=self.candidates,
            row_names=pd.Index(self.rows),
            reward_name="years of survival",
            observed=~self.censored if self.censored.any() else None,
            observation_probabilities=follow_up_probabilities,
        )


def build_decisions(recipients: Recipients, horizon: float, deaths_only: bool, seed: int) -> Decisions:
    """The organs transplanted before the study's end for which nine others were waiting, in order of date."""
    frame = recipients.frame[recipients.frame.PX_STAT == 1] if deaths_only else recipients.frame
    # Sorting on everything makes the draws independent of the file's order.
    frame = frame[frame.INIT_DATE < TEST_END].sort_values(["TX_DATE", *frame.columns.drop("TX_DATE")])
    organs, patients = _draw_candidates(frame, np.random.default_rng(derive_seed(seed, "contemporaries")))

    def get_values(column: str) -> np.ndarray:
        return frame[column].to_numpy()[patients]

    transplants = frame.iloc[organs]
    features = [
        get_values("ABO") != transplants.ABO_DON.to_numpy()[:, None],
        *map(get_values, ("AGE", "CREAT_TX", "DIAL_TX", "INR_TX", "LIFE_SUP_TRR", "TBILI_TX")),
        np.abs(get_values("WGT_KG_CALC") - transplants.WGT_KG_DON_CALC.to_numpy()[:, None]),
    ]
    followed = (transplants.PX_STAT_DATE - transplants.TX_DATE).dt.days.to_numpy() / 365.25
    censored = (transplants.PX_STAT.to_numpy() == 0) & (followed < horizon)
    return Decisions(
        transplants.TX_DATE.to_numpy("datetime64[D]"),
        np.stack(features, -1, dtype=float),
        (patients == organs[:, None]).argmax(1),
        compute_restricted_survival(followed, censored, horizon),
        censored,
        np.minimum(followed, horizon),
        transplants.index.to_numpy(),
    )


def _draw_candidates(frame: pd.DataFrame, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    listed, transplants = frame.INIT_DATE.to_numpy(), frame.TX_DATE.to_numpy()
    removed = np.minimum(frame.END_DATE.to_numpy(), transplants)
    organs, patients = [], []
    for day in np.unique(transplants[transplants < TEST_END]):
        waiting = np.flatnonzero((listed <= day) & (day < removed))
        for organ in np.flatnonzero(transplants == day) if len(waiting) >= CANDIDATE_COUNT - 1 else ():
            organs.append(organ)
            patients.append(
                random.permutation([organ, *random.choice(waiting, CANDIDATE_COUNT - 1, replace=False)])
            )
    return np.array(organs, int), np.array(patients, int).reshape(-1, CANDIDATE_COUNT)


def compute_restricted_survival(followed: np.ndarray, censored: np.ndarray, horizon: float) -> np.ndarray:
    """Years lived within the horizon. A censored patient's placeholder is the mean of those followed for longer.

    This is Efron's redistribution to the right, so the mean is the Kaplan-Meier restricted mean.

    >>> compute_restricted_survival(np.array([1.0, 2.0, 9.0]), np.array([True, False, False]), 5.0).tolist()
    [3.5, 2.0, 5.0]
    """
    years, total = np.minimum(followed, horizon), 0.0
    for later, patient in enumerate(np.lexsort([censored, years])[::-1]):
        if censored[patient]:
            years[patient] = total / later if later else horizon
        total += years[patient]
    return years
