"""Optimisers and learning-rate schedules."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"adamw": ["GraphedAdamW"], "muon": ["MuonAdamW"], "schedule": ["WarmupDecayLR"]}
)
