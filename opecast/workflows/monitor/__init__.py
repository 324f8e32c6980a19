"""`opecast monitor`."""
