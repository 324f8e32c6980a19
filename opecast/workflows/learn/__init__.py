"""`opecast learn`."""
