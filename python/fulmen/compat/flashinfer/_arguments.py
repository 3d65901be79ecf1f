"""Checks of single arguments, and the options that a plan stores."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fulmen._numbers import to_float, to_integer

DataType: TypeAlias = str | torch.dtype
Scale: TypeAlias = float | Tensor | None
PagedCache: TypeAlias = Tensor | tuple[Tensor, Tensor]

EIGHT_BIT = (torch.float8_e4m3fn, torch.float8_e5m2)
_TYPES = (torch.float16, torch.bfloat16, torch.float32, *EIGHT_BIT)
_POSITIONS = ("NONE", "ROPE_LLAMA", "ALIBI")


@dataclass(frozen=True)
class Shapes:
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    q_dtype: torch.dtype
    kv_dtype: torch.dtype
    out_dtype: torch.dtype


@dataclass(frozen=True)
class Scoring:
    """None is the same as off, or as the default."""

    left: int | None = None
    right: int | None = None
    positions: str = "NONE"
    softcap: float | None = None
    scale: float | None = None
    rope_scale: float = 1.0
    rope_theta: float = 1e4


def shapes_of(
    heads: int,
    kv_heads: int,
    qk_dim: int,
    v_dim: int | None,
    q_data_type: DataType,
    kv_data_type: DataType | None,
    o_data_type: DataType | None,
) -> Shapes:
    heads, kv_heads = positive("num_qo_heads", heads), positive("num_kv_heads", kv_heads)
    if heads % kv_heads != 0:
        raise ValueError(
            f"flashinfer: num_qo_heads is {heads}, which is not a multiple of num_kv_heads, "
            f"{kv_heads}."
        )
    q_dtype = _dtype_of("q_data_type", q_data_type)
    return Shapes(
        heads,
        kv_heads,
        positive("head_dim", qk_dim),
        positive("head_dim_vo", qk_dim if v_dim is None else v_dim),
        q_dtype,
        _dtype_of("kv_data_type", kv_data_type or q_dtype),
        _dtype_of("o_data_type", o_data_type or q_dtype),
    )


def scoring_of(
    window_right: int,
    pos_encoding_mode: str,
    window_left: int,
    logits_soft_cap: float | None,
    sm_scale: float | None,
    rope_scale: float | None,
    rope_theta: float | None,
) -> Scoring:
    """A negative side of the window is open."""
    if pos_encoding_mode not in _POSITIONS:
        raise ValueError(
            f"flashinfer: pos_encoding_mode must be one of {list(_POSITIONS)}, not "
            f"{pos_encoding_mode!r}."
        )
    softcap = 0.0 if logits_soft_cap is None else _float("logits_soft_cap", logits_soft_cap)
    return Scoring(
        side_of("window_left", window_left),
        side_of("window_right", window_right),
        pos_encoding_mode,
        softcap if softcap > 0 else None,
        None if sm_scale is None else _float("sm_scale", sm_scale),
        1.0 if rope_scale is None else positive_float("rope_scale", rope_scale),
        1e4 if rope_theta is None else positive_float("rope_theta", rope_theta),
    )


def side_of(name: str, distance: int) -> int | None:
    distance = to_integer(f"flashinfer: {name}", distance)
    return None if distance < 0 else distance


def is_batch_invariant(fixed_split_size: int | None, disable_split_kv: bool) -> bool:
    """Both are ways to ask for results that do not depend on the batch."""
    return disable_split_kv or (fixed_split_size is not None and fixed_split_size > 0)


def positive(name: str, value: int) -> int:
    value = to_integer(f"flashinfer: {name}", value)
    if value < 1:
        raise ValueError(f"flashinfer: {name} is {value}, but must be positive.")
    return value


def _float(name: str, value: Any) -> float:
    is_single = isinstance(value, Tensor) and value.numel() == 1
    number = float(value) if is_single else to_float(f"flashinfer: {name}", value)
    if not math.isfinite(number):
        raise ValueError(f"flashinfer: {name} is {number}, but must be finite.")
    return number


def positive_float(name: str, value: Any) -> float:
    number = _float(name, value)
    if number <= 0:
        raise ValueError(f"flashinfer: {name} is {number}, but must be positive.")
    return number


def product(**scales: Scale) -> float:
    """Of those that are given. Reading a tensor waits for its device."""
    return math.prod([_float(name, x) for name, x in scales.items() if x is not None], start=1.0)


def _dtype_of(name: str, given: DataType) -> torch.dtype:
    dtype = getattr(torch, given, None) if isinstance(given, str) else given
    if dtype == torch.uint8:
        raise NotImplementedError(f"flashinfer: {name} is uint8, but NVFP4 is not supported.")
    if not isinstance(dtype, torch.dtype) or dtype not in _TYPES:
        raise TypeError(f"flashinfer: {name} is {given!r}, but must be one of {list(_TYPES)}.")
    return dtype


def refuse(feature: str, **arguments: object) -> None:
    """Each argument is off if it is None, False or 0."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, (int, float)) and value == 0):
            raise NotImplementedError(f"flashinfer: {name} is set, but Fulmen has no {feature}.")


def refuse_multi_item(*arguments: object) -> None:
    names = "prefix_len_ptr", "token_pos_in_items_ptr", "token_pos_in_items_len", "max_item_len_ptr"
    refuse("multi-item scoring", **dict(zip(names, arguments, strict=True)))


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"flashinfer: {name} must be a tensor, not a {type(value).__name__}.")
    return value


def expect(
    name: str, value: Tensor, shape: tuple[int | None, ...], dtype: torch.dtype | None = None
) -> None:
    """None stands for any extent or type."""
    found = tensor(name, value).shape
    if len(found) != len(shape) or any(
        wanted is not None and wanted != extent for wanted, extent in zip(shape, found, strict=True)
    ):
        wanted = ", ".join(["any" if extent is None else str(extent) for extent in shape])
        raise ValueError(f"flashinfer: {name} is {list(found)}, but must be [{wanted}].")
    if dtype is not None and value.dtype != dtype:
        raise ValueError(f"flashinfer: {name} is {value.dtype}, but must be {dtype}.")


def check_layout(kv_layout: str) -> None:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"flashinfer: kv_layout must be 'NHD' or 'HND', not {kv_layout!r}.")


def pools_of(cache: PagedCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Return views of k and v as (pages, page_size, kv_heads, dim)."""
    pools: Any = cache
    if isinstance(cache, Tensor) and cache.ndim in (4, 5):
        pools = cache.unbind(1)
    if not (
        isinstance(pools, (tuple, list))
        and len(pools) == 2
        and all(isinstance(x, Tensor) and x.ndim in (3, 4) for x in pools)
    ):
        raise ValueError(
            "flashinfer: paged_kv_cache must be one tensor of [pages, 2, ...] with 4 or 5 axes, or "
            "a pair of tensors with 3 or 4."
        )
    k, v = (
        x[:, None] if x.ndim == 3 else x.transpose(1, 2) if kv_layout == "HND" else x for x in pools
    )
    return k, v
