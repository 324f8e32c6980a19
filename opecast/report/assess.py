"""The diagnostic charts in the report of `assess`."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from opecast.report.page import COLOURS, create_figure, encode_figure

MAX_POINTS = 3000


def plot_diagnostics(rows: pd.DataFrame, redact: bool) -> str:
    """Plot the overlap and, unless `redact` withholds per-row values, each row's uncertainty."""
    with create_figure(5 if redact else 9, 3) as figure:
        panels = figure.subplots(1, 1 if redact else 2, squeeze=False)[0]
        _plot_overlap(panels[-1], rows["weight"].to_numpy())
        if not redact:
            _plot_uncertainty(panels[0], rows.iloc[:: -(-len(rows) // MAX_POINTS)])
        return encode_figure(figure)


def _plot_uncertainty(axes: Axes, rows: pd.DataFrame) -> None:
    points = axes.scatter(
        rows["aleatoric"], rows["epistemic"], c=rows["hardness"], s=7, alpha=0.7, linewidths=0
    )
    axes.figure.colorbar(points, ax=axes, label="forecast squared error")
    axes.set(title="Uncertainty per row", xlabel="aleatoric (noise)", ylabel="epistemic (too few rows)")
    if rows["epistemic"].min() > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")


def _plot_overlap(axes: Axes, weights: np.ndarray) -> None:
    bands = np.log2(weights.clip(0.5, 2**12)).astype(int).clip(0) + (weights >= 1)
    mass = np.bincount(bands, weights.clip(max=len(weights)) / len(weights), minlength=6)
    names = ["<1", *(f"{2**band}+" for band in range(len(mass) - 1)), "none"]
    axes.bar(names, [*mass, max(1 - mass.sum(), 0)], color=[COLOURS[0]] * len(mass) + [COLOURS[3]])
    axes.set(
        title="Overlap",
        xlabel="importance weight of the rows that cover it",
        ylabel="share of the target's mass",
    )
    axes.tick_params(axis="x", labelsize=8, labelrotation=45 if len(mass) > 8 else 0)
