"""Attention over a sequence whose tokens are spread over the ranks of `torch.distributed`."""

from fulmen.distributed._attention import attention
from fulmen.distributed._sharding import Sharding

__all__ = ["Sharding", "attention"]
