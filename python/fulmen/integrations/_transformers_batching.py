"""Lets continuous batching run on Fulmen.

transformers has no registry for this: it compares the implementation's name with its own. So the
functions that do are wrapped, and act as before for every other name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.generation import continuous_batching

import fulmen

NAME = "fulmen"
_PAGED_NAME = f"paged|{NAME}"


def admit(attention: Callable[..., Any]) -> None:
    manager, setup = (
        continuous_batching.ContinuousBatchingManager,
        continuous_batching.initialization,
    )
    if "kwargs" in inspect.signature(continuous_batching.PagedAttentionCache.update).parameters:
        _wrap(manager, "switch_to_cb_friendly_attn", _keep_fulmen)
        _wrap(setup, "ensure_block_table_is_available", _keep_page_table)
    else:
        # Earlier releases, such as 5.17, leave the cache to an attention of this name.
        AttentionInterface.register(_PAGED_NAME, functools.partial(_update_cache, attention))
        _wrap(setup, "ensure_decode_fast_path_is_available", _keep_fast_path)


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


def _keep_fast_path(stock: Any, config: Any, *arguments: Any) -> None:
    if config._attn_implementation != _PAGED_NAME:
        stock(config, *arguments)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update_cache(
    attention: Callable[..., Any],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    cache: Any,
    **options: Any,
) -> Any:
    """Does what later releases have done by the time that they call `attention`."""
    group, layer = cache.layer_index_to_group_indices[module.layer_idx]
    if isinstance(options["cu_seq_lens_k"], dict):
        is_sliding = cache.sliding_windows[module.layer_idx] != 1
        kind = "sliding_attention" if is_sliding else "full_attention"
        options["cu_seq_lens_k"] = options["cu_seq_lens_k"][kind]
    if options.get("block_table") is None:
        indices = options["read_index"], options["write_index"]
        gathered = cache.update(key, value, module.layer_idx, *indices)
        key, value = (x.transpose(0, 1)[None] for x in gathered)
    else:
        options["block_table"] = options["block_table"][group]
        options["k_cache"] = cache.key_cache[layer].unflatten(0, (-1, cache.block_size))
        options["v_cache"] = cache.value_cache[layer].unflatten(0, (-1, cache.block_size))
    return attention(module, query, key, value, attention_mask, **options)


def paged(
    table: torch.Tensor, offsets: tuple[torch.Tensor, torch.Tensor]
) -> tuple[fulmen.Cache, fulmen.Sequences]:
    """For a step that decodes. Its key offsets count the new tokens."""
    lengths = offsets[1][1:] - offsets[1][:-1]
    return fulmen.Cache(lengths, table, counts="all"), fulmen.Sequences(offsets[0])
