"""The chart in the report of `learn`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import PercentFormatter

from opecast.estimation.learning.records import GainPoint, PolicySummary
from opecast.report.page import COLOURS, create_figure, encode_figure


def plot_gain_curve(points: Sequence[GainPoint], policy: PolicySummary, unit: str) -> str:
    budgets, values, low, high = np.array(
        [(0, 0, 0, 0), *((point.budget, point.gain.value, *point.gain.interval) for point in points)]
    ).T
    with create_figure(8, 3) as figure:
        axes = figure.subplots()
        axes.plot(budgets, values, marker="o", markersize=4, label="estimate")
        axes.fill_between(budgets, low, high, alpha=0.15, linewidth=0, label="interval")
        axes.axvline(policy.budget or 0, color=COLOURS[1], linestyle="--", linewidth=1.2, label="your budget")
        axes.axhline(0, color=COLOURS[5], linewidth=0.8)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.set(xlabel="budget: the most rows that may be treated", title=f"Change in the {unit[:80]}")
        axes.legend()
        return encode_figure(figure)
