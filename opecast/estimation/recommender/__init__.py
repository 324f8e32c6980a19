"""Estimation on the logs of recommenders: slates, many actions and several loggers."""
