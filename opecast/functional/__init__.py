"""Formulas as pure torch functions."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "returns": ["Objective"],
        "uncertainty": ["Decomposition", "decompose_variance"],
        "unit_scores": ["UnitScores"],
    },
)
