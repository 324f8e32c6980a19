"""Run directories, checkpoints, devices and tracking."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"checkpoints": ["load_checkpoint"], "options": ["RunOptions"], "run": ["Run"]}
)
