"""Logs of one-step decisions and their target policies."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "columns": ["Always", "Columns"],
        "encoding": ["BanditEncoding", "build_tensor_spec"],
        "log": ["BanditLog"],
        "tables": ["read_bandit_log"],
    },
)
