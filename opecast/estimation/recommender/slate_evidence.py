"""The evidence about a target on slates, in a log that has a row for each slot and keeps each slate in one cluster.

With residual e and slot weights w_1 ... w_L, a slate's doubly robust correction is one of

    Σ w_l·e_l              independent: a reward for each slot, which depends on that slot's action
    (Σ w_l - L + 1)·e      pseudo-inverse: one reward, in which the slots' effects add up
    Σ w_1···w_l·e_l        cascade: a reward for each slot, which also depends on the earlier slots
    w_1···w_L·Σ e_l        whole slate: no assumption.

The first two have the variance of one slot's weights, and are the default. The last two replace them where the log
shows interactions between the slots, and has enough slates that match the target.
"""

import math

import numpy as np
import torch
from torch import Tensor

from opecast.data.bandit.log import BanditLog, Target
from opecast.estimation.bandit.checks.findings import SIGNIFICANCE, Finding
from opecast.estimation.bandit.evidence import Evidence
from opecast.estimation.bandit.point_estimate import compute_point_estimate
from opecast.estimation.bandit.predictions import Predictions
from opecast.estimation.bandit.weights import MAX_WEIGHT, EvidenceBuilder
from opecast.estimation.recommender.bias import (
    compute_contrast_p_value,
    compute_half_width,
)
from opecast.estimation.recommender.interactions import SlateModel
from opecast.estimation.results import Verdict

# A log without repeats is one of rankings if independent slots would have given this many.
MIN_EXPECTED_REPEATS = 15
# Dependence between the slots is corrected above the first size, and limits the verdict above the second.
MIN_COUPLING, MAX_COUPLING = 0.05, 0.5
# The products of weights are used unless their interval is wider by this factor.
MAX_WIDTH_RATIO = 2.0


class SlateEvidenceBuilder(EvidenceBuilder):
    """`directs` lists each target's predicted rewards, in the order in which their evidence was built."""

    def __init__(
        self, log: BanditLog, predictions: Predictions, slot_count: int, has_slot_rewards: bool
    ) -> None:
        super().__init__(log, predictions)
        self.slot_count, self.has_slot_rewards = slot_count, has_slot_rewards
        self.model = SlateModel(
            log, self.predicted.numpy(), self.propensities.numpy(), slot_count, has_slot_rewards
        )
        residuals = self._repeat_for_slots(self.model.regression.residuals)
        self.noise = self.noise * residuals.square().mean() / self.noise.mean().clamp_min(1e-300)
        self.predicted = self.rewards - residuals
        self.directs: list[Tensor] = []

        self.actions = log.actions.reshape(-1, slot_count)
        counts = np.stack([np.bincount(codes, minlength=len(log.labels or ())) for codes in self.actions.T])
        shares = counts / len(self.actions)
        # Each slot's chance of repeating an earlier action, if the slots were independent.
        collisions = ((shares.cumsum(0) - shares) * shares).sum(1)
        expected = collisions.sum() * len(self.actions)
        self.is_ranking = expected > MIN_EXPECTED_REPEATS and not self.model.repeats.any()
        self.is_conditional = False
        if self.is_ranking and log.propensities is not None:
            # The weights of a policy that draws from `shares` average 1 - collisions if the propensities are
            # conditional on the earlier slots, and 1 if they are marginal.
            weights = shares[np.arange(slot_count), self.actions] / log.propensities.reshape(-1, slot_count)
            shortfall = weights[:, 0].mean() - weights[:, 1:].mean()
            self.is_conditional = bool(shortfall > collisions[1:].mean() / 2)

    def build_target_evidence(self, target: Target, slots: slice) -> tuple[Evidence, list[Finding]]:
        base, findings = super().build_target_evidence(target, slots)
        repeats = self.model.count_repeats(target.actions, target.mass)
        direct, design = self.model.predict_rewards(base.direct.numpy(), repeats)
        self.directs.append(self._repeat_for_slots(direct))
        base = base._replace(direct=self.directs[-1])
        own = (1 - base.unlogged.view(-1, self.slot_count)).clamp(0, 1)
        supported = own * torch.from_numpy(repeats[0] < 1 - 1e-9) if self.is_ranking else own
        weights = base.weights.view(-1, self.slot_count)

        blocked = self._compute_blocked_mass(target)
        marginal = weights / (1 - blocked).clamp_min(0.05)
        coupling = self._estimate_coupling(marginal - own, target)
        share = supported if self.has_slot_rewards else supported.prod(1, keepdim=True).expand_as(own)
        simple = self._replace_weights(base, marginal * share / own.clamp_min(1e-9), share)
        scale = 1.0 if self.has_slot_rewards else self.slot_count / max(1 + coupling, 0.5)
        simple, implied, correction = self._add_regression_error(simple, design, scale)
        bias = float(blocked.mean()) * base.reward_model_std
        if abs(coupling) > MAX_COUPLING and not self.has_slot_rewards:
            reason = (
                "The logger's choices in different slots depend on one another, which the pseudo-inverse weights "
                "allow for only on average. The interval was widened."
            )
            findings.append(Finding(Verdict.UNCERTAIN, reason, "slots"))
            bias += self.slot_count**0.5 * base.reward_model_std

        products = {}
        for is_later in (False, True) if self.has_slot_rewards else (True,):
            multiplied, share = (
                each.prod(1, keepdim=True).expand_as(own) if is_later else each.cumprod(1)
                for each in (weights, supported)
            )
            products[is_later] = self._replace_weights(base, multiplied.clamp_max(MAX_WEIGHT), share)
        # Products of marginal propensities are not those of a slate if the slots depend on one another.
        products = products if self.is_conditional or not coupling else {}
        threshold = SIGNIFICANCE / (2 * len(self.log.targets))
        rejected = [
            is_later
            for is_later, product in products.items()
            if compute_contrast_p_value(product, self._subtract_weights(product.weights, implied)) < threshold
        ]
        if not rejected and not self.model.directions:
            return simple._replace(bias_std=bias), findings

        is_later = True in self.model.directions or rejected == [True]
        simple = simple._replace(bias_std=math.hypot(bias, correction, self.model.unexplained_std))
        cause = "A slot's reward depends on " + ("later" if is_later else "earlier") + " slots"
        cause = cause if self.has_slot_rewards else "The slots' effects on the reward do not add up"
        if products:
            product = self._shift_model(products[is_later], simple)
            widths = [compute_half_width(each, self.log) for each in (product, simple)]
            if rejected or widths[0] <= MAX_WIDTH_RATIO * widths[1]:
                reason = f"{cause}, so the {'whole-slate' if is_later else 'cascade'} weights were used."
                return product, [*findings, Finding(Verdict.RELIABLE, reason, "slots")]
        reason = (
            f"{cause}, and too few logged slates match the target's to weight them as a whole. The value relies on "
            "a model of that interaction, and the interval was widened."
        )
        return simple, [*findings, Finding(Verdict.UNCERTAIN, reason, "slots")]

    def _subtract_weights(self, product: Tensor, implied: Tensor) -> Tensor:
        """Normalise each slot's `product` weights, and subtract `implied`. A slot without a match gives 0."""
        product, implied = (each.view(-1, self.slot_count) for each in (product, implied))
        totals = product.sum(0)
        return torch.where(totals > 0, product * implied.sum(0) / totals - implied, 0).flatten()

    def _repeat_for_slots(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values.repeat(1 if self.has_slot_rewards else self.slot_count))

    def _replace_weights(self, evidence: Evidence, weights: Tensor, supported: Tensor) -> Evidence:
        unlogged = 1 - supported.flatten()
        return evidence._replace(
            weights=weights.flatten(), unlogged=unlogged, direct_unlogged=unlogged * evidence.direct
        )

    def _compute_blocked_mass(self, target: Target) -> Tensor:
        """Return each slot's mean mass on actions that a logger of rankings had already placed in an earlier slot."""
        actions, mass = (each.reshape(*self.actions.shape, -1) for each in (target.actions, target.mass))
        blocked = torch.zeros(self.slot_count, dtype=torch.float64)
        for slot in range(1, self.slot_count) if self.is_conditional else ():
            is_placed = (actions[:, slot, :, None] == self.actions[:, None, :slot]).any(2)
            blocked[slot] = (mass[:, slot] * is_placed).sum(1).mean()
        return blocked

    def _estimate_coupling(self, excess: Tensor, target: Target) -> float:
        """Return the relative error of the pseudo-inverse weights on a reward that counts the target's actions.

        It is Σ_{j≠k} E[(w_j - 1)·m_k] / Σ_k E[(w_k - 1)·m_k], where m is the target's probability of the logged action.
        That is 0 if the logger fills the slots independently, which is assumed unless the log contradicts it.
        """
        excess = excess.clamp_max(len(excess) ** 0.5)
        matches = torch.tensor(target.at_logged).view_as(excess)
        matches -= matches.mean(0)
        own = (excess * matches).sum(1)
        cross = excess.sum(1) * matches.sum(1) - own
        coupling = float(cross.mean() / own.mean().clamp_min(1e-12))
        is_significant = cross.mean().abs() > 4 * cross.std() / len(cross) ** 0.5
        return coupling if is_significant and abs(coupling) > MIN_COUPLING and own.mean() > 1e-3 else 0.0

    def _add_regression_error(
        self, evidence: Evidence, design: np.ndarray, scale: float
    ) -> tuple[Evidence, Tensor, float]:
        """Return the evidence for weights 1 + `scale`·(w - 1), their balanced form, and the interactions' effect."""
        regression, residuals, supported = self.model.regression, evidence.residuals, 1 - evidence.unlogged
        weights = evidence.weights.clamp_max(len(self.log) ** 0.5)
        weights = weights * evidence.average(supported) / max(evidence.average(weights), 1e-300)
        weights = supported + scale * (weights - supported)
        shares = torch.stack([supported, weights]) * evidence.relative_weights / len(self.log)
        expected, logged = shares.view(2, len(design), -1).sum(2).numpy()
        imbalance = expected @ design - logged @ regression.design
        change = self._repeat_for_slots(regression.compute_weights(imbalance))
        interactions = slice(self.model.control_count, None)
        # The weights must stay non-negative, so the residuals are scaled instead and `direct` takes the remainder.
        direct = evidence.direct - (scale - 1) * residuals
        adjustment = change * residuals
        evidence = evidence._replace(
            predicted=evidence.rewards - scale * residuals,
            reward_model_std=scale * evidence.reward_model_std,
            direct=direct,
            direct_unlogged=evidence.unlogged * direct,
            score_adjustment=adjustment
            + (0 if evidence.score_adjustment is None else evidence.score_adjustment),
        )
        if not self.has_slot_rewards:
            # A slate has one reward, so the forecast variance is that of the slate's own weight.
            forecast = evidence.weights.clamp_max(len(self.log) ** 0.5).square() @ evidence.residual_variances
            variance = weights.view(len(design), -1).sum(1).square() @ evidence.noise[:: self.slot_count]
            evidence = evidence._replace(
                noise=evidence.noise * variance / forecast.clamp_min(1e-300) if forecast else evidence.noise
            )
        return (
            evidence,
            weights + change,
            float(imbalance[interactions] @ regression.coefficients[interactions]),
        )

    def _shift_model(self, product: Evidence, simple: Evidence) -> Evidence:
        """Where few slates match the target, the value falls back on the model. Correct that by the slots' weights."""
        shift = compute_point_estimate(simple).value - product.average(product.direct)
        return product._replace(
            predicted=product.predicted + shift,
            direct=product.direct + shift,
            direct_unlogged=product.direct_unlogged + shift * product.unlogged,
            # One reward counts once, although it is in every slot's row.
            noise=product.noise * (1 if self.has_slot_rewards else self.slot_count),
        )
