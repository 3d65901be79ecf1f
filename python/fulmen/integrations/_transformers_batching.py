"""Lets continuous batching run on Fulmen.

transformers has no registry for this: it compares the implementation's name with its own. So the
two functions that do are wrapped, and act as before for every other name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers.generation import continuous_batching

import fulmen

NAME = "fulmen"


def admit() -> None:
    """Does nothing in the releases whose paged cache is updated by the attention function."""
    if "kwargs" not in inspect.signature(continuous_batching.PagedAttentionCache.update).parameters:
        return
    _wrap(continuous_batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn", _keep_fulmen)
    _wrap(continuous_batching.initialization, "ensure_block_table_is_available", _keep_page_table)


def _wrap(owner: Any, name: str, wrapper: Callable[..., None]) -> None:
    stock = getattr(owner, name, None)
    if stock is None or hasattr(stock, "admits_fulmen"):
        return

    @functools.wraps(stock)
    def wrapped(*arguments: Any, **options: Any) -> None:
        wrapper(stock, *arguments, **options)

    wrapped.admits_fulmen = True  # type: ignore[attr-defined]
    setattr(owner, name, wrapped)


def _keep_fulmen(stock: Any, manager: Any, model: Any, *arguments: Any, **options: Any) -> None:
    if model.config._attn_implementation != NAME:
        stock(manager, model, *arguments, **options)


def _keep_page_table(stock: Any, config: Any, cb_config: Any, *arguments: Any) -> None:
    """Sliding windows and latents have no page table, whatever the attention is."""
    source = continuous_batching.initialization
    if config._attn_implementation != NAME or not all(
        source.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table
        for kind in source.group_layers_by_attn_type(config)
    ):
        stock(config, cb_config, *arguments)


def paged(
    table: torch.Tensor, offsets: tuple[torch.Tensor, torch.Tensor]
) -> tuple[fulmen.Cache, fulmen.Sequences]:
    """For a step that decodes. Its key offsets count the new tokens."""
    lengths = offsets[1][1:] - offsets[1][:-1]
    return fulmen.Cache(lengths, table, counts="all"), fulmen.Sequences(offsets[0])
