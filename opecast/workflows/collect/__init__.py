"""`opecast collect`."""
