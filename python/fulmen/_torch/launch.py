"""Allocates each pass's results and runs it. Autograd and tracing see nothing of this."""

import warnings
from typing import Any

import torch
from torch import Tensor

from fulmen import _core
from fulmen._types import Band, Indices

Outputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]
"""out, lse, row_max and row_sum."""

Gradients = tuple[Tensor, Tensor, Tensor]


def needs_gradient(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (q.requires_grad or k.requires_grad or v.requires_grad) and torch.is_grad_enabled()


def new_outputs(q: Tensor, v: Tensor, with_lse: bool, with_statistics: bool) -> Outputs:
    batch, queries, heads, _ = q.shape
    out = q.new_empty(batch, queries, heads, v.shape[3])
    lse = row_max = row_sum = None
    if with_lse:
        lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    if with_statistics:
        row_max = q.new_empty(batch, heads, queries, dtype=torch.float32)
        row_sum = torch.empty_like(row_max)
    return out, lse, row_max, row_sum


def new_gradients(q: Tensor, k: Tensor, v: Tensor) -> Gradients:
    """Each keeps its input's order of axes, which spares autograd a copy, if dim is the last."""
    dq, dk, dv = (
        torch.empty_like(x) if x.stride(3) == 1 else x.new_empty(x.shape) for x in (q, k, v)
    )
    return dq, dk, dv


def _workspace(q: Tensor, words: int) -> Tensor:
    return q.new_empty(words, dtype=torch.float32)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
    status: Tensor | None,
    with_lse: bool,
    with_statistics: bool,
) -> Outputs:
    outputs = new_outputs(q, v, with_lse, with_statistics)
    threads = torch.get_num_threads()
    _core.run((q, k, v, *outputs), indices, band, scale, deterministic, threads, status, _workspace)
    return outputs


def backward(
    dout: Tensor,
    dlse: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    row_max: Tensor,
    row_sum: Tensor,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
) -> Gradients:
    gradients = new_gradients(q, k, v)
    operands = (q, k, v, out, None, row_max, row_sum, dout, dlse, *gradients)
    threads = torch.get_num_threads()
    in_order = deterministic or torch.are_deterministic_algorithms_enabled()
    try:
        _core.run(operands, indices, band, scale, in_order, threads, None, _workspace)
    except NotImplementedError as refusal:
        if not in_order or _is_strict(deterministic):
            raise
        _core.run(operands, indices, band, scale, False, threads, None, _workspace)
        warnings.warn(f"{refusal} It ran anyway, since warn_only is set.", stacklevel=2)
    return gradients


def _is_strict(deterministic: bool) -> bool:
    """Whether gradients that may not repeat are an error."""
    return deterministic or (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    band: Band,
    scale: float | None,
    deterministic: bool,
    return_lse: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    if q.is_meta:
        raise ValueError("explain: q is a meta tensor, but the answer depends on a real device.")
    out, lse, row_max, row_sum = new_outputs(q, v, return_lse, True)
    statistics = (row_max, row_sum) if needs_gradient(q, k, v) else (None, None)
    options = (indices, band, scale, _is_strict(deterministic), torch.get_num_threads())
    gradients = new_gradients(q, k, v)
    return (
        _core.describe((q, k, v, out, lse, *statistics), *options),
        _core.describe((q, k, v, out, None, row_max, row_sum, out, lse, *gradients), *options),
    )
