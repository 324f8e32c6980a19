"""Ranking tasks, their batches and the crowd's labels."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"batches": ["Estimates", "WorkerId"], "crowd": ["Crowd"], "task": ["RankingTask"]}
)
