"""HTML reports and terminal tables."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "assess_result": ["Assessment"],
        "compare": ["Comparison"],
        "monitor": ["Monitoring"],
        "preferences": ["PreferenceChoice"],
        "rank": ["Ranking"],
        "result": ["Result"],
        "transplant": ["TransplantStudy"],
    },
)
