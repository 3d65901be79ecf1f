"""Exact fused attention, forward and backward, for PyTorch tensors and NumPy arrays."""

from fulmen import _core, _nvrtc, compat, integrations, masks
from fulmen._attention import attention
from fulmen._backward import attention_backward
from fulmen._dropout import Dropout, dropout_pattern
from fulmen._explain import Explanation, PassExplanation, explain
from fulmen._merge import merge
from fulmen._operands import Quantized
from fulmen._sequences import Sequences
from fulmen._terms import Alibi, Bias, RelativeBias

__all__ = [
    "Alibi",
    "Bias",
    "Dropout",
    "Explanation",
    "PassExplanation",
    "Quantized",
    "RelativeBias",
    "Sequences",
    "attention",
    "attention_backward",
    "compat",
    "dropout_pattern",
    "explain",
    "integrations",
    "masks",
    "merge",
]
__version__: str = _core.version()

_nvrtc.add_wheel_folders()
