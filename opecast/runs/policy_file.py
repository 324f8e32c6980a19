"""The file of a learned policy: arrays in safetensors, and plain values in its JSON header. It holds no code."""

import json
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
import torch

from opecast.data.bandit.policy_actions import ActionValues
from opecast.data.bandit.subgroup_rules import Condition
from opecast.data.tables.encoding import FeatureEncoder
from opecast.estimation.learning.allocation import Allocation
from opecast.estimation.learning.effects import EffectModel
from opecast.estimation.learning.learner import FlexibleRule
from opecast.estimation.learning.logger_model import LoggerModel
from opecast.estimation.learning.network import PolicyNetwork
from opecast.estimation.learning.policy import FlexibleScorer, LearnedPolicy, TreeScorer
from opecast.estimation.learning.terms import TermModel
from opecast.estimation.learning.tree import Leaf
from opecast.runs.policy_header import HEADER_KEY
from opecast.utilities.errors import InputError

FORMAT = 1


def encode_policy(policy: LearnedPolicy) -> bytes:
    header: dict[str, Any] = {
        "format": FORMAT,
        "actions": policy.actions._asdict(),
        "allocation": policy.allocation and policy.allocation._asdict(),
        "decimal": policy.decimal,
        "date_order": policy.date_order,
    }
    if isinstance(policy.scorer, TreeScorer):
        leaves = policy.scorer.leaves
        header["tree"] = [
            [[*astuple(condition), is_met] for condition, is_met in leaf.path] for leaf in leaves
        ]
        arrays = {"scores": np.stack([leaf.scores for leaf in leaves])}
    else:
        network, rule = policy.scorer
        header |= {"margin": rule.margin, "penalty": rule.penalty, "encoder": network.encoder.to_spec()}
        header["network"] = {"hidden": network.hidden, "is_logit": network.is_logit, "scale": network.scale}
        arrays = {
            "fixed_inputs": network.fixed_inputs,
            "action_inputs": network.action_inputs,
            "costs": rule.costs,
            "weights": rule.effects.weights,
            **rule.effects.terms._asdict(),
            **{f"logger.{name}": array for name, array in rule.logger._asdict().items()},
            **{f"network.{name}": tensor.numpy() for name, tensor in network.state.items()},
        }
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, {HEADER_KEY: json.dumps(header)})


def decode_policy(path: Path, header_text: str) -> LearnedPolicy:
    try:
        header = json.loads(header_text)
        if header["format"] > FORMAT:
            raise InputError(f"it has format {header['format']}, from a newer opecast. Upgrade to open it")
        arrays = safetensors.numpy.load_file(path)
        scorer = _decode_tree(header, arrays) if "tree" in header else _decode_flexible(header, arrays)
        allocation = header["allocation"] and Allocation(**header["allocation"])
        actions = ActionValues(**header["actions"])
        policy = LearnedPolicy(scorer, allocation, actions, header["decimal"], header["date_order"])
        # One row of missing values shows whether the parts fit together.
        policy(pd.DataFrame(np.nan, [0], policy.columns))
    except (
        InputError,
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        safetensors.SafetensorError,
    ) as error:
        cause = error if isinstance(error, InputError) else f"it is damaged ({type(error).__name__}: {error})"
        raise InputError(f"{path} cannot be read as a learned policy: {cause}.") from error
    return policy


def _decode_tree(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> TreeScorer:
    paths = [[(Condition(*step[:-1]), step[-1]) for step in path] for path in header["tree"]]
    return TreeScorer([Leaf(*each) for each in zip(paths, arrays["scores"], strict=True)])


def _decode_flexible(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> FlexibleScorer:
    def select_arrays(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}

    network = PolicyNetwork(
        encoder=FeatureEncoder.from_spec(header["encoder"]),
        state={name: torch.tensor(array) for name, array in select_arrays("network.").items()},
        fixed_inputs=arrays["fixed_inputs"],
        action_inputs=arrays["action_inputs"],
        **header["network"],
    )
    effects = EffectModel(TermModel(arrays["terms"], arrays["coefficients"]), arrays["weights"])
    logger = LoggerModel(**select_arrays("logger."))
    return FlexibleScorer(
        network, FlexibleRule(effects, logger, arrays["costs"], header["margin"], header["penalty"])
    )
