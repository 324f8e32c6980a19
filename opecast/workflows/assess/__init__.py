"""`opecast assess`."""
