"""Allocates each pass's results and runs it. Autograd and tracing record nothing of this."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fulmen import _core
from fulmen._torch.memory import new_workspace
from fulmen._types import PARTS, TERMS, Fields, Results, Wanted


def needs_gradient(*arrays: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in arrays
    )


def new_results(fields: Fields, wanted: Wanted, for_backward: bool) -> Results:
    q = fields["q"]
    batch, queries, heads, _ = q.shape
    with_lse, with_statistics, out_dtype, weights_shape, weights_dtype, placement = wanted
    tokens = fields.get("out_tokens", 0) if "out_offsets" in fields else queries
    if placement.new_out is not None:
        out = placement.new_out((batch, tokens, heads, fields["v"].shape[3]), out_dtype or q.dtype)
    elif out_dtype is None:
        out = q.new_empty(batch, tokens, heads, fields["v"].shape[3])
    else:
        out = q.new_empty(batch, tokens, heads, fields["v"].shape[3], dtype=out_dtype)
    lse = row_max = row_sum = weights = None
    if with_lse:
        lse = q.new_empty(batch, heads, queries, dtype=torch.float32)
    if with_statistics or for_backward:
        row_max = q.new_empty(batch, heads, queries, dtype=torch.float32)
        row_sum = torch.empty_like(row_max)
    if weights_shape:
        weights = q.new_empty(weights_shape, dtype=weights_dtype)
    return out, lse, row_max, row_sum, weights


def new_gradients(fields: Fields, dtype: torch.dtype | None, terms: Sequence[str]) -> Fields:
    """If `dtype` is None, each has its tensor's type or, for 8-bit tensors, that of out."""
    gradients = {}
    of_parts = fields["out"].dtype if dtype is None and fields.get("format") else dtype
    for name in PARTS:
        x = fields.get(name)
        if x is None:
            continue
        if "d" + name in fields:
            gradients["d" + name] = fields["d" + name]
        elif x.stride(3) == 1:
            # Keeping its input's order of axes spares autograd a copy.
            gradients["d" + name] = torch.empty_like(x, dtype=of_parts)
        else:
            gradients["d" + name] = x.new_empty(x.shape, dtype=of_parts)
    for name in terms:
        x = fields[name]
        gradients["d" + name] = x.new_empty(x.shape, dtype=None if name == "sinks" else dtype)
    return gradients


def new_words(like: Tensor, count: int) -> Tensor:
    return like.new_empty(count, dtype=torch.int32)


def report_writes(fields: Fields, buffers: Sequence[str] = ()) -> None:
    """Tells autograd that a pass has written to those of `buffers` that it had, and to a cache."""
    names = buffers if fields.get("new_k") is None else (*buffers, "k", "k_tail", "v")
    if names and (written := [x for name in names if (x := fields.get(name)) is not None]):
        increment_version(written)


def _with_results(fields: Fields, results: Results) -> Fields:
    call = fields.copy()
    call.pop("out_tokens", None)
    call["out"], call["lse"], call["row_max"], call["row_sum"], call["weights"] = results
    return call


def forward(fields: Fields, wanted: Wanted, for_backward: bool) -> Results:
    results = new_results(fields, wanted, for_backward)
    _core.run(_with_results(fields, results), False, torch.get_num_threads(), new_workspace)
    report_writes(fields)
    return results


def _with_gradients(fields: Fields, gradients: Fields) -> Fields:
    call = fields | gradients
    call["batch_invariant"] = None  # It speaks only of the forward pass.
    if torch.are_deterministic_algorithms_enabled():
        call["deterministic"] = 1
    return call


def backward(fields: Fields, dtype: torch.dtype | None, terms: Sequence[str]) -> Fields:
    gradients = new_gradients(fields, dtype, terms)
    _core.run(_with_gradients(fields, gradients), True, torch.get_num_threads(), new_workspace)
    report_writes(fields, ("dq", "dk", "dv"))
    return gradients


def forward_problem(fields: Fields, wanted: Wanted) -> Fields:
    """What the forward pass would be given."""
    return _with_results(fields, new_results(fields, wanted, needs_gradient(*fields.values())))


def backward_problem(fields: Fields, forward: Fields) -> Fields:
    """What autograd would give the backward pass, after that `forward_problem`."""
    q, out = fields["q"], forward["out"]
    rows = q.new_empty(q.shape[0], q.shape[2], q.shape[1], dtype=torch.float32)
    dout = out if "format" in fields or out.dtype == q.dtype else q.new_empty(out.shape)
    saved = {"out": out, "row_max": rows, "row_sum": rows, "dout": dout, "dlse": forward["lse"]}
    call = fields | saved
    terms = [name for name in TERMS if needs_gradient(fields.get(name))]
    return _with_gradients(call, new_gradients(call, None, terms))


def describe(fields: Fields, wanted: Wanted) -> tuple[dict[str, Any], dict[str, Any] | None]:
    if fields["q"].is_meta:
        raise ValueError("explain: q is a meta tensor, but the answer depends on a real device.")
    threads, forward = torch.get_num_threads(), forward_problem(fields, wanted)
    facts = _core.describe(forward, False, threads)
    if "cache_lengths" in fields:
        return facts, None
    return facts, _core.describe(backward_problem(fields, forward), True, threads)
