import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from opecast.functional.unit_scores import UnitScores, simulate_errors

SCORES = torch.tensor(np.random.default_rng(0).normal(size=(2, 60)))


def test_paired_contrast_matches_scipy():
    expected = stats.ttest_rel(*SCORES.numpy()).confidence_interval(0.9)
    assert UnitScores(SCORES[0]).subtract(UnitScores(SCORES[1])).compute_interval(0.9) == pytest.approx(
        expected
    )


@given(st.integers(1, 5))
def test_copies_within_clusters_add_no_precision(copy_count):
    copies = UnitScores(SCORES[0].repeat(copy_count), cluster_ids=3 * torch.arange(60).repeat(copy_count))
    assert (copies.unit_count, copies.standard_error) == (60, pytest.approx(stats.sem(SCORES[0].numpy())))


def test_integer_weights_equal_clustered_copies():
    counts = torch.arange(60) % 3 + 1
    weighted = UnitScores(SCORES[0], counts.double())
    copies = UnitScores(
        SCORES[0].repeat_interleave(counts), cluster_ids=torch.arange(60).repeat_interleave(counts)
    )
    assert weighted.compute_interval() == pytest.approx(copies.compute_interval())


def test_simulated_errors_have_covariance_of_means():
    scores = torch.stack([SCORES[0], SCORES[0] + SCORES[1], SCORES[0]])
    errors = simulate_errors([UnitScores(row) for row in scores])
    torch.testing.assert_close(errors.T.cov(), scores.cov(correction=0) / 60, rtol=0.05, atol=0)
