"""Exact fused attention, forward and backward, for PyTorch, JAX and NumPy."""

try:
    from fulmen._core import version as _version
except ImportError as _error:
    if "libgomp" not in str(_error):
        raise
    raise ImportError(
        "Fulmen needs OpenMP's libgomp.so.1. Install PyTorch, which brings one, or the system's: "
        "apt install libgomp1, dnf install libgomp, or conda install libgomp."
    ) from _error

from fulmen import _nvrtc, compat, integrations, masks
from fulmen._attention import attention
from fulmen._backward import attention_backward
from fulmen._cache import Cache, Rotary
from fulmen._dropout import Dropout, dropout_pattern
from fulmen._explain import Explanation, PassExplanation, explain
from fulmen._merge import merge
from fulmen._operands import Quantized
from fulmen._plan import Plan, plan
from fulmen._sequences import Sequences
from fulmen._status import check_status
from fulmen._terms import Alibi, Bias, RelativeBias

__all__ = [
    "Alibi",
    "Bias",
    "Cache",
    "Dropout",
    "Explanation",
    "PassExplanation",
    "Plan",
    "Quantized",
    "RelativeBias",
    "Rotary",
    "Sequences",
    "attention",
    "attention_backward",
    "check_status",
    "compat",
    "dropout_pattern",
    "explain",
    "integrations",
    "masks",
    "merge",
    "plan",
]
__version__: str = _version()

_nvrtc.add_wheel_folders()
