"""Write d3rlpy/: tiny models saved by the real package, and what it predicts for them.

Run it in an environment that has d3rlpy. The files here come from version 2.8.1.
"""

from pathlib import Path

import d3rlpy
import numpy as np
from d3rlpy import algos, preprocessing
from d3rlpy.models import VectorEncoderFactory

OUTPUT_DIRECTORY = Path(__file__).with_name("d3rlpy")


def create_actor_options(**options):
    return {
        "actor_encoder_factory": VectorEncoderFactory([8, 8], **options),
        "critic_encoder_factory": VectorEncoderFactory([2]),
    }


def create_encoder_options(**options):
    return {"encoder_factory": VectorEncoderFactory([8, 8], **options)}


standard, min_max = preprocessing.StandardObservationScaler, preprocessing.MinMaxObservationScaler
CONFIGS = {
    "cql": algos.CQLConfig(
        **create_actor_options(),
        observation_scaler=standard(),
        action_scaler=preprocessing.MinMaxActionScaler(),
    ),
    "iql": algos.IQLConfig(
        **create_actor_options(activation="swish", dropout_rate=0.1),
        value_encoder_factory=VectorEncoderFactory([2]),
        observation_scaler=min_max(),
    ),
    "td3_plus_bc": algos.TD3PlusBCConfig(
        **create_actor_options(use_batch_norm=True), observation_scaler=standard()
    ),
    "bc": algos.BCConfig(**create_encoder_options(activation="gelu"), observation_scaler=standard()),
    "discrete_cql": algos.DiscreteCQLConfig(**create_encoder_options(), observation_scaler=standard()),
}

d3rlpy.seed(0)
random = np.random.default_rng(0)
observations = (1000 + random.normal(size=(64, 3)) * [1, 10, 100]).astype(np.float32)
expected = {}
OUTPUT_DIRECTORY.mkdir(exist_ok=True)
for name, config in CONFIGS.items():
    actions = random.integers(3, size=64) if "discrete" in name else random.uniform(-2, 3, (64, 2))
    dataset = d3rlpy.dataset.MDPDataset(
        observations, actions, random.normal(size=64), np.arange(64) % 16 == 15
    )
    model = config.create()
    model.fit(dataset, 3, 3, show_progress=False, logger_adapter=d3rlpy.logging.NoopAdapterFactory())
    model.save(str(OUTPUT_DIRECTORY / f"{name}.d3"))
    expected |= {f"{name}/observations": observations, f"{name}/central": model.predict(observations)}
np.savez_compressed(OUTPUT_DIRECTORY / "expected.npz", **expected)
