"""Takes a call by the shortest route that autograd and tracing allow."""

from collections.abc import Sequence

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_gradtrackingtensor
from torch.autograd import forward_ad

from fulmen import _core
from fulmen._torch import autograd, launch, ops, schema
from fulmen._torch.autograd import DIFFERENTIABLE, TENSORS
from fulmen._torch.tracing import is_traced, needs_dispatcher
from fulmen._types import Array, Fields, Results, Wanted


def attention(fields: Fields, wanted: Wanted) -> Results:
    tensors, leaves = [], []
    for name, x in fields.items():
        if name in TENSORS:
            tensors.append(x)
            if name in DIFFERENTIABLE and x.requires_grad:
                leaves.append(name)
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    with_gradient = len(leaves) > 0 and is_grad_enabled()
    if needs_dispatcher(tensors):
        return _through_operator(fields, wanted, tensors, with_gradient)
    if with_gradient:
        results: Results = autograd.Attention.apply(  # type: ignore[no-untyped-call]
            (fields, wanted, leaves), *[fields[name] for name in leaves]
        )
        return results
    return launch.forward(fields, wanted, False)


def _through_operator(
    fields: Fields, wanted: Wanted, tensors: list[Tensor], with_gradient: bool
) -> Results:
    _check_devices(fields)
    if _are_functorch_transforms_active() and is_grad_enabled():
        _refuse_functional_gradients(tensors)
        # Under vmap, a tensor does not show whether it needs a gradient.
        with_gradient = True
    status = fields.get("status")
    out, lse, row_max, row_sum, weights, faults = ops.attention(
        *(fields["q"], fields["k"], fields["v"], wanted.lse, wanted.statistics, wanted.out_dtype),
        *(list(wanted.weights_shape), wanted.weights_dtype, with_gradient, status is not None),
        *schema.pack(fields),
    )
    if status is not None:
        status.bitwise_or_(faults.view(status.shape))
    return out, lse, row_max, row_sum, weights if len(wanted.weights_shape) > 0 else None


def attention_backward(fields: Fields, dtype: torch.dtype | None, terms: Sequence[str]) -> Fields:
    tensors = [x for x in fields.values() if isinstance(x, Tensor)]
    if forward_ad._current_level >= 0:
        _refuse_tangents(tensors)
    if needs_dispatcher(tensors) or launch.needs_gradient(*tensors):
        _check_devices(fields)
        return ops.call_backward(fields, dtype, terms)
    return launch.backward(fields, dtype, terms)


def build_tile_map(masks: Fields, q: Tensor, k: Tensor, v: Tensor) -> Array:
    _check_devices({"q": q, **masks})
    if is_traced(q) or needs_dispatcher([x for x in masks.values() if isinstance(x, Tensor)]):
        return ops.tile_map(q.shape, k.shape, v.shape, *schema.pack(masks))
    threads = torch.get_num_threads()
    return _core.build_tile_map(masks, q.shape, k.shape, v.shape, threads, launch.new_words)


def _check_devices(fields: Fields) -> None:
    """With one meta tensor among its arguments, an operator would compute nothing."""
    device = fields["q"].device
    for name, x in fields.items():
        if isinstance(x, Tensor) and x.device != device:
            raise ValueError(
                f"attention: {name} is on {x.device}, but q is on {device}; use one device."
            )


def _refuse_tangents(tensors: list[Tensor]) -> None:
    if any(
        x.is_floating_point() and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("attention: forward-mode derivatives are not supported.")


def _refuse_functional_gradients(tensors: list[Tensor]) -> None:
    if torch.compiler.is_dynamo_compiling():
        return
    if any(x.requires_grad and is_gradtrackingtensor(x) for x in tensors):
        raise NotImplementedError(
            "attention: torch.func.grad, vjp and jacrev are not supported; use torch.autograd.grad."
        )
