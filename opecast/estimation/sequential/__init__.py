"""Values of multi-step policies from logged episodes."""
