import json

import numpy as np
import pandas as pd
import pytest

import opecast
from opecast.cli import main
from opecast.data.bandit.folds import FOLD_COUNT
from opecast.data.preferences.inputs import build_pair_inputs
from opecast.data.preferences.pairs import read_pairs
from opecast.data.preferences.simulated import simulate_pairs

TARGET = simulate_pairs(300, topics=(0,), seed=9)
SETS = {
    "other topics": simulate_pairs(1500, topics=(1, 2), seed=1),
    "noisy": simulate_pairs(400, topics=(0,), noise=0.9, seed=2),
    "<b>suited</b>": simulate_pairs(300, topics=(0,), seed=3),
}


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("preferences")


@pytest.fixture(scope="module")
def choice(output_directory):
    return opecast.preferences(SETS, TARGET, members=15, out=output_directory)


def test_the_suited_set_beats_a_larger_and_a_noisy_one(choice, output_directory):
    best, *others = choice.summary["ranking"]
    assert best["set"] == "<b>suited</b>" and choice.summary["verdict"] == "reliable"
    assert best["target_error"] < 0.16 < min(each["target_error"] for each in others)
    assert json.loads((output_directory / "summary.json").read_text()) == choice.summary
    assert "&lt;b&gt;suited" in (output_directory / "report.html").read_text()
    assert len(pd.read_parquet(output_directory / "rows.parquet")) == len(TARGET)


def test_the_targets_labels_and_order_do_not_decide(choice):
    swapped = TARGET.drop(columns="preference").set_axis(
        ["prompt", "output_2_embedding", "output_1_embedding"], axis=1
    )
    unlabelled = opecast.preferences(SETS, swapped, members=15)
    for seen, unseen in zip(choice.summary["ranking"], unlabelled.summary["ranking"], strict=True):
        assert unseen["expected_error"] == pytest.approx(seen["expected_error"], abs=1e-6)
        assert unseen["target_error"] is None
    np.testing.assert_allclose(unlabelled.rows.first_wins, 1 - choice.rows.first_wins, atol=1e-6)


def test_a_checkpoint_alone_scores_new_pairs(choice, output_directory):
    scores = opecast.load_checkpoint(output_directory / "checkpoints/set-3/last.ckpt").predict(TARGET)
    assert np.corrcoef(scores.first_wins, choice.rows.first_wins)[0, 1] > 0.97


def test_texts_stay_out_of_a_report_that_is_uploaded(choice):
    assert "on topic 0" in choice.render_html()
    assert "on topic 0" not in choice.render_html(redact=True)


def test_no_member_sees_the_prompts_that_it_scores():
    pairs = build_pair_inputs(read_pairs(pd.concat([TARGET, TARGET]), "twice"))
    for member, (train, held_out) in enumerate(pairs.split_member_rows(2 * FOLD_COUNT, seed=0)):
        parts = [set(pairs.prompts[rows]) for rows in (train, held_out, pairs.folds(0) == member // 2)]
        assert sum(map(len, parts)) == len(set.union(*parts)) == len(TARGET)


def test_trees_cannot_recall_labels_that_are_noise():
    noise = simulate_pairs(600, noise=1.0)
    choice = opecast.preferences([noise], noise, head="trees", members=10)
    assert choice.summary["ranking"][0]["target_error"] > 0.4
    assert choice.summary["verdict"] == "unsupported"


def test_lone_set_with_flipped_labels_is_reported():
    pairs = SETS["<b>suited</b>"]
    choice = opecast.preferences(
        {"flipped": pairs.assign(preference=3 - pairs.preference)}, TARGET, members=10
    )
    assert choice.summary["verdict"] == "unsupported"
    for text in (repr(choice), choice.render_html()):
        assert "does not show that a reward model from flipped suits" in text and "probably flipped" in text


def test_the_command_with_trees_and_its_saved_config(tmp_path, capsys):
    files = [str(tmp_path / f"{name}.jsonl") for name in ("noisy", "suited", "mine")]
    for file, pairs in zip(files, (*list(SETS.values())[1:], TARGET), strict=True):
        pairs.to_json(file, orient="records", lines=True)
    flags = [
        "--head",
        "trees",
        "--members",
        "10",
        "--embedding-model",
        "unused",
        "--out",
        str(tmp_path / "out"),
    ]
    main(["preferences", *files[:2], "--target", files[2], *flags])
    printed = capsys.readouterr().out
    assert "suited suits the target best" in printed
    main(["preferences", "--config", str(tmp_path / "out/config.yaml")])
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("sets", "cause"),
    [
        ([TARGET[:10]], "winner for 10 distinct prompts. At least 20"),
        ([pd.DataFrame({"prompt": TARGET.prompt, "chosen": "a", "rejected": "b"})], "has no embeddings"),
        (["nowhere.json"], "nowhere.json does not exist"),
        ([], "Give from 1 to 100"),
    ],
)
def test_invalid_sets_are_refused(sets, cause):
    with pytest.raises(opecast.InputError, match=cause):
        opecast.preferences(sets, TARGET)


def test_list_items_beat_the_length_baseline_when_embeddings_are_uninformative():
    pairs, random = simulate_pairs(200, noise=1.0), np.random.default_rng(0)
    for number in (1, 2):
        words = np.array(["word " * count for count in random.integers(5, 50, len(pairs))])
        pairs[f"output_{number}"] = np.where(pairs["preference"] == number, "- ", "a ") + words
    summary = opecast.preferences([pairs], pairs, members=10).summary
    assert summary["ranking"][0]["target_error"] < 0.02 < 0.4 < summary["longer_wins"]["target_error"]
