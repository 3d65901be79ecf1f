"""Whether PyTorch needs to see an operation, or Fulmen may go straight to a tensor's memory."""

from collections.abc import Sequence

from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

PLAIN = (Tensor, Parameter)


def is_traced(like: Tensor) -> bool:
    return (
        is_dynamo_compiling()
        or type(like) not in PLAIN
        or _len_torch_dispatch_stack() > 0
        or _are_functorch_transforms_active()
        or _is_tracing()
        or like.is_meta
    )


def needs_dispatcher(tensors: Sequence[Tensor]) -> bool:
    if is_traced(tensors[0]):
        return True
    # The memory of a lazily negated view holds the opposite of its values.
    for x in tensors:  # noqa: SIM110 (a generator would take twice as long)
        if type(x) not in PLAIN or x.is_neg():
            return True
    return False
