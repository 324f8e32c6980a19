"""`opecast rollout`."""
