"""q, k and v that are more than plain arrays: pairs of column parts, and 8-bit codes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from fulmen._arrays import as_float32, checked, refuse_gradient, with_axes
from fulmen._framework import Framework, is_jax_array
from fulmen._numbers import to_float, to_integer
from fulmen._types import FLOATS, INT32_MAX, NEW_PARTS, PARTS, Array, Fields

_FORMATS = {"float8_e4m3fn": 8, "float8_e5m2": 9, "hifloat8": 10}  # The values of fulmen_dtype.
_EIGHT_BIT = ("float8_e4m3fn", "float8_e5m2")
_USE_BACKWARD = "Detach it. fulmen.attention_backward gives the gradients of the decoded values."


@dataclass(frozen=True, eq=False)
class Quantized:
    """An 8-bit q, k, v or dout, whose values are its codes times its scales.

    Args:
        codes: float8_e4m3fn or float8_e5m2, or uint8 with `format`. For q and k it may be a pair
            of column parts, which share the scales.
        scales: A number, or an array that broadcasts to (batch, heads). With `block` it broadcasts
            to (batch, heads, blocks). Packed sequences take the place of the batch.
        block: How many tokens share a scale, counted from the start of their sequence.
        format: What uint8 codes mean.
    """

    codes: Any
    scales: Any = None
    _: KW_ONLY
    block: int | None = None
    format: Literal["hifloat8", "float8_e4m3fn", "float8_e5m2"] | None = None


class SlotQuantized(Quantized):
    """For the front ends: a cache whose scales are (pages, page_size, kv_heads, groups)."""


WRAPPERS = (tuple, list, Quantized, SlotQuantized)

OF_A_LAYER = frozenset(
    (*PARTS, *NEW_PARTS, "q_scales", "k_scales", "v_scales", "sinks", "out", "lse")
) | {"k_slot_scales", "v_slot_scales"}
"""The tensors that come from the arguments of `Plan.run`."""


def first_array(q: Any) -> Any:
    codes = q.codes if isinstance(q, Quantized) else q
    return codes[0] if isinstance(codes, (tuple, list)) and len(codes) == 2 else codes


def unwrap(framework: Framework, q: Any, k: Any, v: Any) -> Fields:
    """Return the fields of q, k and v."""
    fields: Fields = {}
    like = first_array(q)
    types = {}
    for name, given in ("q", q), ("k", k), ("v", v):
        types.update(add_operand(framework, fields, name, given, like))
    _check_pairs(fields)
    if any(found != types["q"] for found in types.values()):
        raise TypeError(f"attention: q, k and v must have one type, but {_listed(types)}.")
    if types["q"] in _FORMATS:
        fields["format"] = _FORMATS[types["q"]]
    return fields


def unwrap_cached(framework: Framework, q: Any, k: Any, v: Any, new_k: Any, new_v: Any) -> Fields:
    """The same where k and v may have 8 bits under a wider q, as a cache may."""
    fields: Fields = {}
    like = first_array(q)
    types = {}
    for name, given in ("q", q), ("k", k), ("v", v), ("new_k", new_k), ("new_v", new_v):
        if name in NEW_PARTS and isinstance(given, Quantized) and given.scales is not None:
            raise ValueError(f"attention: {name} has scales, but takes those of the cache.")
        if given is not None or name not in NEW_PARTS:
            types.update(add_operand(framework, fields, name, given, like, as_given=True))
    _check_pairs(fields)
    is_narrower = types["k"] in _FORMATS and types["q"] not in _FORMATS
    for name, found in types.items():
        if found != types["k" if is_narrower and name[0] in "kv" else "q"]:
            raise TypeError(
                "attention: q, k, v and the new tokens must have one type, except that k and v "
                f"may share one of 8 bits, but {_listed(types)}."
            )
    if types["k"] in _FORMATS:
        fields["cache_format" if is_narrower else "format"] = _FORMATS[types["k"]]
    return fields


def _check_pairs(fields: Fields) -> None:
    if ("q_tail" in fields) != ("k_tail" in fields):
        raise ValueError("attention: q and k must both be pairs of column parts, or neither.")


def _listed(types: dict[str, str]) -> str:
    return ", ".join([f"{name} is {found}" for name, found in types.items()])


def add_dout(framework: Framework, fields: Fields, dout: Any) -> None:
    q = fields["q"]
    found = add_operand(framework, fields, "dout", dout, q)["dout"]
    if found in _FORMATS:
        fields["dout_format"] = _FORMATS[found]
    elif "format" not in fields and found == "float32":
        fields["dout"] = framework.cast(fields["dout"], q.dtype)


def add_operand(
    framework: Framework, fields: Fields, name: str, given: Any, like: Array, as_given: bool = False
) -> dict[str, str]:
    """Add its parts and scales. Return the names of the parts' types.

    A cache is taken `as_given`: a cast would copy it, and torch.compile cannot follow a write
    through a view of another type.
    """
    quantized = given if isinstance(given, Quantized) else None
    codes = given if quantized is None else quantized.codes
    parts = {name: codes}
    if isinstance(codes, (tuple, list)):
        if len(codes) != 2 or f"{name}_tail" not in PARTS + NEW_PARTS:
            raise TypeError(
                f"attention: {name} is a {type(codes).__name__} of {len(codes)}, but only q and k "
                "may come in column parts, and then in two."
            )
        parts = {name: codes[0], f"{name}_tail": codes[1]}

    stated = None if quantized is None else quantized.format
    if stated is not None and stated not in _FORMATS:
        raise ValueError(f"Quantized: format must be one of {list(_FORMATS)}, not {stated!r}.")
    allowed = FLOATS + _EIGHT_BIT if quantized is None else _EIGHT_BIT
    types = {}
    for part, array in parts.items():
        if isinstance(array, Quantized):
            raise TypeError(
                f"attention: the parts of {name} share their scales; pass Quantized((a, b), ...)."
            )
        array = checked(framework, part, array, like, ("uint8",) if stated else allowed)
        types[part] = stated or framework.type_name(array.dtype)
        if types[part] in _FORMATS:
            refuse_gradient(framework, f"{part}, of 8 bits,", array, _USE_BACKWARD)
            # In JAX, a view would drop a gradient without a word.
            keeps_type = (as_given and framework.xp is not np) or is_jax_array(like)
            fields[part] = array if keeps_type else array.view(framework.xp.uint8)
        else:
            fields[part] = array if as_given else framework.autocast(array)
            types[part] = framework.type_name(fields[part].dtype)
    if quantized is not None:
        _add_scales(framework, fields, name, quantized, like)
    return types


def _add_scales(
    framework: Framework, fields: Fields, name: str, quantized: Quantized, like: Array
) -> None:
    scales, field = quantized.scales, f"{name}_scales"
    if scales is None:
        if quantized.block is not None:
            raise ValueError(f"attention: {name} has a block of {quantized.block}, but no scales.")
        return
    if not hasattr(scales, "__len__"):
        number = to_float(f"attention: {field}", scales)
        scales = framework.full((), number, like, framework.xp.float32)
    scales = as_float32(framework, field, scales, like)
    refuse_gradient(framework, field, scales, _USE_BACKWARD)
    if isinstance(quantized, SlotQuantized):
        fields[f"{name}_slot_scales"] = scales
        return
    if quantized.block is None:
        fields[field] = with_axes(f"{field}, with no block,", scales, ("batch", "heads"))[..., None]
        return
    block = to_integer("Quantized: block", quantized.block)
    if not 1 <= block <= INT32_MAX:
        raise ValueError(f"Quantized: block is {block}, but must be from 1 to {INT32_MAX}.")
    fields[field] = with_axes(field, scales, ("batch", "heads", "blocks"), least=1)
    fields[f"{name}_scale_block"] = block
