"""Rankings of multi-step policies."""
