"""`opecast rank`."""
