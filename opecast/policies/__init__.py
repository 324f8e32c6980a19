"""The policy protocol and its loaders."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "loading": ["load_policy"],
        "network": ["network_policy"],
        "protocol": ["Policy"],
        "sources": ["READERS"],
    },
)
