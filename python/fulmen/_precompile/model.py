"""What a Hugging Face config says about a model's attention."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

_DROPOUTS = "attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate"


@dataclass(frozen=True)
class Attention:
    """All that a layer's kernels depend on. Windows and lengths are not compiled in."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    dims: tuple[int, int]
    """Of q and of v."""
    latent: tuple[int, int] | None
    """The columns of a compressed cache, and those that follow them and are rotated."""
    softcap: float | None
    has_sinks: bool
    dropout: float
    has_bias: bool = False
    has_chunks: bool = False

    def __str__(self) -> str:
        dims = "/".join(map(str, dict.fromkeys(self.dims)))
        extras = {
            "a latent cache": self.latent,
            "a soft cap": self.softcap,
            "sinks": self.has_sinks,
            "a position bias": self.has_bias,
            "chunks": self.has_chunks,
        }
        return ", ".join(
            [
                f"{self.heads} heads over {self.kv_heads}",
                f"head dim {dims}",
                *(name for name, is_there in extras.items() if is_there),
                str(self.dtype).removeprefix("torch."),
            ]
        )


def read(name: str, dtype: str | None) -> list[Attention]:
    """One for each kind of layer."""
    whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = whole.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    layers = [x for x in layers if isinstance(getattr(x, "num_attention_heads", None), int)]
    if not layers:
        raise ValueError(f"{name} has no one number of attention heads in its config.")
    # Only the model's own code says which terms it adds. On this device it has no weights.
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(whole, trust_remote_code=False)
    has_bias = any("relative_attention_bias" in key for key, _ in skeleton.named_parameters())
    sinks = {x.sinks is not None for x in skeleton.modules() if hasattr(x, "sinks")} or {False}
    own = whole.dtype if whole.dtype in (torch.float16, torch.bfloat16) else torch.bfloat16
    chosen = own if dtype is None else getattr(torch, dtype)
    kinds = [x for layer in layers for has in sorted(sinks) for x in _kinds(layer, chosen, has)]
    return [replace(kind, has_bias=has_bias) for kind in dict.fromkeys(kinds)]


def _kinds(config: Any, dtype: torch.dtype, has_sinks: bool) -> Iterator[Attention]:
    def first(*names: str) -> Any:
        return next((value for x in names if (value := getattr(config, x, None))), None)

    heads = config.num_attention_heads
    dim, latent = first("head_dim", "d_kv") or config.hidden_size // heads, None
    if first("kv_lora_rank"):
        latent = config.kv_lora_rank, config.qk_rope_head_dim
        dim = config.qk_nope_head_dim + config.qk_rope_head_dim
    kind = Attention(
        dtype=dtype,
        heads=heads,
        kv_heads=first("num_key_value_heads") or heads,
        dims=(dim, first("v_head_dim") or dim),
        latent=latent,
        softcap=first("attn_logit_softcapping"),
        has_sinks=has_sinks,
        dropout=first(*_DROPOUTS) or 0.0,
        has_chunks=first("attention_chunk_size") is not None,
    )
    yield kind
    # Before transformers had a config for each layer, these told the layers apart.
    if wide := first("global_head_dim"):
        kv_heads = first("num_global_key_value_heads") or kind.kv_heads
        yield replace(kind, dims=(wide, wide), kv_heads=kv_heads)
