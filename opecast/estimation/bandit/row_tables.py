"""The per-row tables of `assess`."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from opecast.data.bandit.log import BanditLog, Target


def compute_target_costs(log: BanditLog, target: Target) -> Tensor:
    """Return what the costs of `log` add to the expected reward of `target` in each of its rows."""
    return torch.from_numpy((target.mass * log.compute_cost_offsets(target.actions)).sum(1))


def build_row_table(row_names: pd.Index | None, columns: Mapping[str, Mapping[str, Tensor]]) -> pd.DataFrame:
    """Stack each target's per-row `columns` into one table."""
    tables = []
    for code, tensors in enumerate(columns.values()):
        table = pd.DataFrame({name: tensor.numpy() for name, tensor in tensors.items()})
        rows = table.index if row_names is None else row_names.to_flat_index()
        table.insert(0, "row", rows.map(str) if rows.dtype == object else rows)
        table.insert(1, "target", pd.Categorical.from_codes(np.full(len(table), code), list(columns)))
        tables.append(table)
    return pd.concat(tables, ignore_index=True)
