import pandas as pd
import pytest

import opecast
from opecast.data.supervised import supervised_to_bandit


def test_hillstrom_intervals_are_narrow_and_cover_trial_rates(public_data):
    truths = {"Mens E-Mail": 0.18276, "Womens E-Mail": 0.15140, "No E-Mail": 0.10617}
    result = opecast.assess(
        public_data / "treatment/hillstrom",
        context=["recency", "history*", "mens", "womens", "zip_code", "newbie", "channel"],
        action="treatment",
        reward="visit",
        propensity=0.3333333,
        targets={arm: opecast.Always(arm) for arm in truths},
    )
    for arm, truth in truths.items():
        low, high = result.summary["targets"][arm]["interval"]
        assert low < truth < high < low + 0.012
        assert result.summary["targets"][arm]["verdict"] == "reliable"


def test_lalonde_with_survey_controls_is_covered_or_not_reliable(public_data):
    trial, survey = (
        pd.read_stata(public_data / f"treatment/lalonde/{name}_mixtape.dta") for name in ("nsw", "cps")
    )
    log = pd.concat([trial[trial["treat"] == 1], survey], ignore_index=True).drop(columns="data_id")
    targets = {"control": opecast.Always(0), "treat": opecast.Always(1)}
    found = opecast.assess(log, context=["*"], action="treat", reward="re78", targets=targets).summary[
        "targets"
    ]
    low, high = found["control"]["versus_logging"]["interval"]
    assert low < -1794.34 * 185 / 16_177 < high or found["control"]["verdict"] != "reliable"
    assert found["treat"]["verdict"] == "unsupported"


@pytest.mark.parametrize("name", ["BostonHousing.csv", "BostonHousing.xlsx"])
def test_labelled_file_converts_to_log(public_data, name):
    simulated = supervised_to_bandit(public_data / "supervised" / name, "medv")
    assert simulated.continuous and len(simulated.frame) == 506
