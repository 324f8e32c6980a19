"""Errors, files, fingerprints, processes and hardware."""
