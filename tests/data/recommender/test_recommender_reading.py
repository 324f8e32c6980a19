import gzip
import json

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.data.bandit.columns import Always, Columns, Probabilities
from opecast.data.recommender.dsjson import ROLES, read_dsjson
from opecast.data.recommender.loggers import read_logger_log
from opecast.data.recommender.slates import is_slate_action, read_slate_log
from opecast.utilities.errors import InputError

ROW_COUNT = 40
SLATE_ROLES = {"action": ["s1", "s2"], "reward": ["r1", "r2"], "propensity": ["p1", "p2"]}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    draws = {name: rng.choice(list(labels), ROW_COUNT) for name, labels in {"s1": "abc", "s2": "bcd"}.items()}
    rewards = {name: rng.integers(2, size=ROW_COUNT) for name in ("r1", "r2")}
    return pd.DataFrame(
        {"x": rng.normal(size=ROW_COUNT), **draws, **rewards, "p1": 1 / 3, "p2": 1 / 3}
    ).assign(t1="a", t2="d")


def read_slates(source, target, **roles):
    columns = Columns(
        context=["x" if "t1" not in str(target) else "*"], action="-", reward="-", targets={"new": target}
    )
    slates = read_slate_log(source, columns, *(SLATE_ROLES | roles).values())
    return slates.stack_slots(slates.slots[0])


@pytest.mark.parametrize(
    "target",
    [
        ["t1", "t2"],
        "t1, t2",
        Always("a,d"),
        Always(["a", "d"]),
        [Always("a"), pd.DataFrame({"b": np.zeros(ROW_COUNT), "d": 1.0})],
        np.tile(["a", "d"], (ROW_COUNT, 1)),
        lambda context: [["a", "d"]] * len(context),
    ],
)
def test_every_form_of_a_slate_target_is_read_for_each_slot(frame, target):
    log = read_slates(frame, target)
    assert list(log.features) == ["x", "slot"]
    assert np.array(log.labels)[log.actions].tolist() == frame[["s1", "s2"]].to_numpy().ravel().tolist()
    expected = (frame[["s1", "s2"]] == ["a", "d"]).to_numpy().ravel()
    assert log.targets["new"].at_logged.tolist() == expected.tolist()
    assert log.rewards.mean() == pytest.approx((frame["r1"] + frame["r2"]).mean())
    assert log.cluster_codes.tolist() == np.arange(ROW_COUNT).repeat(2).tolist()


def test_slate_columns_in_a_file_are_neither_context_nor_clusters(frame, tmp_path):
    frame.assign(q1_a=1.0, q2_d=0.25, q2_b=0.75).drop(columns=["t1", "t2"]).to_csv(
        tmp_path / "log.csv", index=False
    )
    columns = Columns(context="*", action="-", reward="-", targets={"new": Probabilities("q1_,q2_")})
    slates = read_slate_log(tmp_path / "log.csv", columns, "s1,s2", "r1,r2", "p1,p2")
    assert list(slates.slots[0].features) == ["x"] and slates.slots[0].auxiliary.shape[1] == 0
    assert (
        slates.slots[1].targets["new"].at_logged.tolist()
        == frame["s2"].map({"b": 0.75, "c": 0, "d": 0.25}).tolist()
    )


def test_a_column_name_with_a_comma_is_not_a_slate():
    assert not is_slate_action("arm, final", {"new": Always("a")})
    assert is_slate_action("s1,s2", {"new": "t1,t2"}) and is_slate_action(
        ["s1", "s2"], {"new": np.zeros((3, 2))}
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": ["r1", "r2", "x"]}, "3 columns for 2 slots"),
        ({"propensity": "p1"}, "1 entries for 2 slots"),
        ({"targets": {"new": "t1"}}, "describes 1 slot"),
        ({"action": ["s1", "s1"]}, "two roles"),
        ({"propensity": ["p1", "x"], "context": []}, "column 'x', rows"),
        ({"reward": ["r1", "gaps"]}, "column 'gaps', row 0: the reward is missing"),
        ({"cost": {"a": 1}}, "--cost .* does not apply to slates"),
        ({"episode": "x"}, "--episode .* does not apply to slates"),
        ({"logger": "t1"}, "--logger .* does not apply to slates"),
        ({"pool": "pool.csv"}, "--pool .* does not apply to slates"),
    ],
)
def test_faulty_slate_arguments_are_refused_by_name(frame, changes, message):
    arguments = {"context": ["x"], "targets": {"new": ["t1", "t2"]}, **SLATE_ROLES, **changes}
    with pytest.raises(InputError, match=message):
        opecast.assess(frame.assign(gaps=frame["r2"].mask(frame.index == 0)), **arguments)


def read_loggers(frame, propensity="p1", **options):
    columns = Columns(context=["*"], action="s1", reward="r1", propensity=propensity, targets={"new": "t1"})
    return read_logger_log(frame.drop(columns=["s2", "r2", "p2", "t2"]), columns, **options)


@pytest.mark.parametrize("format_cell", [list, "|".join, ", ".join, json.dumps, None])
def test_available_actions_are_read_from_lists_text_or_flags(frame, format_cell):
    sets = [sorted({action, "b"}) for action in frame["s1"]]
    if format_cell:
        log = read_loggers(frame.assign(shown=list(map(format_cell, sets))), available="shown")
    else:
        flags = {f"has_{label}": [label in each for each in sets] for label in "ac"}
        log = read_loggers(frame.assign(**flags), available="has_*")
    assert [np.array(log.labels)[row].tolist() for row in log.available] == sets
    assert list(log.features) == ["x"]


def test_logger_columns_give_each_row_its_own_propensity(frame):
    table = frame.drop(columns="p1").assign(policy=["old", "new"] * 20, by_old=0.25, by_new=0.5)
    log = read_loggers(table, None, logger="policy", logger_probs="by_")
    assert log.propensities.tolist() == [0.25, 0.5] * 20 and list(log.features) == ["x"]
    for options, message in [
        ({"logger": "policy", "logger_probs": "by_"}, "is not its propensity"),
        ({"logger": "policy", "logger_probs": "by_o"}, "no column 'by_onew' for the logger 'new'"),
        ({"logger_probs": "by_"}, "needs logger"),
        ({"available": "policy"}, "is not among the available ones"),
    ]:
        with pytest.raises(InputError, match=message):
            read_loggers(table.assign(p1=0.25), **options)


def build_decision(index, has_tags=True):
    drinks = ["tea", "latte", "mocha"][: 2 + index % 2][:: 1 if index % 3 else -1]
    candidates = [
        {"j": [{"size": len(drink) + index}]} | ({"_tag": drink} if has_tags else {}) for drink in drinks
    ]
    context = {"Geo": {"dma": str(600 + index % 2), "_secret": index}, "age": index, "_multi": candidates}
    label = {
        "_label_cost": -(index % 5 == 0),
        "_label_probability": 1 / len(drinks),
        "_labelIndex": index // 2 % len(drinks),
    }
    return {**label, "_original_label_cost": -(index % 5 == 0), "EventId": f"event {index}", "c": context}


def write_dsjson(path, records):
    path.write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    return path


def test_dsjson_gives_rewards_named_actions_and_availability(tmp_path):
    decisions = list(map(build_decision, range(ROW_COUNT)))
    skipped = [{"RewardValue": 1, "EventId": "late"}, decisions[0] | {"_skipLearn": True}]
    targets = {"tag": Always("tea"), "index": Always(0), "array": np.tile([1.0, 0, 0], (ROW_COUNT, 1))}
    log = read_dsjson(
        write_dsjson(tmp_path / "log.json.gz", decisions + skipped), Columns(**ROLES, targets=targets)
    )
    tags = [[candidate["_tag"] for candidate in each["c"]["_multi"]] for each in decisions]
    chosen = [row[each["_labelIndex"]] for row, each in zip(tags, decisions, strict=True)]
    assert np.array(log.labels)[log.actions].tolist() == chosen
    assert log.rewards.tolist() == [1, 0, 0, 0, 0] * 8 and log.propensities.tolist() == [1 / 2, 1 / 3] * 20
    assert log.features.dtypes.astype(str).to_dict() == {"Geo.dma": "category", "age": "float64"}
    assert [set(np.array(log.labels)[row]) for row in log.available] == list(map(set, tags))
    assert log.targets["tag"].at_logged.tolist() == [tag == "tea" for tag in chosen]
    for name in ("index", "array"):
        assert log.targets[name].at_logged.tolist() == [each["_labelIndex"] == 0 for each in decisions]


def test_dsjson_without_identifiers_keeps_each_rows_candidates(tmp_path):
    decisions = [build_decision(index, has_tags=False) for index in range(ROW_COUNT)]
    log = read_dsjson(
        write_dsjson(tmp_path / "log.gz", decisions), Columns(**ROLES, targets={"first": Always(0)})
    )
    sizes = [each["c"]["_multi"][each["_labelIndex"]]["j"][0]["size"] for each in decisions]
    assert np.corrcoef(log.candidates[np.arange(ROW_COUNT), log.actions, 0], sizes)[0, 1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"_labelIndex": 7}, "line 3: _labelIndex is 7"),
        ({"_label_cost": None}, "line 3: _label_cost is None"),
        ({"_label_probability": 0}, "row 3: 0 is not a probability"),
        ({"_outcomes": []}, "slots"),
        ({"pdrop": 0.5}, "dropped"),
    ],
)
def test_faulty_dsjson_is_refused_with_its_line(tmp_path, changes, message):
    decisions = [build_decision(index) | (changes if index == 2 else {}) for index in range(ROW_COUNT)]
    with pytest.raises(InputError, match=message):
        opecast.assess(write_dsjson(tmp_path / "log.gz", decisions), targets={"tea": Always("tea")})


@pytest.mark.parametrize("name", ["decisionservice.json", "dsjson_cb_default_ns.json"])
def test_vowpal_wabbits_own_logs_are_read(public_data, tmp_path, name):
    records = [
        json.loads(line) for line in (public_data / "vowpal_wabbit" / name).read_text().splitlines()
    ] * 7
    log = read_dsjson(
        write_dsjson(tmp_path / "log.gz", records), Columns(**ROLES, targets={"first": Always(0)})
    )
    assert log.rewards.tolist() == [-record["_label_cost"] for record in records]
    # The first log repeats tags within a decision, so its actions are indices.
    expected = ["9"] * 3 if name == "decisionservice.json" else ["Latte", "Cappucino", "Cold brew"]
    assert [log.labels[code] for code in log.actions[:3]] == expected
