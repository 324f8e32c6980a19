"""`opecast demo`."""
