import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opecast import InputError
from opecast.data.tables import read_table
from opecast.data.tables.encoding import FeatureEncoder


def read_features(**columns):
    return read_table(pd.DataFrame(columns)).features(list(columns))


def encode_features(frame):
    return FeatureEncoder.fit([frame]).transform(frame)


def test_a_worked_example():
    frame = read_features(x=[1.0, 3.0, np.nan], town=["b", None, "A"])
    assert encode_features(frame).tolist() == [[-1, 0, 0, 1, 0], [1, 0, 0, 0, 1], [0, 1, 1, 0, 0]]


def test_a_saved_encoder_handles_new_rows():
    spec = json.dumps(
        FeatureEncoder.fit([read_features(x=[1.0, 3.0], town=["a", "b"])]).to_spec(), allow_nan=False
    )
    encoder = FeatureEncoder.from_spec(json.loads(spec))
    assert encoder.transform(read_features(TOWN=["B ", "new"], x=[4.0, None])).tolist() == [
        [2, 0, 1],
        [0, 0, 0],
    ]
    with pytest.raises(InputError, match="'town' is missing"):
        encoder.transform(read_features(x=[1.0]))
    with pytest.raises(InputError, match="'x' holds text"):
        encoder.transform(read_features(x=["low"], town=["a"]))


def test_a_few_new_rows_are_read_as_the_fitted_ones_were():
    encoder = FeatureEncoder.fit([read_features(sex=["M", "F"], smokes=["Y", "N"])])
    assert encoder.transform(read_features(sex=["F"], smokes=["N"])).tolist() == [[1, 0, -1]]


def test_several_frames_share_one_encoding():
    first, second = read_features(size=[1, 2]), read_features(size=["2", "large"])
    encoder = FeatureEncoder.fit([first, second])
    assert encoder.transform(first).tolist() == [[1, 0, 0], [0, 1, 0]]
    assert encoder.transform(second).tolist() == [[0, 1, 0], [0, 0, 1]]


def test_one_extreme_value_does_not_flatten_the_rest():
    encoded = encode_features(read_features(x=[*np.random.default_rng(0).normal(size=999), 1e30]))[:, 0]
    assert encoded[:-1].std() == pytest.approx(1, abs=0.05)
    assert encoded[:-1].max() < encoded[-1] < 20


@given(st.integers(0, 1000), st.floats(1e-6, 1e6), st.floats(-1e3, 1e3))
def test_row_order_and_units_do_not_change_the_encoding(seed, scale, shift):
    random = np.random.default_rng(seed)
    x, town, order = random.lognormal(size=200), random.choice(["a", "b", "c"], 200), random.permutation(200)
    encoded = encode_features(read_features(x=x, town=town))
    np.testing.assert_array_equal(
        encode_features(read_features(x=x[order], town=town[order])), encoded[order]
    )
    np.testing.assert_allclose(
        encode_features(read_features(x=(x + shift) * scale, town=town)), encoded, atol=1e-5
    )
