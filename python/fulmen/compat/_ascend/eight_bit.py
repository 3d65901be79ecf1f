"""8-bit tensors and their scales. Codes of type uint8 are HiFloat8."""

from typing import Any

import numpy as np

import fulmen
from fulmen._types import FLOATS, Array
from fulmen.compat._ascend.arguments import Shape, choice

_BLOCKS = (128, 256, 512)


def is_hifloat8(shape: Shape, x: Array) -> bool:
    return shape.framework.type_name(x.dtype) == "uint8"


def result_dtype(shape: Shape, out_dtype: Any) -> Any:
    """None stands for the type of the query."""
    if shape.framework.type_name(shape.q.dtype) in FLOATS:
        if out_dtype not in (None, 0):
            raise ValueError(f"out_dtype is {out_dtype}, but the query does not have 8 bits.")
        return None
    is_bf16 = out_dtype is not None and choice("out_dtype", out_dtype, 1) == 1
    return shape.framework.xp.bfloat16 if is_bf16 else shape.framework.xp.float16


def operand(shape: Shape, parts: list[Array], name: str, scales: Array | None, tokens: int) -> Any:
    """`tokens` are those of the longest sequence, and `name` is that of the scales."""
    codes = parts[0] if len(parts) == 1 else tuple(parts)
    if shape.framework.type_name(parts[0].dtype) in FLOATS:
        if scales is not None:
            raise ValueError(f"{name} is given, but its tensor does not have 8 bits.")
        return codes
    block = None
    if scales is not None:
        scales, block = _in_blocks(shape, name, scales, tokens)
    kind: Any = "hifloat8" if is_hifloat8(shape, parts[0]) else None
    return fulmen.Quantized(codes, scales, block=block, format=kind)


def decoded(shape: Shape, out: Array, scales: Array | None) -> Array:
    """The values of attention_in, as (batch, tokens, heads, dim)."""
    framework, xp = shape.framework, shape.framework.xp
    if is_hifloat8(shape, out):
        out = shape.beside(_hifloat8_values())[framework.cast(out, xp.int32)]
    elif framework.type_name(out.dtype) not in FLOATS:
        out = framework.cast(out, xp.float32)
    if scales is None:
        return out
    scales, block = _in_blocks(shape, "d_scale_o", scales, shape.queries)
    scales = xp.broadcast_to(scales, (shape.batch, shape.heads, scales.shape[2]))
    rows = np.zeros((2, out.shape[0] * out.shape[1]), np.int64)
    for n, (queries, _) in enumerate(shape.lengths):
        start = shape.q_offsets[n] if shape.is_packed else n * queries
        rows[:, start : start + queries] = [[n] * queries, np.arange(queries) // block]
    sequences, blocks = shape.beside(rows)
    return out * scales[sequences, :, blocks].reshape(*out.shape[:3], 1)


def _in_blocks(shape: Shape, name: str, scales: Array, tokens: int) -> tuple[Array, int]:
    shape.framework.check(name, scales, shape.like)
    if scales.ndim in (4, 5) and scales.shape[-1] == 1:
        for block in _BLOCKS:
            if -(-tokens // block) == scales.shape[-2]:
                return scales.reshape(scales.shape[0], -1, scales.shape[-2]), block
    raise ValueError(
        f"{name} is {list(scales.shape)}, but must be [batch, heads, blocks, 1], where the "
        f"{tokens} tokens fall into blocks of one of the sizes {_BLOCKS}."
    )


def _hifloat8_values() -> np.ndarray[Any, Any]:
    sizes = [0.0, *[2.0 ** (code - 23) for code in range(1, 8)], *[1 + n / 8 for n in range(8)]]
    for code in range(16, 128):
        width = code >> 5  # Of the exponent's magnitude, whose leading 1 is not stored.
        digits = min(3, 4 - width)
        exponent = 1 << width | code >> digits & (1 << width) - 1
        sign = -1 if code >> digits + width & 1 else 1
        sizes.append(2.0 ** (sign * exponent) * (1 + code % 2**digits / 2**digits))
    sizes[0x6F] = np.inf
    return np.array([*sizes, np.nan, *[-size for size in sizes[1:]]], np.float32)
