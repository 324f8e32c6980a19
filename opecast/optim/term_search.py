"""A greedy search for a sparse sum of products of ramps, after MARS (Friedman 1991).

Each round multiplies some of the current terms by every ramp, scores those products on the residual through
histograms, and passes the best ones to exact stepwise selection.
"""

from itertools import chain
from typing import TypeAlias

import numpy as np

from opecast.optim.glm import Outcomes, WeightedDesign
from opecast.optim.ramps import LINEAR, RampDictionary
from opecast.optim.stepwise import select_stepwise

# Sorted indices into the dictionary, padded in front with the constant ramp 0.
Term: TypeAlias = tuple[int, ...]

ROUND_COUNT, PARENT_COUNT, CANDIDATE_COUNT, PARENTS_PER_GROUP = 12, 16, 48, 3
# A term must lower the deviance by TERM_PENALTY, plus FACTOR_PENALTY for each knot that was searched for.
TERM_PENALTY, FACTOR_PENALTY, CLASS_PENALTY = 2.0, 7.5, 2.5
# Selection sees residuals clipped at this many standard deviations, so that no term isolates an outlier.
MAX_RESIDUAL = 2.5
MAX_FORCED_TERMS = 16


class TermSearch:
    """Selects terms on `rows` of the dictionary's `inputs`. The last `action_size` columns describe the action."""

    def __init__(
        self,
        dictionary: RampDictionary,
        inputs: np.ndarray,
        rows: np.ndarray,
        action_size: int,
        shape: tuple[int, int],
        generator: np.random.Generator,
    ) -> None:
        self.dictionary, self.generator = dictionary, generator
        self.max_term_count, self.factor_count = shape
        self.inputs, self.bins = inputs[rows].T.copy(), dictionary.bins[rows].T
        context_size = inputs.shape[1] - action_size
        self.constant: Term = (0,) * self.factor_count
        effects = map(dictionary.get_main_effect, range(context_size, inputs.shape[1]))
        # An action's own effect is what the user asks about, so it is never selected away.
        ramps = chain(*effects) if action_size <= MAX_FORCED_TERMS else ()
        self.forced = [self.constant, *(_multiply(self.constant, ramp) for ramp in ramps)]
        self.ramp_penalties = FACTOR_PENALTY * np.select(
            [dictionary.ramps.columns >= context_size, dictionary.kinds == LINEAR], [0.25, 0.5], 1.0
        )
        self.ramp_penalties[0] = 0
        self._last_expanded: dict[Term, int] = {}

    def select_terms(self, outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray]:
        """Return the (terms, factors) ramp indices and their (outputs, terms) coefficients."""
        terms, candidates, predictor = list(self.forced), list[Term](), outcomes.predict_constant()
        features = self._evaluate(terms)
        penalty = TERM_PENALTY + CLASS_PENALTY * max(len(predictor) - 2, 0)
        row_count = None if outcomes.is_categorical else len(outcomes.weights)
        for round_index in range(ROUND_COUNT + 1):
            residuals, weights = outcomes.linearize(predictor)
            limit = MAX_RESIDUAL * np.sqrt(np.mean(residuals**2 * weights) / weights.clip(1e-12))
            clipped = residuals if outcomes.is_categorical else residuals.clip(-limit, limit)
            if round_index:
                parents = self._select_parents(terms, round_index)
                products = self._score_products(parents, clipped, weights)
                candidates = list(dict.fromkeys([*terms, *products, *self._list_neighbours(terms)]))[
                    len(terms) :
                ]
                features = np.vstack([features, self._evaluate(candidates)])
            design, pool = WeightedDesign(features, weights), terms + candidates
            penalties = penalty + self.ramp_penalties[np.array(pool)].sum(1)
            penalties[: len(self.forced)] = -1
            gram = design.append_responses(predictor + clipped)
            mask = select_stepwise(gram, penalties, len(terms), self.max_term_count, row_count)
            previous, terms = terms, [pool[index] for index in np.flatnonzero(mask)]
            coefficients, features = design.solve(predictor + residuals, mask), features[mask]
            predictor = coefficients @ features
            if (
                round_index > 1
                and terms == previous
                and self._last_expanded.keys() >= set(self._list_parents(terms))
            ):
                break
        return np.array(terms), coefficients

    def _evaluate(self, terms: list[Term]) -> np.ndarray:
        return self.dictionary.evaluate_terms(
            np.array(terms, int).reshape(-1, self.factor_count), self.inputs
        )

    def _list_parents(self, terms: list[Term]) -> list[Term]:
        """The terms that can take another factor, and every term without one of its factors."""
        return list(
            dict.fromkeys(_replace_factor(term, index, 0) for term in terms for index in range(len(term)))
        )

    def _select_parents(self, terms: list[Term], round_index: int) -> list[Term]:
        """The constant, then the parents that have waited longest. Main effects get the first round alone."""
        parents = self._list_parents(terms)[1:] if round_index > 1 else []
        keys = np.array([self._last_expanded.get(parent, -1) for parent in parents])
        order = np.argsort(keys + self.generator.random(len(keys)))[: PARENT_COUNT - 1]
        selected = [self.constant, *(parents[index] for index in order)]
        self._last_expanded |= dict.fromkeys(selected, round_index)
        return selected

    def _score_products(self, parents: list[Term], residuals: np.ndarray, weights: np.ndarray) -> list[Term]:
        """Return the products that explain most of the residual, given only their own parent."""
        dictionary, values = self.dictionary, self._evaluate(parents)
        per_row = values * weights * np.concatenate([values[None], residuals[:, None].repeat(len(values), 1)])
        per_row = np.ascontiguousarray(per_row.reshape(-1, len(weights)).T, np.float32)
        histograms, totals = self.bins @ per_row, per_row.sum(0).reshape(-1, len(parents))
        sums = (dictionary.bin_values @ histograms).reshape(-1, *totals.shape)
        means = sums[:, 0] / (totals[0] + 1e-9)
        spreads = dictionary.squared_bin_values @ histograms[:, : len(parents)] - means * sums[:, 0]
        scores = np.square(sums[:, 1:] - means[:, None] * totals[1:]).sum(1)
        scores /= spreads.clip(0) + weights.mean()
        # A step and its complement tie. The one with less mass also serves without its parent.
        scores *= 1 - 1e-3 * means
        starts = dictionary.group_starts
        ends, best = np.append(starts[1:], len(scores)), np.maximum.reduceat(scores, starts)
        best[best < np.sort(best)[:, -PARENTS_PER_GROUP:][:, :1]] = 0
        groups, indices = np.unravel_index(np.argsort(-best, None)[:CANDIDATE_COUNT], best.shape)
        return [
            _multiply(
                parents[index], int(starts[group] + scores[starts[group] : ends[group], index].argmax())
            )
            for group, index in zip(groups, indices, strict=True)
        ]

    def _list_neighbours(self, terms: list[Term]) -> list[Term]:
        """A sample of the terms with one factor dropped, or with one knot moved."""
        last = len(self.ramp_penalties) - 1
        moves = [
            (term, index, replacement)
            for term in terms
            for index, ramp in enumerate(term)
            if ramp
            for replacement in (0, 0, ramp - 1, min(ramp + 1, last))
        ]
        sample = self.generator.permutation(len(moves))[: CANDIDATE_COUNT // 2]
        return [_replace_factor(*moves[index]) for index in sample]


def _multiply(parent: Term, ramp: int) -> Term:
    return _replace_factor(parent, 0, ramp)


def _replace_factor(term: Term, index: int, ramp: int) -> Term:
    return tuple(sorted((*term[:index], ramp, *term[index + 1 :])))
