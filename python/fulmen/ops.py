"""Importing this module registers Fulmen's PyTorch operators, as the first call on tensors does.

`attention` is the operator to name in a policy for selective activation checkpointing. Call
`fulmen.attention` instead: the operator's arguments are in the kernels' terms. Exported programs
hold them, so later releases only append arguments that have defaults.
"""

from fulmen._torch.ops import attention

__all__ = ["attention"]
