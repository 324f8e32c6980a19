"""`opecast transplant`."""
