"""Work done beside training and prediction."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "progress": ["StageProgress"],
        "ranking_quality": ["RankingQuality"],
        "run_checkpoint": ["RunCheckpoint"],
        "uncertainty": ["UncertaintyDecomposition"],
    },
)
