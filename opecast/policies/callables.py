"""A torch module or any other callable, as a policy."""

import copy
import hashlib
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from opecast.policies import distributions, memory
from opecast.policies.outputs import OutputDecoder, compute_central_action, compute_continuous_log_prob
from opecast.policies.seeding import draw_from_global_generators, seed_global_generators
from opecast.policies.spaces import Layout, Spaces, restore_observations
from opecast.utilities.errors import InputError

PROBE_ROW_COUNT = 1000
_RECHECK_ROW_COUNT = 32


class CallablePolicy:
    """Wraps a function from a (batch, observation_size) tensor to actions, or to a torch distribution.

    Args:
        name: The policy's name in error messages.
        function: The function. If it fails on flat observations, it gets them in their original layout.
        examples: Observations to probe the function on.
        spaces: The task's observations and actions.
        central_function: For a function that samples, the variant that returns the central action.
    """

    def __init__(
        self,
        name: str,
        function: Callable,
        examples: Tensor,
        spaces: Spaces,
        central_function: Callable | None = None,
    ) -> None:
        self.observation_size, self.action_size = spaces.observation_size, spaces.action_size
        self.discrete, self._name, self._central_function = spaces.discrete, name, central_function
        # A copy, so that the user's module keeps its mode and its device.
        self._function = copy.deepcopy(function).eval() if isinstance(function, nn.Module) else function
        self._decoder, self._call_count = OutputDecoder(spaces), 0
        self._layout: Layout | None = None
        # The row count equals no other size, so that a function written for one observation fails.
        row_count = self.observation_size + self.action_size + PROBE_ROW_COUNT
        probe = examples[torch.arange(row_count) * len(examples) // row_count].cpu()
        try:
            with warnings.catch_warnings(
                action="ignore"
            ):  # torch warns before it rejects a dict key as an index
                self._probe_function(probe)
        except InputError as error:
            if spaces.observation_layout is None or memory.MEMORY_HINT in str(error):
                raise
            self._layout = spaces.observation_layout
            try:
                self._probe_function(probe)
            except InputError as second_error:
                raise InputError(f"{error}. In the layout {self._layout}, {second_error}") from error

    def _probe_function(self, probe: Tensor) -> None:
        """Find out whether the function fits the spaces, is stochastic, or has memory."""
        with seed_global_generators(0):
            first_draws = draw_from_global_generators()
        with seed_global_generators(0):
            output = self._call_function(probe, self._function)
            uses_global_generators = draw_from_global_generators() != first_draws
        memory.check_not_recurrent(self._function, output)
        is_distribution = isinstance(output := _get_first(output), Distribution)
        actions = (
            self._compute_actions(probe, 0) if is_distribution else self._decoder.decode(output, len(probe))
        ).cpu()
        self._fingerprint = actions.numpy().tobytes()

        # The odd rows are replaced, which changes neither the even rows' actions nor the next call's.
        altered = probe.clone()
        altered[1::2] = probe[probe.square().sum(1).argmax()]
        even_rows = self._compute_actions(altered, 0, central=is_distribution)[::2].cpu()
        repeated = self._compute_actions(probe, 0).cpu()
        self.has_own_generator = repeated.numpy().tobytes() != self._fingerprint
        if self.has_own_generator:
            memory.check_independent_noise(repeated, lambda: self._compute_actions(probe, 0).cpu())
        samples = uses_global_generators or self.has_own_generator
        self._is_stochastic, self._reference = (
            samples or is_distribution,
            (probe[:_RECHECK_ROW_COUNT], actions),
        )
        self.has_central_action = not samples or torch.allclose(
            self._compute_actions(probe[::8], 0, central=True),
            self._compute_actions(probe[::8], 1, central=True),
        )
        if not samples:
            expected = self._compute_actions(probe, 0, central=True).cpu() if is_distribution else actions
            if memory.measure_changed_fraction(expected[::2], even_rows, 1e-3) > 0.05:
                raise InputError(
                    f"the policy's action depends on other rows of the batch. {memory.MEMORY_HINT}"
                )

    def act(self, observations: Tensor, noise: Tensor) -> Tensor:
        seed, central = None, False
        if self._is_stochastic:
            central = not noise.any()
            seed = zlib.crc32((observations if central else noise).detach().float().cpu().numpy().tobytes())
        try:
            actions = self._compute_actions(observations, seed, central)
            self._call_count += 1
            if not self._is_stochastic and self._call_count.bit_count() == 1:
                self._recheck_memory(observations, actions)
        except InputError as error:
            raise InputError(f"Policy {self._name!r}: {error}") from error
        actions = actions.to(observations.device).reshape(*observations.shape[:-1], self.action_size)
        return distributions.sample_categorical(actions.log(), noise.float()) if self.discrete else actions

    def _recheck_memory(self, observations: Tensor, actions: Tensor) -> None:
        """A step counter, for example, shows only after many calls. This runs at each power of two."""
        probe, probe_actions = self._reference
        for rows, expected in ((observations, actions), (probe, probe_actions[: len(probe)])):
            if (
                memory.measure_changed_fraction(expected.cpu(), self._compute_actions(rows, None).cpu(), 0.02)
                > 0.5
            ):
                raise InputError(f"the policy's action depends on its earlier calls. {memory.MEMORY_HINT}")

    def log_prob(self, observations: Tensor, actions: Tensor) -> Tensor | None:
        rows = actions.reshape(-1, self.action_size).float()
        with seed_global_generators(0) if self._is_stochastic else nullcontext():
            output = _get_first(self._call_function(observations, self._function))
        if isinstance(output, Distribution) and not self.discrete:
            log_probs = compute_continuous_log_prob(output, rows.to(self._get_placement()[0]))
        elif self.discrete and (isinstance(output, Distribution) or not self._is_stochastic):
            probabilities = self._decoder.decode(output, len(rows)).to(rows.device)
            log_probs = distributions.compute_categorical_log_prob(probabilities.log(), rows)
        else:
            return None
        return log_probs.to(actions.device, torch.float32).reshape(observations.shape[:-1])

    def digest(self) -> str:
        digest = hashlib.sha256(self._fingerprint)
        for tensor in self._iterate_tensors():
            digest.update(tensor.detach().cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def to(self, device: torch.device | str) -> "CallablePolicy":
        moved = copy.copy(self)
        if isinstance(self._function, nn.Module):
            moved._function = copy.deepcopy(self._function).to(device)
        return moved

    def _iterate_tensors(self) -> Iterator[Tensor]:
        if isinstance(self._function, nn.Module):
            yield from chain(self._function.parameters(), self._function.buffers())

    def _get_placement(self) -> tuple[torch.device, torch.dtype]:
        weight = next((tensor for tensor in self._iterate_tensors() if tensor.is_floating_point()), None)
        return (torch.device("cpu"), torch.float32) if weight is None else (weight.device, weight.dtype)

    def _call_function(self, observations: Tensor, function: Callable) -> Any:
        device, dtype = self._get_placement()
        # A copy, since the function may modify its argument.
        rows = observations.detach().reshape(-1, self.observation_size).to(device, dtype, copy=True)
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                return function(rows if self._layout is None else restore_observations(rows, self._layout))
        except Exception as error:
            weight = next((tensor for tensor in self._iterate_tensors() if tensor.ndim == 2), None)
            hint = "" if weight is None else f" (its first layer takes {weight.shape[1]})"
            raise InputError(
                f"the policy failed on a tensor of {len(rows)} observations of size {self.observation_size}"
                f"{hint}: {error}"
            ) from error

    def _compute_actions(self, observations: Tensor, seed: int | None, central: bool = False) -> Tensor:
        with nullcontext() if seed is None else seed_global_generators(seed):
            function = self._central_function if central and self._central_function else self._function
            output = _get_first(self._call_function(observations, function))
            if central and isinstance(output, Distribution) and not self.discrete:
                with suppress(NotImplementedError):  # a distribution with no mean
                    output = compute_central_action(output)
            return self._decoder.decode(output, observations.shape[:-1].numel())


def _get_first(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) else output
