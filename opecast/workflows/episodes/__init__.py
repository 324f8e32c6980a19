"""The multi-step models that `assess` and `rank` share."""
