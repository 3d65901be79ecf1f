"""Checks of the arrays that options hold. The C ABI checks their extents."""

from typing import Any

from fulmen._framework import Framework
from fulmen._types import FLOATS, Array

INTEGERS = ("int32", "int64", "int16", "int8", "uint8")


def checked(framework: Framework, name: str, value: Any, q: Array, types: tuple[str, ...]) -> Array:
    framework.check(f"attention: {name}", value, q)
    found = framework.type_name(value.dtype)
    if found not in types:
        hint = " Pass a boolean array as `mask`." if found == "bool" and name == "bias" else ""
        raise TypeError(f"attention: {name} is {found}; it must be {one_of(types)}.{hint}")
    return value


def buffer(
    framework: Framework,
    name: str,
    given: Array,
    q: Array,
    types: tuple[str, ...],
    shape: tuple[int, ...],
    batched: bool,
) -> Array:
    """Return a caller's array for a result, with the batch axis that `shape` has."""
    checked(framework, name, given, q, types)
    expected = shape if batched else shape[1:]
    if tuple(given.shape) != expected:
        raise ValueError(f"attention: {name} is {list(given.shape)}, but must be {list(expected)}.")
    return given if batched else given[None]


def as_float32(framework: Framework, name: str, value: Any, q: Array) -> Array:
    """For small arrays, which are worth a copy."""
    array = checked(framework, name, value, q, (*FLOATS, "float64"))
    return framework.cast(array, framework.xp.float32)


def with_axes(name: str, array: Array, axes: tuple[str, ...], least: int = 0) -> Array:
    """Add the leading axes that broadcasting would."""
    if array.ndim == len(axes):
        return array
    if not least <= array.ndim < len(axes):
        raise ValueError(
            f"attention: {name} is {list(array.shape)}, but must broadcast to [{', '.join(axes)}]"
            f"{' and have its last axis' if least else ''}."
        )
    return array[(None,) * (len(axes) - array.ndim)]


def refuse_gradient(framework: Framework, name: str, array: Array, remedy: str) -> None:
    if framework.needs_gradient(array):
        raise NotImplementedError(
            f"attention: {name} requires a gradient, which is not supported. {remedy}"
        )


def one_of(names: tuple[str, ...]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} or {names[-1]}"
