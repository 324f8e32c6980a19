"""The statistics: estimates, intervals and checks. Nothing here imports Lightning."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"results": ["Check", "Interval", "ValueEstimate", "Verdict"]}
)
