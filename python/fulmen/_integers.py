"""Lengths, offsets and ranges, as callers give them: in a list, an array or a tensor."""

import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from fulmen._framework import Framework, framework_of, is_compiling, is_jax_array, is_tensor
from fulmen._types import Array

if TYPE_CHECKING:
    import torch

IntegersLike: TypeAlias = Union[Sequence[Any], np.ndarray[Any, Any], "torch.Tensor"]


def check_integer_tensor(name: str, tensor: Array) -> None:
    torch = sys.modules["torch"]
    if tensor.dtype not in (torch.int32, torch.int64, torch.int16, torch.int8, torch.uint8):
        raise TypeError(f"{name} must hold integers, but is {tensor.dtype}.")


class Integers:
    """A private int32 copy of a caller's integers, sent to each device once."""

    __slots__ = ("_copies", "_values")

    def __init__(self, name: str, values: IntegersLike) -> None:
        given: Array = values
        if is_compiling():
            given = sys.modules["torch"].as_tensor(given)
        if is_tensor(given):
            check_integer_tensor(name, given)
            converted = framework_of(given).to_int32(given)
            self._values = given.clone() if converted is given else converted
        else:
            try:
                given = given if is_jax_array(given) else np.asarray(given)
            except ValueError:
                raise ValueError(f"{name} must have rows of one length.") from None
            if given.size == 0:
                given = given.astype(np.int32)
            if given.dtype.kind not in "iu":
                raise TypeError(f"{name} must hold integers, but is {given.dtype}.")
            self._values = framework_of(given).to_int32(given)
        self._copies: dict[Hashable, Array] = {}

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._values.shape)

    @property
    def values(self) -> Array:
        return self._values

    def read(self) -> np.ndarray[Any, Any]:
        """The values, even if that waits for a device."""
        return framework_of(self._values).to_host(self._values)

    def on_host(self) -> np.ndarray[Any, Any] | None:
        """The values, if they can be read without waiting for a device or disturbing a trace."""
        if is_compiling():
            return None
        values = self._values
        framework = framework_of(values)
        if framework.is_traced(values) or not getattr(values, "is_cpu", True):
            return None
        return framework.to_host(values)

    def beside(self, framework: Framework, like: Array) -> Array:
        return framework.place(self._values, like, self._copies)


def hold(name: str, values: Any, axes: tuple[int, ...] = (1,)) -> Array:
    """Return a tensor as it is, to be read at every call, and anything else as `Integers`."""
    held: Array = values
    if is_tensor(values):
        check_integer_tensor(name, values)
    else:
        held = Integers(name, values)
    if len(held.shape) not in axes:
        count = "one axis" if axes == (1,) else "one axis or two"
        raise ValueError(f"{name} must have {count}, but is {list(held.shape)}.")
    return held


def beside(held: Array | None, framework: Framework, like: Array) -> Array | None:
    """Return what `hold` did as int32 for a call on `like`."""
    if held is None:
        return None
    if isinstance(held, Integers):
        return held.beside(framework, like)
    return framework.to_int32(held if framework.xp is not np else np.asarray(held))
