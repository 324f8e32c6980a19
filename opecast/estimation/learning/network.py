"""The reward ensemble's means as a part of a learned policy, which needs no Lightning."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.folds import split_members
from opecast.data.tables.encoding import FeatureEncoder
from opecast.nn.stacked import ALL
from opecast.nn.term_network import TermNetwork
from opecast.utilities.dtypes import use_default_float32

CHUNK_CELL_COUNT = 2048


@dataclass(frozen=True)
class PolicyNetwork:
    """Predicts each candidate action's reward up to a constant, signed so that more is better.

    Attributes:
        encoder: Encodes the columns that the policy may read.
        hidden, state: The hidden widths and the weights of a `TermNetwork` without a mixture.
        fixed_inputs: The mean of each input from another column, and NaN for the inputs that `encoder` gives.
        action_inputs: (actions, inputs) The encoded candidates.
        is_logit, scale: The output is multiplied by `scale`, after a sigmoid if it is a logit.
    """

    encoder: FeatureEncoder
    hidden: list[int]
    state: Mapping[str, Tensor]
    fixed_inputs: np.ndarray
    action_inputs: np.ndarray
    is_logit: bool
    scale: float

    @cached_property
    @use_default_float32()
    def module(self) -> TermNetwork:
        members, _, input_size = self.state["gates"].shape
        # On the meta device, a file cannot allocate more memory than its weights take.
        with torch.device("meta"):
            module = TermNetwork(members, input_size, self.action_inputs.shape[1], self.hidden)
        module.load_state_dict(self.state, assign=True)
        return module

    @torch.no_grad()
    def predict_means(self, contexts: np.ndarray, fold: int | None = None) -> np.ndarray:
        """Return the (rows, actions) means of all the members, or of those that never trained on `fold`."""
        members = ALL if fold is None else split_members(len(self.state["gates"]))[fold]
        filled = np.tile(self.fixed_inputs, (len(contexts), 1))
        filled[:, np.isnan(self.fixed_inputs)] = contexts
        actions, means = torch.tensor(self.action_inputs), []
        for rows in torch.from_numpy(filled).split(max(CHUNK_CELL_COUNT // len(actions), 1)):
            inputs = torch.cat([rows.repeat_interleave(len(actions), 0), actions.repeat(len(rows), 1)], 1)
            outputs = self.module(inputs[None], members)[..., 0]
            means.append((outputs.sigmoid() if self.is_logit else outputs).mean(0))
        return self.scale * torch.cat(means).view(len(contexts), -1).double().numpy()
