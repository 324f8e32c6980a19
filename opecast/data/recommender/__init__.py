"""Logs of recommenders: slates, several loggers, available actions and dsjson."""
