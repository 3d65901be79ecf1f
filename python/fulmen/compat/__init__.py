"""Other libraries' interfaces, answered by Fulmen. Each module is imported at its first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fulmen.compat import (
        flash_attn,
        flash_attn_3,
        flashinfer,
        jax,
        mindspore,
        paddle,
        sdpa,
        torch_npu,
    )

__all__ = [
    "flash_attn",
    "flash_attn_3",
    "flashinfer",
    "jax",
    "mindspore",
    "paddle",
    "sdpa",
    "torch_npu",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
