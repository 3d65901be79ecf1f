"""The two passes as PyTorch operators, for everything that traces or intercepts, and autograd."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from fulmen._torch import launch
from fulmen._torch.tracing import needs_dispatcher
from fulmen._types import Band, Indices

_PROBLEM = (
    "Tensor? q_offsets, Tensor? k_offsets, Tensor? q_lengths, Tensor? k_lengths, "
    "Tensor? key_ranges, SymInt[] band, float? scale, bool deterministic"
)
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

library = torch.library.Library("fulmen", "DEF")
# An operator with a gradient may not change its arguments, so this one returns a fresh status word.
# Results that were not asked for are empty.
library.define(
    f"attention(Tensor q, Tensor k, Tensor v, {_PROBLEM}, "
    "bool with_lse, bool with_statistics, bool with_status) "
    "-> (Tensor out, Tensor lse, Tensor row_max, Tensor row_sum, Tensor status)",
    tags=_TAGS,
)
library.define(
    "attention_backward(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, "
    f"Tensor row_max, Tensor row_sum, {_PROBLEM}) -> (Tensor dq, Tensor dk, Tensor dv)",
    tags=_TAGS,
)
attention = torch.ops.fulmen.attention.default
attention_backward = torch.ops.fulmen.attention_backward.default


def _results(q: Tensor, outputs: launch.Outputs, status: Tensor) -> tuple[Tensor, ...]:
    return (*(q.new_empty(0, dtype=torch.float32) if x is None else x for x in outputs), status)


def _forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    *indices, band, scale, deterministic, with_lse, with_statistics, with_status = options
    status = q.new_zeros(int(with_status), dtype=torch.int32)
    word = status if with_status else None
    outputs = launch.forward(
        q, k, v, tuple(indices), band, scale, deterministic, word, with_lse, with_statistics
    )
    return _results(q, outputs, status)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    *_, with_lse, with_statistics, with_status = options
    status = q.new_empty(int(with_status), dtype=torch.int32)
    return _results(q, launch.new_outputs(q, v, with_lse, with_statistics), status)


def _backward(*arguments: Any) -> launch.Gradients:
    dout, dlse, q, k, v, out, row_max, row_sum, *indices, band, scale, deterministic = arguments
    return launch.backward(
        dout, dlse, q, k, v, out, row_max, row_sum, tuple(indices), band, scale, deterministic
    )


def _fake_backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> launch.Gradients:
    return launch.new_gradients(q, k, v)


def _save(
    ctx: Any, tensors: tuple[Tensor | None, ...], options: tuple[Band, float | None, bool]
) -> None:
    """`tensors` is q, k, v, out, row_max, row_sum and the indices."""
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    ctx.options = options


def _is_batched(gradient: Tensor | None) -> bool:
    return gradient is not None and is_legacy_batchedtensor(gradient)


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> launch.Gradients:
    saved = ctx.saved_tensors
    q, k, v, out = saved[:4]
    if dout is None:
        dout = out.new_zeros(out.shape)
    # With gradients on, only the operator leaves a node that refuses a second derivative.
    indirect = torch.is_grad_enabled() or needs_dispatcher(dout, out, q if dlse is None else dlse)
    # Only it takes the gradients of autograd.grad(is_grads_batched=True), which hide their memory.
    indirect = indirect or _is_batched(dout) or _is_batched(dlse)
    run = attention_backward if indirect or needs_dispatcher(q, k, v) else _backward
    gradients: launch.Gradients = run(dout, dlse, *saved, *ctx.options)
    return gradients


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, *indices, band, scale, deterministic, ctx.with_lse, ctx.with_statistics, _ = inputs
    out, lse, row_max, row_sum, _ = output
    ctx.mark_non_differentiable(row_max, row_sum, *(() if ctx.with_lse else (lse,)))
    _save(ctx, (q, k, v, out, row_max, row_sum, *indices), (band, scale, deterministic))


def _operator_gradients(
    ctx: Any, dout: Tensor | None, dlse: Tensor | None, *unused: Tensor | None
) -> tuple[Tensor | None, ...]:
    if not ctx.with_statistics:
        raise RuntimeError(
            "attention: this call was traced without gradients, so it kept nothing for the "
            "backward pass. Trace it with inputs that require gradients."
        )
    gradients = _gradients(ctx, dout, dlse if ctx.with_lse else None)
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError("attention: double backward is not supported.")


library.impl("attention", _forward, "CompositeExplicitAutograd")
library.impl("attention_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake(attention, _fake_forward, lib=library)
torch.library.register_fake(attention_backward, _fake_backward, lib=library)
torch.library.register_autograd(
    attention, _operator_gradients, setup_context=_save_for_operator, lib=library
)
torch.library.register_autograd(attention_backward, _refuse_second_derivative, lib=library)


class Attention(torch.autograd.Function):
    """The same derivative for plain tensors, at a fraction of the operator's host time."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: tuple[Indices, Band, float | None, bool, Tensor | None, bool],
    ) -> tuple[Tensor, Tensor | None]:
        indices, band, scale, deterministic, _, _ = options
        out, lse, row_max, row_sum = launch.forward(q, k, v, *options, True)
        _save(ctx, (q, k, v, out, row_max, row_sum, *indices), (band, scale, deterministic))
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_gradients(ctx, dout, dlse), None)
