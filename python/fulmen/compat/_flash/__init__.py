"""What flash-attn 2, FlashAttention-3 and PyTorch's flash operators share."""

from fulmen.compat._flash.call import Call
from fulmen.compat._flash.packed import unpack
from fulmen.compat._flash.passes import attend, attend_with_weights, backward

__all__ = ["Call", "attend", "attend_with_weights", "backward", "unpack"]
