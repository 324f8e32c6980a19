"""Learning a policy from a bandit log, and valuing it on rows that did not choose it."""
