import json
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import opecast
from opecast.cli import main
from opecast.data.liver.decisions import FEATURES, build_decisions, compute_restricted_survival
from opecast.data.liver.meld import FINAL_RULE, MELD_START, compute_meld_score
from opecast.data.liver.optn import read_recipients
from opecast.data.liver.simulator import simulate_liver_file


@pytest.fixture(scope="module")
def simulated():
    return simulate_liver_file()


def create_waiting_list(**changes):
    """Twelve patients, listed together and transplanted on successive days. Their ages are distinct."""
    days = [f"01/{day}/2001" for day in range(13, 25)]
    patients = {
        "AGE": range(30, 42),
        "ABO": "A1",
        "WGT_KG_CALC": 70,
        "CREAT_TX": 1,
        "INR_TX": 1,
        "TBILI_TX": 1,
    }
    donors = {"AGE_DON": 40, "ABO_DON": ["A", "O"] * 6, "WGT_KG_DON_CALC": range(80, 92)}
    course = {"INIT_DATE": "03/04/2000", "END_DATE": days, "TX_DATE": days, "PX_STAT_DATE": "01/13/2002"}
    frame = pd.DataFrame(
        {**patients, **donors, **course, "DIAL_TX": "N", "LIFE_SUP_TRR": "N", "PX_STAT": "D"}
    ).astype(object)
    for column, (row, value) in changes.items():
        frame.loc[row, column] = value
    return frame


def test_meld_matches_the_formula():
    values = np.array([[0.5, 0.8, 0.9, 0], [2, 3, 1.5, 0], [9, 1, 1, 0], [1, 1, 1, 1]]).T
    expected = 9.57 * math.log(2) + 3.78 * math.log(3) + 11.2 * math.log(1.5) + 6.43
    assert compute_meld_score(*values) == pytest.approx([6.43, expected, 19.697, 19.697], abs=1e-3)


def test_the_papers_filters():
    recipients = read_recipients(
        create_waiting_list(
            TX_DATE=(0, " "),
            AGE=(1, 17),
            AGE_DON=(2, 9),
            ABO=(3, "UNK"),
            DIAL_TX=(4, "U"),
            PX_STAT_DATE=(5, "01/01/2000"),
        )
    )
    assert list(recipients.left_out.values()) == [1, 2, 2, 1]
    assert recipients.frame.AGE.tolist() == list(range(36, 42))
    assert not recipients.simulated


def test_optn_export_is_read_with_the_column_names_beside_it(tmp_path):
    frame = create_waiting_list(INR_TX=(0, "."), TX_DATE=(1, " ")).assign(NOTE='5" caf\xe9')
    frame.to_csv(
        path := tmp_path / "LIVER_DATA.DAT", sep="\t", header=False, index=False, encoding="cp1252", quoting=3
    )
    with pytest.raises(opecast.InputError, match=r"Put OPTN's LIVER_DATA\.htm beside it"):
        read_recipients(path)
    rows = [
        f"<tr><th>{index}</th><td class='l'>{name}</td><td>&nbsp;</td></tr>\n"
        for index, name in enumerate(frame)
    ]
    page = "<table><tr><td>Title</td></tr></table><table><tr><th>Obs</th><th>LABEL</th><th>FORMAT</th></tr>{}</table>"
    path.with_suffix(".htm").write_text(page.format("".join(rows)))
    recipients = read_recipients(path)
    assert list(recipients.left_out.values()) == [1, 0, 1, 0]
    assert recipients.frame.to_numpy().tolist() == read_recipients(frame[2:]).frame.to_numpy().tolist()
    path.with_suffix(".htm").write_text(page.format("".join(rows[:-1])))
    with pytest.raises(opecast.InputError, match="not every line has the 16 tab-separated values"):
        read_recipients(path)


def test_candidates_were_waiting_and_are_described_against_this_organ():
    decisions = build_decisions(read_recipients(create_waiting_list(TBILI_TX=(11, 20))), 5, False, seed=0)
    features = dict(zip(FEATURES, np.moveaxis(decisions.candidates, -1, 0), strict=True))
    assert decisions.get_patients(decisions.chosen).age.tolist() == [30, 31, 32]
    assert sorted(features["age"][2]) == list(range(32, 42))
    assert features["abo_mismatch"].tolist() == [[0] * 10, [1] * 10, [0] * 10]
    assert features["weight_difference"].tolist() == [[10] * 10, [11] * 10, [12] * 10]
    assert features["age"][2, decisions.select_by_meld()[2]] == 41
    assert decisions.years == pytest.approx(np.array([365, 364, 363]) / 365.25)


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans()), min_size=1, max_size=30))
def test_mean_survival_is_scipys_kaplan_meier(patients):
    followed, alive = map(np.array, zip(*patients, strict=True))
    curve = stats.ecdf(stats.CensoredData.right_censored(followed, alive)).sf
    years = compute_restricted_survival(followed.astype(float), alive & (followed < 5), 5.0)
    assert years.mean() == pytest.approx(curve.evaluate(np.arange(5) + 0.5).sum())


def test_the_simulated_eras_differ_and_dropping_survivors_biases_survival(simulated):
    recipients = read_recipients(simulated)
    decisions, dead = (build_decisions(recipients, 5, deaths_only, 0) for deaths_only in (False, True))
    follows_meld = decisions.select_by_meld() == decisions.chosen
    assert (
        follows_meld[decisions.dates < FINAL_RULE].mean()
        < 0.2
        < 0.5
        < follows_meld[decisions.dates >= MELD_START].mean()
    )
    assert dead.years.mean() < decisions.years.mean() - 0.3
    shuffled = build_decisions(read_recipients(simulated.sample(frac=1, random_state=0)), 5, False, 0)
    np.testing.assert_array_equal(shuffled.candidates, decisions.candidates)


def test_the_study_runs_from_a_file_and_says_that_it_is_simulated(simulated, tmp_path, capsys):
    simulated[::4].to_csv(tmp_path / "liver.csv", index=False)
    main(["transplant", str(tmp_path / "liver.csv"), "--members", "10", "--out", str(tmp_path / "out")])
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    first, last = summary["snapshots"][0], summary["snapshots"][-1]
    assert "simulated" in capsys.readouterr().out
    assert "(simulated data)" in (tmp_path / "out/report.html").read_text()
    assert (first["era"], last["era"]) == ("IoM", "MELD")
    assert last["residual"] < first["residual"]
    assert last["predicted"] == pytest.approx(summary["test"]["value"], abs=0.3)
    assert summary["subgroups"][0]["rule"].startswith("weight_difference")


def test_invalid_input_is_refused_and_left_unchanged(tmp_path):
    create_waiting_list().to_csv(path := tmp_path / "real.csv", index=False)
    before = path.read_bytes()
    for source, options, cause in [
        (path, {}, "has 3 usable transplants before 2003-05-01"),
        (path, {"simulate": True}, "exists and is not simulated"),
        (create_waiting_list().drop(columns="INR_TX"), {}, "no column 'INR_TX'"),
        (create_waiting_list().assign(ABO="UNK"), {}, "'ABO' has no usable value"),
    ]:
        with pytest.raises(opecast.InputError, match=cause):
            opecast.transplant(source, **options)
    assert path.read_bytes() == before
