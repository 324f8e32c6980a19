"""Range checks of the discount and horizon. This module does not import torch."""

from typing import Any

from opecast.utilities.validation import check_integer, check_number

MAX_HORIZON = 10**9


def check_return_settings(discount: Any, horizon: Any) -> None:
    if discount is not None:
        check_number("discount", discount, 0, 1)
    if horizon is not None:
        check_integer("horizon", horizon, 1, MAX_HORIZON)
