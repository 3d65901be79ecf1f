"""The fields of a problem as the arguments of an operator.

Exported programs hold these arguments by position, so the three lists grow only at their ends.
Numbers travel in lists because an operator may have at most 64 arguments.
"""

from collections.abc import Sequence
from typing import Any

from fulmen._types import CACHE, MASKS, NEW_PARTS, SEQUENCES, Fields

TENSORS = (
    *SEQUENCES,
    *MASKS,
    *("tile_map", "alibi_slopes", "bias", "bias2", "relative_bias", "position_offsets", "sinks"),
    *("dropout_seed", "dropout_mask", "q_tail", "k_tail"),
    *("q_scales", "k_scales", "v_scales", "dout_scales"),
    *("recent_mask", *CACHE, *NEW_PARTS, "rotary_cos", "rotary_sin", "rotary_positions"),
    *("rotary_rates", "k_slot_scales", "v_slot_scales", "v_offsets", "out_offsets"),
)
_INTEGERS = (
    *("deterministic", "block_queries", "block_keys", "alibi", "relative_center"),
    *("origin_anchor", "origin_distance", "seed", "seed_offset", "format", "dout_format"),
    *("q_scale_block", "k_scale_block", "v_scale_block", "dout_scale_block"),
    *("cache_format", "cache_counting", "batch_invariant", "free_multiprocessors"),
    *("rotary_column", "rotary_interleaved", "rotary_same_position"),
    *("dropout_first_query", "dropout_first_key", "dropout_heads_before", "dropout_heads_after"),
    "out_tokens",  # Not a field of the core: the shape of an output with offsets of its own.
)
_NUMBERS = ("softcap", "bias_scale", "bias2_scale", "dropout", "out_scale", "tail_scale")

PROBLEM = "SymInt[] band, float? scale, SymInt[] integers, float[] numbers, " + ", ".join(
    f"Tensor? {name}=None" for name in TENSORS
)
"""The last arguments of each operator."""

FIRST_TENSOR = 4
"""Where TENSORS start among them."""


def _in_order(fields: Fields, names: tuple[str, ...], absent: Any) -> list[Any]:
    """Without those at the end that are absent."""
    count = len(names)
    while count > 0 and fields.get(names[count - 1]) is None:
        count -= 1
    return [fields.get(name, absent) for name in names[:count]]


def pack(fields: Fields) -> tuple[Any, ...]:
    return (
        list(fields.get("band") or ()),
        fields.get("scale"),
        _in_order(fields, _INTEGERS, 0),
        _in_order(fields, _NUMBERS, 0.0),
        *_in_order(fields, TENSORS, None),
    )


def unpack(fields: Fields, problem: Sequence[Any]) -> Fields:
    """Add to `fields`, and return them."""
    band, fields["scale"], integers, numbers, *tensors = problem
    if len(integers) > len(_INTEGERS) or len(numbers) > len(_NUMBERS):
        raise NotImplementedError("attention: this program needs a newer release of Fulmen.")
    if band:
        fields["band"] = band
    fields.update(zip(_INTEGERS, integers, strict=False))
    fields.update(zip(_NUMBERS, numbers, strict=False))
    for name, tensor in zip(TENSORS, tensors, strict=False):
        if tensor is not None:
            fields[name] = tensor
    return fields
