"""Fulmen as the attention of Hugging Face transformers models.

import fulmen.integrations.transformers

fulmen.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="fulmen")
"""

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.utils import output_capturing
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fulmen.integrations.transformers needs {error.name}: pip install torch transformers",
        name=error.name,
    ) from error

import fulmen
from fulmen._torch import needs_gradient
from fulmen.integrations import _transformers_batching as _batching
from fulmen.integrations import _transformers_masks as _masks
from fulmen.masks import Mask
from fulmen.masks._bias import shown_by

__all__ = ["register"]

# Models pass on every keyword of their forward call, so unknown ones cannot be refused. These are
# the ones that change what attention computes.
_UNSUPPORTED = {
    "sinks": "a sink for each token",
    "alibi": "ALiBi as a tensor",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "masking of heads",
}


def register() -> None:
    """Makes `attn_implementation="fulmen"` available. Calling it again does no harm."""
    AttentionInterface.register(_batching.NAME, _attention)
    # Without a mask function of the same name, transformers would drop the padding.
    AttentionMaskInterface.register(_batching.NAME, _masks.make_mask)
    _batching.admit(_attention)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: torch.Tensor | None = None,
    s_aux: torch.Tensor | None = None,
    output_attentions: bool | None = False,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    k_cache: torch.Tensor | None = None,
    v_cache: torch.Tensor | None = None,
    **options: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes [batch, heads, tokens, dim]. Returns [batch, tokens, heads, dim], and the weights."""
    for name, feature in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise _refusal(module, f"{feature} ({name})")
    is_batched = options.get("read_index") is not None
    if is_batched and (options.get("cache") is not None or isinstance(cu_seq_lens_k, dict)):
        raise _refusal(module, "a paged cache that it has not updated")
    # Adapters and rotary embeddings can leave q and k in fp32 beside a 16-bit v.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    offsets = _packed_offsets(cu_seq_lens_q, cu_seq_lens_k, q)
    output_attentions = output_attentions or _are_weights_collected()
    biases = [] if position_bias is None else [position_bias]
    # Packed sequences would count a bias and the weights from their own starts.
    may_pack = position_bias is None and not output_attentions

    mask: Mask | torch.Tensor | None = None
    cache = None
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _band(causal, sliding_window)
        if offsets is not None and mask is not None and not may_pack and q.shape[1] != k.shape[1]:
            raise _refusal(module, "a bias or output_attentions with packed sequences and a cache")
    elif _masks.is_ours(attention_mask, q.shape[1], k.shape[1]):
        if may_pack and offsets is None and not (dropout or needs_gradient(q, k, v, s_aux)):
            cache = _masks.as_cache(attention_mask, q.shape[0])
        mask = _masks.from_ranges(attention_mask, q.shape[1]) if cache is None else None
        may_pack = may_pack and attention_mask.shape[3] == _masks.EXACTLY_CAUSAL
    elif attention_mask.dtype == torch.bool:
        mask, may_pack = attention_mask, False
    else:
        if offsets is None and position_bias is None:
            mask = shown_by(attention_mask, q, k, scaling)
        biases, may_pack = [*biases, attention_mask], False

    sequences = new_k = new_v = None
    if block_table is not None:
        if offsets is None or not may_pack or k_cache is None or v_cache is None:
            raise _refusal(module, "a block_table with a mask, a bias or output_attentions")
        cache, sequences = _batching.paged(block_table, offsets)
        new_k, new_v, k, v = k, v, k_cache, v_cache
    elif offsets is not None and may_pack:
        sequences = fulmen.Sequences(*offsets)
    elif offsets is not None:
        own = _own_sequence(*offsets, q.shape[1])
        mask = own if mask is None else own & mask
    results = fulmen.attention(
        q,
        k,
        v,
        mask=mask,
        sequences=sequences,
        scale=scaling,
        bias=tuple(biases) if biases else None,
        softcap=softcap,
        sinks=s_aux,
        dropout=dropout,
        cache=cache,
        new_k=new_k,
        new_v=new_v,
        extras=("weights",) if output_attentions else (),
    )
    return (results[0], results[1]) if output_attentions else (results, None)


def _are_weights_collected() -> bool:
    """Some models, such as GPT-2, do not pass `output_attentions` on to their layers."""
    collector = output_capturing._active_collector
    # Where only a layer is compiled, get() would reach a ContextVar, which cannot be traced.
    collected = collector.global_var if torch.compiler.is_compiling() else collector.get()
    return collected is not None and any(name.endswith("attentions") for name in collected)


def _refusal(module: torch.nn.Module, what: str) -> NotImplementedError:
    return NotImplementedError(
        f"fulmen: {type(module).__name__} asks for {what}, which is not supported. Use "
        'attn_implementation="eager".'
    )


def _band(causal: bool, window: int | None) -> Mask | None:
    """A model's window counts the query's own token."""
    if window is not None:
        return fulmen.masks.window(window - 1, 0 if causal else window - 1)
    return fulmen.masks.causal() if causal else None


def _packed_offsets(
    of_q: torch.Tensor | None, of_k: torch.Tensor | None, q: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor] | None:
    if of_q is None and of_k is None:
        return None
    if of_q is None or of_k is None:
        raise ValueError("fulmen: cu_seq_lens_q and cu_seq_lens_k must be given together.")
    if q.shape[0] != 1:
        raise ValueError(
            f"fulmen: cu_seq_lens_q needs its sequences in one row, but the batch has {q.shape[0]}."
        )
    return of_q.to(q.device, torch.int32), of_k.to(q.device, torch.int32)


def _own_sequence(of_q: torch.Tensor, of_k: torch.Tensor, queries: int) -> Mask:
    """Each query sees the keys of its own sequence. Queries past the last one see nothing."""
    tokens = torch.arange(queries, dtype=torch.int32, device=of_q.device)
    following = torch.searchsorted(of_q, tokens, right=True)
    edges = torch.stack((following - 1, following), -1).clamp(0, of_k.shape[0] - 1)
    return fulmen.masks.key_ranges(of_k[edges])
