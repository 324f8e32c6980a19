"""Tests of the assumptions behind a bandit estimate, one module for each."""
