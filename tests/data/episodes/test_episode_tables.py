import numpy as np
import pandas as pd
import pytest

from opecast.data.bandit.columns import Always, Columns, Probabilities
from opecast.data.episodes import build_episode_log, read_episode_log
from opecast.utilities.errors import InputError
from tests.small_episodes import ROLES, simulate_episodes


@pytest.fixture
def table():
    return simulate_episodes(30)


def read_log(source, **options):
    return read_episode_log(source, Columns(**ROLES | {"targets": {"B": Always("B")}} | options))


def write_files(directory, *tables):
    paths = [directory / f"{index}.csv" for index in range(len(tables))]
    for path, table in zip(paths, tables, strict=True):
        table.to_csv(path, index=False)
    return paths


STEP_FORMS = {
    "from_one": lambda t: t + 1,
    "weekly": lambda t: 7 * t,
    "labels": lambda t: "week " + (t + 8).astype(str),
    "months": lambda t: t.map(dict(enumerate(pd.date_range("2024-01-01", periods=4, freq="MS")))),
}


@pytest.mark.parametrize("form", STEP_FORMS)
def test_shuffled_rows_give_the_same_log(table, form):
    shuffled = table.assign(t=STEP_FORMS[form](table["t"])).sample(frac=1, random_state=0)
    assert (
        read_log(shuffled, step="t").compute_digests() == read_log(table.drop(columns="t")).compute_digests()
    )


def test_step_column_is_detected(table):
    log = read_log(table.sample(frac=1, random_state=0))
    assert log.compute_digests() == read_log(table, step="t").compute_digests()
    assert "'t'" in log.notes[0]


def test_targets_follow_their_rows_when_those_are_sorted(table):
    table = table.assign(
        rule=np.where(table["x"] > 0, "B", "A"), q_A=1.0 * (table["x"] <= 0), q_B=1.0 * (table["x"] > 0)
    )
    shuffled = table.sample(frac=1, random_state=0)
    targets = {
        "column": "rule",
        "prefix": Probabilities("q_"),
        "series": table["rule"],
        "array": shuffled["rule"].to_numpy(),
        "frame": table[["q_A", "q_B"]].set_axis(["A", "B"], axis=1),
        "callable": lambda rows: np.where(rows["x"] > 0, "B", "A"),
    }
    for target in read_log(shuffled, step="t", targets=targets).decisions.targets.values():
        assert np.array_equal(target.at_logged, table["rule"] == table["arm"])


def test_glob_omits_the_roles_but_a_named_step_stays(table):
    assert list(read_log(table.assign(done=table["t"] == 3), step="t", context=["*"]).decisions.features) == [
        "x"
    ]
    assert list(read_log(table, step="t", context=["x", "t"]).decisions.features) == ["x", "t"]


def test_exact_copies_of_rows_are_dropped(table):
    log = read_log(pd.concat([table, table.iloc[[5, 9]]]), step="t")
    assert log.compute_digests() == read_log(table).compute_digests()
    assert "2 rows repeat" in log.notes[0]


def test_episode_may_continue_in_another_file(table, tmp_path):
    log = read_log(write_files(tmp_path, table.query("t > 1"), table.query("t <= 1")), step="t")
    assert (log.episode_count, log.horizon) == (30, 4)
    np.testing.assert_allclose(log.decisions.rewards, table["y"])


@pytest.mark.parametrize("step", ["t", None])
def test_id_reused_in_another_file_is_another_episode(table, tmp_path, step):
    log = read_log(write_files(tmp_path, table, simulate_episodes(25, seed=1)), step=step)
    assert (log.episode_count, log.horizon) == (55, 4)


def test_id_in_two_files_needs_a_step(table, tmp_path):
    paths = write_files(tmp_path, *(simulate_episodes(30, seed=seed).drop(columns="t") for seed in (0, 1)))
    with pytest.raises(InputError, match=r"episode '0' \(row 2 of .*1.csv\) and 29 more: .* several files"):
        read_log(paths)


FAULTS = {
    "missing_step": (lambda table: table.drop(index=30), "step before this row is missing"),
    "missing_start": (lambda table: table.drop(index=28), "first step, 0, is missing"),
    "repeated_step": (lambda table: pd.concat([table, table.loc[[29]].assign(y=9)]), "same step"),
    "missing_reward": (lambda table: table.assign(y=table["y"].mask(table.index == 29)), "'y' is missing"),
    "repeated_outcome": (lambda table: table.assign(y=1 * (table["id"] >= 7)), "final outcome"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_refused_with_its_episode(table, fault):
    damage, cause = FAULTS[fault]
    with pytest.raises(InputError, match=f"episode '7' .*{cause}"):
        read_log(damage(table), step="t")


def test_interleaved_rows_need_a_step(table):
    with pytest.raises(InputError, match=r"episode '0'.*not adjacent.*--step"):
        read_log(table.sort_values(["t", "id"]).drop(columns="t"))


def test_irregular_times_have_no_missing_steps(table):
    assert read_log(table.drop(index=30), time="t").steps[28:32].tolist() == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"discount": "1.5"}, "discount must be above 0 and at most 1"),
        ({"horizon": "2.5"}, "horizon must be a whole number"),
        ({"horizon": 9}, "the log stops after 4 steps"),
        ({"step": "id"}, "two roles"),
        ({"terminal": "t"}, "give 1 or true"),
        ({"cluster": "arm"}, "several clusters"),
        ({"by": "arm"}, "--by .* does not apply to episodes"),
    ],
)
def test_bad_option_is_refused(table, options, cause):
    with pytest.raises(InputError, match=cause):
        read_log(table, **options)


def test_horizon_and_discount_define_the_return(table):
    log = read_log(table, horizon="2", discount="0.5")
    np.testing.assert_allclose(log.returns.rewards, table["y"].to_numpy().reshape(-1, 4) @ [1, 0.5, 0, 0])
    assert not log.is_cut_off.any()


@pytest.mark.parametrize(("column", "terminal"), [("left", "left"), ("done", None), ("censored", None)])
def test_marks_tell_ended_episodes_from_cut_off_ones(table, column, terminal):
    table = table.query("id > 1 or t < 2")
    is_marked = (table["id"] == (column == "censored")) & (table["t"] == 1)
    log = read_log(table.assign(**{column: np.where(is_marked, "yes", "no")}), terminal=terminal)
    assert np.flatnonzero(log.is_cut_off).tolist() == [3]


def test_outcome_may_be_given_in_the_last_row_alone(table):
    table = table.query("id > 0 or t < 2")
    outcomes = pd.Series(np.where(table["id"] % 2, "cured", "ill"), table.index).where(table["t"] == 3)
    log = read_log(table.assign(y=outcomes), success="cured")
    assert log.returns.rewards.tolist() == [0, 1] * 15
    assert np.flatnonzero(log.is_cut_off).tolist() == [1]
    assert log.return_range == (0, 1)


def test_episodes_running_at_the_end_of_the_log_are_cut_off(table):
    log = read_log(table.assign(t=table["t"] + table["id"] % 5).query("t <= 5"), step="t")
    assert log.episode_indices[log.is_cut_off].tolist() == [index for index in range(30) if index % 5 >= 3]


def test_arrays_give_the_same_episodes(table):
    arrays = table[["x"]], table["arm"] == "B", table["y"], table["t"], table["t"] == 3
    log = build_episode_log(*(each.to_numpy() for each in arrays), action_count=2, horizon=3)
    np.testing.assert_allclose(log.returns.rewards, read_log(table, horizon=3).returns.rewards)
