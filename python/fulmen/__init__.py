"""Exact fused attention, forward and backward, for PyTorch tensors and NumPy arrays."""

from fulmen import _core, _nvrtc, compat, integrations, masks
from fulmen._attention import attention
from fulmen._explain import Explanation, PassExplanation, explain
from fulmen._sequences import Sequences

__all__ = [
    "Explanation",
    "PassExplanation",
    "Sequences",
    "attention",
    "compat",
    "explain",
    "integrations",
    "masks",
]
__version__: str = _core.version()

_nvrtc.add_wheel_folders()
