"""The functions, and the private ones as operators too.

Only the shim defines the operators, so that fulmen.compat.flash_attn can run beside the original.
"""

from collections.abc import Callable
from typing import Any

import torch

from fulmen.compat.flash_attn import *
from fulmen.compat.flash_attn.flash_attn_interface import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
)


def _operator(function: Callable[..., Any], *written: str) -> Any:
    name = function.__name__
    torch.library.custom_op(f"flash_attn::{name}", function, mutates_args=written).register_fake(
        function
    )
    return getattr(torch.ops.flash_attn, name)


_wrapped_flash_attn_forward = _operator(_flash_attn_forward)
_wrapped_flash_attn_varlen_forward = _operator(_flash_attn_varlen_forward)
_wrapped_flash_attn_backward = _operator(_flash_attn_backward, "dq", "dk", "dv")
_wrapped_flash_attn_varlen_backward = _operator(_flash_attn_varlen_backward, "dq", "dk", "dv")
