"""Importing this module registers Fulmen's PyTorch operators, as the first call on tensors does.

`attention` is the operator to name in a policy for selective activation checkpointing. Its
arguments may change between releases, so call `fulmen.attention` instead.
"""

from fulmen._torch.ops import attention

__all__ = ["attention"]
