"""`opecast compare`."""
