"""Batches for the trainable models."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "episodes": ["EpisodeDataModule"],
        "logged": ["LoggedDataModule"],
        "logged_sources": ["SupervisedDataModule", "TableDataModule"],
        "policy_pairs": ["PolicyPairDataModule"],
        "preferences": ["PreferenceDataModule", "PreferenceFiles", "SimulatedPreferences"],
        "steps": ["StepDataModule"],
        "trajectories": ["TrajectoryDataModule"],
    },
)
