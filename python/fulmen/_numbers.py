"""Options that are single numbers. An array in their place would need a wait for its device."""

from typing import Any

import numpy as np

_LEAST_FLOAT32 = 2.0**-149


def to_float(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    # torch.compile cannot ask a symbolic number for an attribute.
    if type(value) is not bool and (
        isinstance(value, (int, float, np.floating, np.integer))
        or (hasattr(value, "__float__") and not hasattr(value, "shape"))
    ):
        return float(value)
    raise TypeError(f"{name} must be a number, not a {type(value).__name__}.")


def to_nonzero_float32(name: str, value: Any) -> float:
    """For the fields of the C ABI in which 0 stands for something else."""
    number = to_float(name, value)
    if -_LEAST_FLOAT32 < number < _LEAST_FLOAT32:
        raise ValueError(f"{name} is {number}, but must not be 0 in float32.")
    return number


def is_integer(value: Any) -> bool:
    if isinstance(value, int):
        return not isinstance(value, bool)
    # A symbolic size, as torch.export makes them, has __index__ too.
    return isinstance(value, np.integer) or (
        hasattr(value, "__index__") and not hasattr(value, "shape")
    )


def to_integer(name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not a {type(value).__name__}.")
    integer: int = value if isinstance(value, int) or not hasattr(value, "dtype") else int(value)
    return integer
