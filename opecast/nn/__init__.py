"""Networks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "comparison": ["ComparisonTransformer"],
        "crowd": ["CrowdLayer"],
        "dynamics": ["DynamicsEnsemble"],
        "scoring": ["ScoringTransformer"],
        "stacked": ["StackedMLP"],
        "stacked_module": ["StackedModule"],
        "term_network": ["TermNetwork"],
    },
)
