"""The result types that all commands share, and their serialisation to JSON values."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np


class Verdict(StrEnum):
    """How far a result can be trusted, from best to worst."""

    RELIABLE = "reliable"
    UNCERTAIN = "uncertain"
    UNSUPPORTED = "unsupported"

    @classmethod
    def select_worst(cls, *verdicts: "Verdict") -> "Verdict":
        """Return the worst of `verdicts`, or `reliable` if there are none."""
        return max(verdicts, key=list(cls).index, default=cls.RELIABLE)


class Interval(NamedTuple):
    low: float
    high: float


class PrivateInterval(Interval):
    """An interval with an end that can reveal one row's reward, since the observed extremes bound it."""

    def round_outward(self) -> Interval:
        """Keep only the first digit of the width.

        >>> PrivateInterval(3.25, 4217.5).round_outward()
        Interval(low=0.0, high=5000.0)
        """
        unit = 10.0 ** math.floor(math.log10(self.high - self.low or abs(self.high) or 1))
        return Interval(math.floor(self.low / unit) * unit, math.ceil(self.high / unit) * unit)


@dataclass(frozen=True)
class ValueEstimate:
    """A point estimate and its confidence interval."""

    value: float
    interval: Interval


@dataclass(frozen=True)
class Check:
    """A test of one assumption. `detail` states the finding and, if the test failed, what was done about it."""

    name: str
    passed: bool
    detail: str


def format_percent(share: float) -> str:
    """Round to whole percents, except where that would give none or all.

    >>> [format_percent(share) for share in (0.4, 0.0012, 0.998)]
    ['40%', '0.12%', '99.8%']
    """
    if 0.995 <= share < 0.9995:
        return f"{share:.1%}"
    return f"{share:.0%}" if share >= 0.02 else f"{100 * share:.2g}%"


def format_level(level: float) -> str:
    return f"{100 * level:g}%"


def round_up(count: float) -> int:
    """Round up to two significant digits."""
    unit = 10 ** max(0, math.floor(math.log10(max(count, 1))) - 1)
    return math.ceil(count / unit) * unit


def mark_private(text: str) -> str:
    """Mark a row's identity or value within a sentence, so that `resolve_private` can withhold it from an upload."""
    return f"\ufff9{resolve_private(text)}\ufffb"


def resolve_private(text: str, redact: bool = False) -> str:
    """Remove the marks of `mark_private` and, with `redact`, what they enclose.

    >>> sentence = f"Row {mark_private('ada@example.org')} is extreme."
    >>> resolve_private(sentence), resolve_private(sentence, redact=True)
    ('Row ada@example.org is extreme.', 'Row [withheld] is extreme.')
    """
    return (
        re.sub("\ufff9[^\ufffb]*\ufffb", "[withheld]", text) if redact else re.sub("[\ufff9\ufffb]", "", text)
    )


def round_private_intervals(value: Any) -> Any:
    """Return a copy of a typed result in which every `PrivateInterval` is rounded outward."""
    if isinstance(value, PrivateInterval):
        return value.round_outward()
    if is_dataclass(value) and not isinstance(value, type):
        names = [attribute.name for attribute in fields(value) if attribute.init]
        return replace(value, **{name: round_private_intervals(getattr(value, name)) for name in names})
    if isinstance(value, dict):
        return {key: round_private_intervals(item) for key, item in value.items()}
    return list(map(round_private_intervals, value)) if isinstance(value, list) else value


def serialize(value: Any, redact: bool = False) -> Any:
    """Convert a typed result to JSON values.

    Dataclasses become dicts, tuples and arrays become lists, and NaN and infinity become None. A field's metadata
    can set `key` (its stored name), `omit_none` (no key while it is None), `inline` (its items are merged into the
    parent) or `exclude`. `redact` withholds the text that `mark_private` marked.

    >>> from dataclasses import field
    >>> @dataclass
    ... class Row:
    ...     estimate: ValueEstimate = field(metadata={"inline": True})
    ...     row_count: int = field(metadata={"key": "rows"})
    ...     verdict: Verdict | None = field(default=None, metadata={"omit_none": True})
    >>> serialize(Row(ValueEstimate(0.5, Interval(0.25, math.inf)), 20))
    {'value': 0.5, 'interval': [0.25, None], 'rows': 20}
    """
    if is_dataclass(value):
        items: dict[str, Any] = {}
        for attribute in fields(value):
            options, item = attribute.metadata, getattr(value, attribute.name)
            if options.get("exclude") or (item is None and options.get("omit_none")):
                continue
            item = serialize(item, redact)
            items |= item if options.get("inline") else {options.get("key", attribute.name): item}
        return items
    if isinstance(value, Mapping):
        return {key: serialize(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(item, redact) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return serialize(value.tolist())
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return resolve_private(str(value), redact) if isinstance(value, str) else value
