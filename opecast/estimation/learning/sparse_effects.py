"""Effects that depend on a few terms, as a sum of single effects (Wang, Sarkar, Carbonetto and Stephens 2020).

Each single effect is one unknown term of the dictionary, and is averaged over its posterior. A term therefore enters
as far as its evidence outweighs the size of the search, and no rows are spent on validation. Between passes, the
dictionary gains the products that best explain the residuals.
"""

import numpy as np
from scipy.special import logsumexp

from opecast.estimation.learning.residuals import (
    EFFECT_SCALES,
    Residuals,
    build_centred_model,
    centre_values,
    compute_posterior,
)
from opecast.estimation.learning.terms import (
    COLUMN,
    MAX_FACTORS,
    OFFSET,
    THRESHOLD,
    Dictionary,
    TermModel,
    build_terms,
    evaluate_terms,
)

MAX_EFFECTS = 24
PASS_COUNT, GROWTH_COUNT = 5, 3
MAX_PARENTS, PRODUCTS_PER_SEARCH = 8, 40
# Limits the multiplications in the search over all pairs of columns.
MAX_PAIR_WORK = 2e9
# The prior mass of the products in one search, relative to that of the dictionary.
PRODUCT_PRIOR = 0.5
MIN_PROBABILITY = 1e-3
# A term that is nearly constant in the training rows is magnified no further than by this standard deviation.
MIN_SCALE = 0.25
# An effect is strong above this squared z-score. It then locates its thresholds more finely than the dictionary.
MIN_STRENGTH = 30
RANK_SHIFTS = np.outer([-1, 1], [0.004, 0.01, 0.02, 0.035]).ravel()
VARIANCES = np.square(EFFECT_SCALES, dtype=np.float32)[:, None, None]


def fit_sparse_effects(residuals: Residuals, dictionary: Dictionary, inputs: np.ndarray) -> TermModel:
    return _SingleEffects(residuals, dictionary, inputs).fit()


class _SingleEffects:
    def __init__(self, residuals: Residuals, dictionary: Dictionary, inputs: np.ndarray) -> None:
        self.residuals, self.dictionary, self.inputs = residuals, dictionary, inputs
        self.errors, self.information = residuals.rewards.copy(), np.square(residuals.actions)
        self.terms, self.log_priors = dictionary.terms[:0], np.empty(0)
        self.means, self.scales = np.empty((2, 0))
        self.values, self.squares = np.empty((2, 0, len(self.errors)), np.float32)
        # Each effect's term indices, their (terms, contrasts) coefficients, and its fitted values.
        self.effects: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._add_terms(dictionary.terms, np.log(dictionary.priors))

    def fit(self) -> TermModel:
        for index in range(PASS_COUNT if len(self.terms) else 0):
            if index == 1:
                self._add_pairs()
            if 1 <= index <= GROWTH_COUNT:
                self._add_children()
            if index >= 2:
                self._add_variants()
            self._update_effects(MAX_EFFECTS * min(index + 1, GROWTH_COUNT) // GROWTH_COUNT)
        coefficients = self._sum_coefficients()
        used = coefficients.any(1)
        scaled = coefficients[used] / self.scales[used, None] @ self.residuals.contrasts
        return build_centred_model(self.terms[used], self.means[used], scaled)

    def _sum_coefficients(self) -> np.ndarray:
        total = np.zeros((len(self.terms), len(self.information)))
        for indices, coefficients, _ in self.effects:
            total[indices] += coefficients
        return total

    def _add_terms(self, terms: np.ndarray, log_priors: np.ndarray) -> None:
        known = {term.tobytes() for term in self.terms}
        is_new = np.array([term.tobytes() not in known for term in terms], bool)
        terms, log_priors = terms[is_new], log_priors[is_new]
        values = evaluate_terms(terms, self.inputs)
        means, scales = centre_values(values, self.residuals)
        scales = scales.clip(MIN_SCALE)
        values /= scales[:, None]
        self.terms, self.log_priors = (
            np.concatenate([self.terms, terms]),
            np.append(self.log_priors, log_priors),
        )
        self.means, self.scales = np.append(self.means, means), np.append(self.scales, scales)
        self.values, self.squares = (
            np.vstack([self.values, values]),
            np.vstack([self.squares, np.square(values)]),
        )

    def _update_effects(self, max_count: int) -> None:
        """Refit each effect to the others' residuals, and add effects while the last one has evidence."""
        actions, precisions = self.residuals.actions, self.squares @ self.information.T
        # A term's noise is that of its own rows, so that a few outliers are not taken for an effect.
        noise = self.information.sum(0) * np.square(self.errors)
        typical = max(float(noise.sum() / (self.information.sum() or 1)), 1e-6)
        robust = np.maximum(self.squares @ noise / precisions.sum(1).clip(1e-9), typical)[:, None]
        previous, self.effects = self.effects, []
        for index in range(max_count):
            if index < len(previous):
                self.errors += previous[index][2]
            gradients = self.values @ (actions * self.errors).T
            # That noise includes the term's own effect, so it would rank the strong terms wrongly.
            is_strong = (np.square(gradients) / (robust * precisions).clip(1e-9)).max(1) > MIN_STRENGTH
            dispersions = np.where(is_strong[:, None], typical, robust)
            means, log_factors = compute_posterior(
                gradients / dispersions, precisions / dispersions, VARIANCES
            )
            log_weights = log_factors.sum(2) + self.log_priors - np.log(len(VARIANCES))
            evidence = logsumexp(log_weights)
            # The effect is absent with prior odds of 1.
            weights = np.exp(log_weights - np.logaddexp(evidence, 0)).astype(np.float32)
            indices = np.flatnonzero(weights.sum(0) > MIN_PROBABILITY)
            coefficients = (weights[:, indices, None] * means[:, indices]).sum(0)
            fitted = (coefficients.T @ self.values[indices] * actions).sum(0)
            # The contrasts are treated as uncorrelated, which can overshoot if the logger depends on the context.
            step = np.float32(np.clip(fitted @ self.errors / (fitted @ fitted or 1), 0, 1))
            self.effects.append((indices, step * coefficients, step * fitted))
            self.errors -= step * fitted
            if evidence < 0 and index + 1 >= len(previous):
                break

    def _add_pairs(self) -> None:
        """Search the products of two columns, which need not have an effect of their own."""
        main = np.flatnonzero(self.dictionary.is_main)
        if len(main) ** 2 * self.information.size <= MAX_PAIR_WORK:
            self._add_products(self.terms[main], np.full(len(main), 1 / len(main)), main)

    def _add_children(self) -> None:
        """Search the products of the strongest terms with the dictionary. A step also selects each of its sides."""
        strengths = np.square(self._sum_coefficients()).sum(1) * (self.terms[:, -1, COLUMN] < 0)
        strongest = np.argsort(-strengths)[: min(np.count_nonzero(strengths), MAX_PARENTS)]
        parents = []
        for term in self.terms[strongest]:
            last = np.count_nonzero(term[:, COLUMN] >= 0) - 1
            for offset in (term[last, OFFSET],) if np.isinf(term[last, THRESHOLD]) else (0, 1):
                parents.append(term.copy())
                parents[-1][last, OFFSET] = offset
        if parents:
            priors = np.full(len(parents), 1 / max(len(parents), MAX_PARENTS))
            self._add_products(np.stack(parents), priors, np.arange(len(self.dictionary.terms)))

    def _add_variants(self) -> None:
        """Vary each step of the strongest effects: move its threshold, select one of its sides, or remove it."""
        strongest = sorted(self.effects, key=lambda effect: -effect[2] @ effect[2])[:MAX_PARENTS]
        terms, log_priors = [], []
        for indices, coefficients, fitted in strongest:
            if fitted @ fitted < MIN_STRENGTH:
                break
            index, variants = indices[np.square(coefficients).sum(1).argmax()], []
            term = self.terms[index]
            for slot in np.flatnonzero(np.isfinite(term[:, THRESHOLD])):
                column, threshold, offset = term[slot]
                cells = np.sort(self.inputs[int(column)])
                ranks = np.searchsorted(cells, threshold) + (RANK_SHIFTS * len(cells)).astype(int)
                lower = np.unique(cells[ranks.clip(0, len(cells) - 1)])
                lower = lower[lower < cells[-1]]
                moved = ((lower + cells[np.searchsorted(cells, lower, "right")]) / 2).round(3)
                factors = [(column, each, offset) for each in moved] + [
                    (column, threshold, side) for side in (0, 1)
                ]
                others = [factor for factor in np.delete(term, slot, 0) if factor[COLUMN] >= 0]
                variants += [[*others[:slot], factor, *others[slot:]] for factor in factors] + [
                    others
                ] * bool(others)
            terms += variants
            log_priors += [self.log_priors[index] - np.log(len(variants) or 1) / 2] * len(variants)
        if terms:
            self._add_terms(build_terms(terms), np.array(log_priors))

    def _add_products(self, parents: np.ndarray, priors: np.ndarray, children: np.ndarray) -> None:
        values, shape = evaluate_terms(parents, self.inputs), (len(children), len(parents), -1)
        values /= values.std(1, keepdims=True).clip(MIN_SCALE)
        weighted = (values[:, None] * (self.residuals.actions * self.errors)).reshape(-1, len(self.errors))
        squared = (np.square(values)[:, None] * self.information).reshape(-1, len(self.errors))
        gradients = (self.values[children] @ weighted.T).reshape(shape)
        precisions = (self.squares[children] @ squared.T).reshape(shape)
        variance = max(float(np.square(self.errors).mean()), 1e-6)
        child_priors = self.dictionary.priors[children] / self.dictionary.priors[children].sum()
        log_priors = np.log(PRODUCT_PRIOR * np.outer(child_priors, priors))
        gains = compute_posterior(gradients / variance, precisions / variance, VARIANCES[2, 0, 0])[1].sum(2)
        best = np.argsort(-(gains + log_priors), axis=None)[:PRODUCTS_PER_SEARCH]
        child_indices, parent_indices = np.unravel_index(best, gains.shape)
        terms = parents[parent_indices]
        slots = np.count_nonzero(terms[:, :, COLUMN] >= 0, axis=1).clip(max=MAX_FACTORS - 1)
        terms[np.arange(len(terms)), slots] = self.terms[children[child_indices], 0]
        self._add_terms(terms, log_priors.ravel()[best])
