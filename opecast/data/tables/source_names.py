"""Names for several tables of one kind, such as the logs to compare."""

import os
from collections.abc import Mapping
from typing import Any

from opecast.utilities.errors import InputError
from opecast.utilities.naming import name_by_stem


def name_sources(sources: Any, kind: str, min_count: int, max_count: int) -> dict[str, tuple[Any, str]]:
    """Map each source's name to the source and to what messages call it."""
    if isinstance(sources, str | os.PathLike) or hasattr(sources, "columns"):
        sources = [sources]
    if not isinstance(sources, Mapping):
        items = list(sources)
        sources = name_by_stem(items, kind, [f"{kind} {index + 1}" for index in range(len(items))])
    if not min_count <= len(sources) <= max_count:
        raise InputError(f"Give from {min_count} to {max_count} {kind}s, not {len(sources)}.")
    return {
        str(name): (source, str(source if isinstance(source, str | os.PathLike) else name))
        for name, source in sources.items()
    }
