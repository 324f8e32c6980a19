"""Self-contained HTML pages: text is escaped and pictures are embedded."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
from cycler import cycler
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from opecast.estimation.results import format_level, format_percent
from opecast.utilities.terminal import format_interval, format_number

COLOURS = ("#2563a8", "#d9822b", "#2e8b6f", "#b5475a", "#7a5fb0", "#6b7280")
STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
    # Users' labels may hold dollar signs.
    "text.parse_math": False,
}


@contextmanager
def create_figure(width: float = 8.0, height: float = 3.0) -> Iterator[Figure]:
    """Yield a figure in the reports' style. Draw it and call `encode_figure` inside the block."""
    with mpl.rc_context(STYLE):
        yield Figure(figsize=(width, height))


def encode_figure(figure: Figure) -> str:
    """Return the figure as a data URI, for an `img` tag."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_page(template: str, **context: Any) -> str:
    environment = Environment(
        loader=PackageLoader("opecast.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters.update(
        number=format_number, interval=format_interval, level=format_level, percent=format_percent
    )
    return environment.get_template(template).render(**context)
