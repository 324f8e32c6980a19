"""Values of one-step policies."""
