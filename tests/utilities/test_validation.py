import math

import numpy as np
import pytest

from opecast import InputError
from opecast.utilities.validation import check_choice, check_integer, check_number


def test_bounds_are_inclusive():
    for value in (np.int64(0), 5):
        check_integer("count", value, 0, 5)
        check_number("rate", value, 0, 5)


@pytest.mark.parametrize("value", [0, 6, 2.0, "2", None])
def test_invalid_integer_is_named(value):
    with pytest.raises(InputError, match=f"count must be a whole number from 1 to 5, not {value!r}"):
        check_integer("count", value, maximum=5)


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "1"])
def test_invalid_number_is_named(value):
    with pytest.raises(InputError, match=f"rate must be above 0, not {value!r}"):
        check_number("rate", value, 0, exclude_minimum=True)


def test_invalid_choice_lists_choices():
    with pytest.raises(InputError, match="head is 'tree'; choose from network, trees"):
        check_choice("head", "tree", ["network", "trees"])
