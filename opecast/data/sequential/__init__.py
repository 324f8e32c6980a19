"""Logged trajectories and their readers."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"sources": ["read_trajectories"], "trajectories": ["Trajectories"]}
)
