"""The forward pass into a caller's buffers, and the short way that a plan takes to it."""

from collections.abc import Hashable

import torch
from torch import Tensor, get_num_threads, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from fulmen import _core
from fulmen._torch import dispatch
from fulmen._torch.launch import report_writes
from fulmen._torch.memory import allocator_for, new_workspace
from fulmen._torch.tracing import PLAIN, is_traced, needs_dispatcher
from fulmen._types import Array, Fields, Wanted


def attention_with_buffers(fields: Fields, wanted: Wanted) -> tuple[Array, Array]:
    tensors = [x for x in fields.values() if isinstance(x, Tensor)]
    if not needs_dispatcher(tensors) and forward_ad._current_level < 0:
        return attend_into(fields, wanted.lse, wanted.out_dtype)
    given = fields.get("out"), fields.get("lse")
    inputs = {name: x for name, x in fields.items() if name not in ("out", "lse")}
    if "out_offsets" in fields:
        inputs["out_tokens"] = fields["out"].shape[1]
    made = dispatch.attention(inputs, wanted)
    for buffer, result in zip(given, made, strict=False):
        if buffer is not None:
            buffer.copy_(result)
    return made[0], made[1]


def signature_of(layer: Fields) -> Hashable:
    q = layer["q"]
    if is_traced(q) or _is_any_autocast_enabled() or forward_ad._current_level >= 0:
        return None
    records = is_grad_enabled()
    signature: list[Hashable] = [q.get_device()]
    for x in layer.values():
        if x is None or type(x) is int:
            signature.append(x)
        elif type(x) not in PLAIN or (records and x.requires_grad) or x.is_neg() or x.is_nested:
            return None
        else:
            signature += x.shape, x.dtype
    return tuple(signature)


def attend_into(
    fields: Fields, with_lse: bool, out_dtype: torch.dtype | None
) -> tuple[Array, Array]:
    out, lse = fields.get("out"), fields.get("lse")
    buffers = () if out is None and lse is None else ("out", "lse")
    q = fields["q"]
    if out is None:
        *outer, heads, _ = q.shape  # The batch axis may be left out.
        dim = fields["v"].shape[-1]
        strides = (outer[-1] * heads * dim, heads * dim, dim, 1)[2 - len(outer) :]
        out = fields["out"] = allocator_for(q)((*outer, heads, dim), strides, out_dtype or q.dtype)
    if with_lse and lse is None:
        *batch, queries, heads, _ = q.shape
        lse = fields["lse"] = q.new_empty(*batch, heads, queries, dtype=torch.float32)
    _core.run(fields, False, get_num_threads(), new_workspace)
    report_writes(fields, buffers)
    return out, lse
