"""Whether PyTorch needs to see an operation, or Fulmen may go straight to a tensor's memory."""

from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling


def is_traced(like: Tensor) -> bool:
    return (
        is_dynamo_compiling()
        or type(like) is not Tensor
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or like.is_meta
    )


def needs_dispatcher(q: Tensor, k: Tensor, v: Tensor) -> bool:
    # The memory of a lazily negated view holds the opposite of its values.
    return (
        is_traced(q) or not type(k) is type(v) is Tensor or q.is_neg() or k.is_neg() or v.is_neg()
    )
