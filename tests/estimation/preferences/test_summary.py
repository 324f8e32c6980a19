import numpy as np
import pytest

from opecast.data.preferences.inputs import PairInputs, build_pair_inputs
from opecast.data.preferences.pairs import read_pairs
from opecast.data.preferences.simulated import simulate_pairs
from opecast.estimation.preferences.results import PairScores
from opecast.estimation.preferences.similarity import fit_mixture_weights
from opecast.estimation.preferences.summary import summarise_preferences
from opecast.report.preferences import PreferenceChoice

PAIR_COUNT = 400
RANDOM = np.random.default_rng(0)
LOGITS, NOISE = 3 * RANDOM.normal(size=(2, PAIR_COUNT))
LABELS = (RANDOM.logistic(size=PAIR_COUNT) < LOGITS).astype(float)
NO_LABELS = np.full(PAIR_COUNT, np.nan)


def summarise(logits, labels, length_gaps=0 * LOGITS):
    def create_scores(values):
        return PairScores(1 / (1 + np.exp(-values)), np.full(PAIR_COUNT, 1e-3), np.full(PAIR_COUNT, 0.1))

    target = PairInputs(
        *np.zeros((2, PAIR_COUNT, 2, 4)), labels, np.arange(PAIR_COUNT), np.zeros(PAIR_COUNT, bool), None
    )
    scores = {name: create_scores(values) for name, values in logits.items()}
    pooled = create_scores(np.mean(list(logits.values()), 0))
    return summarise_preferences(
        target, length_gaps, dict.fromkeys(logits, target), scores, pooled, "network"
    )


@pytest.mark.parametrize(
    ("logits", "labels", "verdict", "failed"),
    [
        ({"only": LOGITS}, LABELS, "reliable", set()),
        ({"only": LOGITS}, NO_LABELS, "uncertain", {"independent_evidence"}),
        (
            {"only": LOGITS},
            np.where(np.arange(PAIR_COUNT) < 5, LABELS, np.nan),
            "uncertain",
            {"independent_evidence"},
        ),
        ({"flipped": -LOGITS}, LABELS, "unsupported", {"target_labels"}),
        ({"overconfident": 3 * (LOGITS + NOISE)}, LABELS, "uncertain", {"target_labels"}),
        ({"good": LOGITS, "weak": (LOGITS + 1.5 * NOISE) / 8}, NO_LABELS, "reliable", set()),
        (
            {"good": LOGITS / 9, "flipped": -LOGITS},
            NO_LABELS,
            "unsupported",
            {"sets_agree", "independent_evidence"},
        ),
        ({"a": LOGITS + NOISE / 3, "b": LOGITS - NOISE / 3}, LABELS, "uncertain", {"separation"}),
    ],
)
def test_checks_and_verdict(logits, labels, verdict, failed):
    summary = summarise(logits, labels)
    assert (summary.verdict, {check.name for check in summary.checks if not check.passed}) == (
        verdict,
        failed,
    )


def test_labels_overrule_a_majority_of_flipped_sets():
    summary = summarise({"flipped": -LOGITS, "copy": -LOGITS, "good": LOGITS}, LABELS)
    assert (summary.verdict, summary.better_on_labels) == ("unsupported", ["good"])
    assert PreferenceChoice(summary, None).describe_choice()[0].startswith("The target's labels favour good")


def test_sets_within_noise_have_no_winner_and_show_the_baseline():
    summary = summarise({"a": LOGITS + NOISE / 3, "b": LOGITS - NOISE / 3}, LABELS, NOISE)
    headline, baseline = PreferenceChoice(summary, None).describe_choice()
    assert headline.startswith("Too close to tell apart") and "longer wins" in baseline
    assert summary.longer_wins.target_error == np.mean((NOISE > 0) != LABELS)


@pytest.mark.parametrize("labels", [LABELS, NO_LABELS])
@pytest.mark.parametrize(("length_gaps", "passed"), [(LOGITS, False), (NOISE, True)])
def test_reward_model_that_only_learned_length_does_not_beat_the_baseline(labels, length_gaps, passed):
    check = summarise({"only": LOGITS}, labels, length_gaps).checks[-1]
    assert (check.name, check.passed) == ("length_baseline", passed)


@pytest.mark.parametrize(("topics", "expected"), [((0,), [1, 0, 0]), ((0, 1), [0.5, 0.5, 0])])
def test_mixture_weights_recover_the_topics_of_the_target(topics, expected):
    target, *sets = (
        build_pair_inputs(read_pairs(simulate_pairs(400, each, seed=seed), "pairs"))
        for seed, each in enumerate([topics, (0,), (1,), (2,)])
    )
    assert fit_mixture_weights(sets, target) == pytest.approx(expected, abs=0.1)
