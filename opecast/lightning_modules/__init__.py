"""The trainable models."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "behaviour_ensemble": ["BehaviourEnsemble"],
        "doubly_robust": ["DoublyRobust"],
        "dual_dice": ["DualDice"],
        "ensemble": ["EnsembleModule"],
        "fqe": ["FittedQ"],
        "importance_sampling": ["ImportanceSampling"],
        "model_based": ["ModelBased"],
        "preference_ensemble": ["PreferenceEnsemble"],
        "ranker": ["PolicyRanker"],
        "reward_ensemble": ["RewardEnsemble"],
        "transition_ensemble": ["TransitionEnsemble"],
        "worker": ["Worker"],
    },
)
