"""`opecast preferences`."""
