"""Measures over a series of snapshots, overall and for subgroups."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from opecast.report.page import COLOURS, create_figure, encode_figure

MAX_CURVES = 8


def plot_over_time(
    series: Mapping[str, Sequence[Mapping[str, Any]]],
    panels: Mapping[str, str],
    reference: float | None = None,
) -> str:
    """Plot a panel for each measure and a curve for each series. `reference` is a line in the first panel."""
    with create_figure(9, 3.2) as figure:
        grid = figure.subplots(1, len(panels))
        for index, (name, snapshots) in enumerate(list(series.items())[:MAX_CURVES]):
            frame = pd.DataFrame(snapshots)
            steps, colour = np.arange(len(frame)), COLOURS[index % len(COLOURS)]
            marker = "o" if index < len(COLOURS) else "s"
            for axes, measure in zip(grid, panels.values(), strict=True):
                if measure in frame:
                    axes.plot(
                        steps,
                        frame[measure].astype(float),
                        marker=marker,
                        markersize=4,
                        color=colour,
                        label=name[:60],
                    )
            if "interval" in frame:
                low, high = np.array([interval or [np.nan] * 2 for interval in frame.interval]).T
                grid[0].fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
        ticks = slice(None, None, -(-len(frame) // 8))
        for axes, title in zip(grid, panels, strict=True):
            axes.set_title(title, fontsize=9.5)
            axes.set_xticks(steps[ticks], frame["at"][ticks], rotation=40, ha="right", rotation_mode="anchor")
        for axes in grid[1:]:
            axes.set_ylim(bottom=0, top=1.05 * axes.get_ylim()[1])
        if reference is not None:
            grid[0].axhline(reference, color=COLOURS[5], linestyle="--", linewidth=1)
        lines = grid[-1].get_lines()
        figure.legend(
            lines, [line.get_label() for line in lines], loc="outside upper center", ncols=min(3, len(lines))
        )
        return encode_figure(figure)
