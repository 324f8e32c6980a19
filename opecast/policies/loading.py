"""Turning files, modules and callables into policies that match the task's spaces."""

import importlib
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opecast.policies.callables import PROBE_ROW_COUNT, CallablePolicy
from opecast.policies.formats.onnx import OnnxFunction
from opecast.policies.live_models import call_predict, is_stable_baselines_model, wrap_stable_baselines_model
from opecast.policies.protocol import Policy
from opecast.policies.sequential import convert_sequential
from opecast.policies.sources import READERS, check_unpacked_size, find_policies, wrap_read_errors
from opecast.policies.spaces import Layout, Spaces
from opecast.utilities.dtypes import use_default_float32
from opecast.utilities.errors import InputError


@use_default_float32()
def load_policies(
    sources: Any,
    observation_size: int,
    action_size: int,
    discrete: bool,
    examples: np.ndarray | None = None,
    *,
    observation_layout: Layout | None = None,
    action_labels: np.ndarray | None = None,
) -> dict[str, Policy]:
    """Load a mapping of names to policies, or a list of files and directories, and check each one's sizes.

    Callables are probed on `examples`, which should be real observations: a lookup table fails on others.
    """
    spaces = Spaces(observation_size, action_size, discrete, observation_layout, action_labels)
    if examples is None:
        examples = np.random.default_rng(0).normal(size=(PROBE_ROW_COUNT, observation_size))
    probe = torch.as_tensor(examples, dtype=torch.float32)
    policies = {}
    for name, source in find_policies(sources).items():
        policy = load_policy(source) if isinstance(source, Path) else source
        with wrap_read_errors(source if isinstance(source, Path) else f"Policy {name!r}", "a policy"):
            if not isinstance(policy, Policy):
                policy = _wrap_object(name, policy, probe, spaces)
            actual, expected = _describe_spaces(policy), _describe_spaces(spaces)
            if actual != expected:
                hint = (
                    ". Give a log's number of actions as action_count" if discrete and policy.discrete else ""
                )
                raise InputError(f"the policy has {actual}, but the task has {expected}{hint}")
        policies[name] = policy
    return policies


@use_default_float32()
def load_policy(file: str | os.PathLike) -> Any:
    """Read one policy file. An ONNX graph comes back as a callable, and every other kind as a `Policy`."""
    path = find_policies({"policy": file})["policy"]
    module, function = READERS[path.suffix.lower()]
    read = getattr(importlib.import_module(f"opecast.policies.formats.{module}"), function)
    with wrap_read_errors(path, f"a {path.suffix} policy"):
        # A D4RL file is mostly steps; its reader checks the size of the policy alone.
        if function != "read_d4rl_policy":
            check_unpacked_size(path.stat().st_size)
        return read(path)


def _wrap_object(name: str, source: Any, examples: torch.Tensor, spaces: Spaces) -> Policy:
    model = getattr(source, "__self__", source) if getattr(source, "__name__", "") == "predict" else source
    if is_stable_baselines_model(model):
        return wrap_stable_baselines_model(name, model, examples, spaces)
    if callable(source):
        network = convert_sequential(source, spaces.discrete)
        central_function = partial(source, central=True) if isinstance(source, OnnxFunction) else None
        return network or CallablePolicy(name, source, examples, spaces, central_function)
    if not hasattr(source, "predict"):
        raise InputError(f"a {type(source).__name__} is not a file, a callable or a model with `predict`")
    return CallablePolicy(name, partial(call_predict, source), examples, spaces)


def _describe_spaces(spaces: Spaces | Policy) -> str:
    size = spaces.action_size
    actions = f"{size} discrete actions" if spaces.discrete else f"continuous actions of size {size}"
    return f"observations of size {spaces.observation_size} and {actions}"
