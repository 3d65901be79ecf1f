"""Fulmen as PyTorch's flash attention, under SDPA and varlen_attn. See docs/compatibility.md."""

import warnings

import torch
import torch.nn.attention

from fulmen.integrations import _aten

__all__ = ["activate", "register"]

_NAME = "fulmen"


def register() -> None:
    """Make "fulmen" a choice for `torch.nn.attention.activate_flash_attention_impl`."""
    torch.nn.attention.register_flash_attention_impl(_NAME, register_fn=_Override)


def activate() -> None:
    """Run PyTorch's flash attention operators on Fulmen, for CUDA and CPU tensors.

    It also turns off cuDNN's attention, which PyTorch would prefer on some GPUs.
    `torch.nn.attention.restore_flash_attention_impl()` undoes both.
    """
    register()
    torch.nn.attention.activate_flash_attention_impl(_NAME)


class _Override:
    """The handle that PyTorch keeps while Fulmen is active."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _aten.override(self._library)
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)

    def remove(self) -> None:
        self._library._destroy()
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)
