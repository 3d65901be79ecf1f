"""Ascend's FlashAttentionScore on tensors and NumPy arrays, for `torch_npu` and `mindspore`."""

from fulmen.compat._ascend.arguments import MOST_TOKENS, Arguments, Shape
from fulmen.compat._ascend.dropout import drawn_scores
from fulmen.compat._ascend.passes import Gradients, backward, forward

__all__ = ["MOST_TOKENS", "Arguments", "Gradients", "Shape", "backward", "drawn_scores", "forward"]
