"""Pairs of a language model's responses: reading them, and turning them into vectors."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"pairs": ["PreferencePairs", "read_pairs"], "simulated": ["simulate_pairs"]}
)
