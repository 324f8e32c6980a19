"""Simulated preference pairs with their own embeddings, for examples and tests."""

import numpy as np
import pandas as pd

TOPIC_COUNT, TRAIT_COUNT = 4, 6


def simulate_pairs(
    count: int, topics: tuple[int, ...] = (0, 1, 2, 3), noise: float = 0.0, seed: int = 0
) -> pd.DataFrame:
    """Each topic has its own components of the embedding, so a set is informative only about the topics that it covers.

    The first response wins with the Bradley-Terry probability. A share `noise` of the labels are random.
    """
    reward_weights = 1.5 * np.random.default_rng(0).choice([-1.0, 1.0], TOPIC_COUNT * TRAIT_COUNT)
    random = np.random.default_rng([seed, count])
    topic = random.choice(topics, count)
    scales = np.where(np.arange(TOPIC_COUNT * TRAIT_COUNT) // TRAIT_COUNT == topic[:, None], 1.0, 0.1)
    vectors = (random.normal(size=(2, count, TOPIC_COUNT * TRAIT_COUNT)) * scales).round(4)
    probability = 1 / (1 + np.exp((vectors[1] - vectors[0]) @ reward_weights))
    probability[random.random(count) < noise] = 0.5
    return pd.DataFrame(
        {
            "prompt": [f"Question {seed}-{row} on topic {each}" for row, each in enumerate(topic)],
            "output_1_embedding": vectors[0].tolist(),
            "output_2_embedding": vectors[1].tolist(),
            "preference": np.where(random.random(count) < probability, 1, 2),
        }
    )
