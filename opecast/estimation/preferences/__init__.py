"""The statistics of `preferences`."""
