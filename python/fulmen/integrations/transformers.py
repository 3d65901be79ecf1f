"""Fulmen as the attention of Hugging Face transformers models.

import fulmen.integrations.transformers

fulmen.integrations.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="fulmen")
"""

try:
    import torch
    from transformers import AttentionInterface, AttentionMaskInterface
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"fulmen.integrations.transformers needs {error.name}: pip install torch transformers",
        name=error.name,
    ) from error

import fulmen
from fulmen.integrations import _transformers_masks as _masks
from fulmen.masks import Mask

__all__ = ["register"]

# Models pass on every keyword of their forward call, so unknown ones cannot be refused. These are
# the ones that change what attention computes.
_UNSUPPORTED = {
    "softcap": "a soft cap on the scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on the scores",
    "alibi": "a bias on the scores",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "head_mask": "masking of heads",
    "read_index": "the paged cache of continuous batching",
    "block_table": "the paged cache of continuous batching",
}


def register() -> None:
    """Makes `attn_implementation="fulmen"` available. Calling it again does no harm."""
    AttentionInterface.register("fulmen", _attention)
    # Without a mask function of the same name, transformers would drop the padding.
    AttentionMaskInterface.register("fulmen", _masks.make_mask)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, dim] and returns [batch, tokens, heads, dim]."""
    _refuse_unsupported(module, dropout, options)
    # Adapters and rotary embeddings can leave q and k in fp32 beside a 16-bit v.
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    offsets = _packed_offsets(cu_seq_lens_q, cu_seq_lens_k, q)

    ranges = None
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        mask = _band(causal, sliding_window)
    else:
        ranges = _masks.as_ranges(attention_mask, q.shape[1], k.shape[1])
        mask = _band(ranges.shape[3] != _masks.ANY_RANGES, None)

    sequences = None
    if ranges is not None and ranges.shape[3] != _masks.EXACTLY_CAUSAL:
        visible = fulmen.masks.key_ranges(ranges[..., :2])
        if offsets is not None:
            visible = visible & _own_sequence(*offsets, q.shape[1])
        mask = visible if mask is None else mask & visible
    elif offsets is not None:
        sequences = fulmen.Sequences(*offsets)
    return fulmen.attention(q, k, v, mask=mask, sequences=sequences, scale=scaling), None


def _refuse_unsupported(
    module: torch.nn.Module, dropout: float, options: dict[str, object]
) -> None:
    def refusal(what: str, fix: str) -> NotImplementedError:
        return NotImplementedError(f"fulmen: {type(module).__name__} asks for {what}. {fix}.")

    if dropout:
        raise refusal(
            f"attention dropout of {dropout}, which is not supported",
            "Load the model with it set to 0 (attention_dropout=0.0; attn_pdrop for GPT-2, "
            "attention_probs_dropout_prob for BERT), or call model.eval()",
        )
    use_eager = 'Use attn_implementation="eager"'
    if options.get("output_attentions"):
        raise refusal("output_attentions, but Fulmen never forms the weights", use_eager)
    for name, feature in _UNSUPPORTED.items():
        if options.get(name) is not None:
            raise refusal(f"{feature} ({name}), which is not supported", use_eager)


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
