"""A simulated liver waiting list in the OPTN file's layout. Its numbers are invented, and fit no real data."""

import numpy as np
import pandas as pd

from opecast.data.liver.meld import FINAL_RULE, MELD_START, TEST_END, compute_meld_score, get_era
from opecast.data.liver.optn import DATE_COLUMNS, SIMULATED

_FIRST_DAY, _LAST_DAY = np.datetime64("1995-01-01"), np.datetime64("2007-01-01")
_FOLLOWED_UNTIL = np.datetime64("2020-06-30")
# Organs a day from each date on. After the filters, the eras are about as large as the paper's.
_RATES = [(_FIRST_DAY, 0.35), (FINAL_RULE, 2.9), (MELD_START, 6.9), (TEST_END, 7.5)]
# Each era's points for: a year of waiting, life support or dialysis, a MELD point, 10 kg of weight difference.
_PRIORITIES = {
    "IoM": (2.0, 0.5, 0.0, -1.6),
    "Final Rule": (1.0, 3.0, 0.03, -1.2),
    "MELD": (0.2, 0.0, 0.55, -0.3),
}
_SAME_BLOOD_GROUP = 3.0
_BLOOD_GROUPS = {"O": 0.45, "A": 0.38, "B": 0.12, "AB": 0.05}


def simulate_liver_file(seed: int = 0) -> pd.DataFrame:
    """A row per registration, with children, unknown values and patients who never receive an organ."""
    random = np.random.default_rng(seed)
    days = np.arange(_FIRST_DAY, _LAST_DAY)
    rates = np.array([rate for _, rate in _RATES])[
        np.searchsorted([start for start, _ in _RATES], days, "right") - 1
    ]
    patients = _simulate_patients(np.repeat(days, random.poisson(1.5 * rates + 0.3)), random)
    organs = _simulate_people(np.repeat(days, random.poisson(rates))[40:], 38, random)
    recipients = _allocate_organs(patients, organs, random)
    donors = organs.set_axis(recipients)[recipients >= 0]
    frame = patients.join(donors.set_axis(["TX_DATE", "AGE_DON", "ABO_DON", "WGT_KG_DON_CALC"], axis=1))
    frame["END_DATE"] = frame.TX_DATE.fillna(frame.END_DATE)
    return _format_as_optn(frame.join(_simulate_follow_up(frame.dropna(subset="TX_DATE"), random)), random)


def _simulate_people(days: np.ndarray, age: float, random: np.random.Generator) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "INIT_DATE": days,
            "AGE": random.normal(age, 13, len(days)).clip(1, 80).round(),
            "ABO": random.choice(list(_BLOOD_GROUPS), len(days), p=list(_BLOOD_GROUPS.values())),
            "WGT_KG_CALC": random.lognormal(np.log(78), 0.22, len(days)).round(1),
        }
    )


def _simulate_patients(days: np.ndarray, random: np.random.Generator) -> pd.DataFrame:
    severity = random.normal(size=len(days))

    def draw_lab_values(median: float, shared: float, own: float) -> np.ndarray:
        return (median * np.exp(shared * severity + own * random.normal(size=len(days)))).round(2)

    return _simulate_people(days, 50, random).assign(
        END_DATE=days + (1 + random.exponential(400, len(days))).astype(int),
        CREAT_TX=draw_lab_values(1.1, 0.3, 0.35),
        INR_TX=draw_lab_values(1.5, 0.22, 0.2),
        TBILI_TX=draw_lab_values(3.0, 0.7, 0.7),
        DIAL_TX=severity + random.logistic(0, 0.5, len(days)) > 2.4,
        LIFE_SUP_TRR=severity + random.logistic(0, 0.5, len(days)) > 2.2,
    )


def _compute_meld(patients: pd.DataFrame) -> np.ndarray:
    return compute_meld_score(
        *(patients[column].to_numpy() for column in ("CREAT_TX", "TBILI_TX", "INR_TX", "DIAL_TX"))
    )


def _allocate_organs(patients: pd.DataFrame, organs: pd.DataFrame, random: np.random.Generator) -> np.ndarray:
    """Each organ's recipient, or -1 if nobody is waiting."""
    listed, removed = (
        patients[column].to_numpy("datetime64[D]").copy() for column in ("INIT_DATE", "END_DATE")
    )
    urgent, meld = (patients.LIFE_SUP_TRR | patients.DIAL_TX).to_numpy(), _compute_meld(patients)
    groups, weights = patients.ABO.to_numpy("U2"), patients.WGT_KG_CALC.to_numpy()
    recipients = np.full(len(organs), -1)
    for organ, (day, group, weight) in enumerate(
        zip(organs.INIT_DATE.to_numpy("datetime64[D]"), organs.ABO, organs.WGT_KG_CALC, strict=True)
    ):
        waiting = np.flatnonzero(day < removed[: np.searchsorted(listed, day, "right")])
        if len(waiting):
            criteria = [
                (day - listed[waiting]).astype(int) / 365,
                urgent[waiting],
                meld[waiting],
                np.abs(weights[waiting] - weight) / 10,
            ]
            points = np.dot(
                _PRIORITIES[get_era(day + np.timedelta64(1, "D"))], criteria
            ) + _SAME_BLOOD_GROUP * (groups[waiting] == group)
            recipients[organ] = waiting[np.argmax(points + random.gumbel(size=len(waiting)))]
            removed[recipients[organ]] = day
    return recipients


def _simulate_follow_up(recipients: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    """Some die in the months after the operation, and the rest at a steady rate. Some are lost first."""
    weight_mismatch = np.maximum(np.abs(recipients.WGT_KG_CALC - recipients.WGT_KG_DON_CALC) - 15, 0) / 20
    risk = (
        0.06 * (_compute_meld(recipients) - 18)
        + 0.025 * (recipients.AGE - 50)
        + 0.9 * weight_mismatch
        + 0.8 * recipients.LIFE_SUP_TRR
        + 0.4 * (recipients.ABO != recipients.ABO_DON)
    )
    early = random.logistic(size=len(recipients)) < risk - 2.5
    lifetimes = random.exponential(np.where(early, 0.3, 22 * np.exp(-0.5 * risk)))
    follow_up_years = np.minimum(
        random.exponential(40, len(recipients)), (_FOLLOWED_UNTIL - recipients.TX_DATE).dt.days / 365.25
    )
    last_day = recipients.TX_DATE + pd.to_timedelta(
        (np.minimum(lifetimes, follow_up_years) * 365.25).round(), "D"
    )
    status = np.where(lifetimes < follow_up_years, "D", np.where(last_day < _FOLLOWED_UNTIL, "L", "A"))
    return pd.DataFrame({"PX_STAT": status, "PX_STAT_DATE": last_day})


def _format_as_optn(frame: pd.DataFrame, random: np.random.Generator) -> pd.DataFrame:
    for column in ("DIAL_TX", "LIFE_SUP_TRR"):
        frame[column] = np.where(frame[column], "Y", "N")
    for column in DATE_COLUMNS:
        frame[column] = frame[column].dt.strftime("%m/%d/%Y").fillna(" ")
    for column, unknown in (("ABO", "UNK"), ("DIAL_TX", "U"), ("INR_TX", np.nan), ("WGT_KG_CALC", np.nan)):
        frame[column] = frame[column].mask(random.random(len(frame)) < 0.02, unknown)
    return frame.assign(**{SIMULATED: "Y"})
