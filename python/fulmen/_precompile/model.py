"""What a Hugging Face config says about a model's attention."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers


@dataclass(frozen=True)
class Attention:
    """All that its kernels depend on. Windows and lengths are not compiled in."""

    dtype: torch.dtype
    heads: int
    kv_heads: int
    dims: tuple[tuple[int, int], ...]
    """Of q and of v, for each kind of layer."""
    latent: tuple[int, int] | None
    """The columns of a compressed cache, and those that follow them and are rotated."""
    softcap: float | None
    has_sinks: bool
    dropout: float

    def __str__(self) -> str:
        dims = " and ".join(str(q) if q == v else f"{q}/{v}" for q, v in self.dims)
        extras = {
            "a latent cache": self.latent,
            "a soft cap": self.softcap,
            "sinks": self.has_sinks,
        }
        return ", ".join(
            [
                f"{self.heads} heads over {self.kv_heads}",
                f"head dim {dims}",
                *(name for name, is_there in extras.items() if is_there),
                str(self.dtype).removeprefix("torch."),
            ]
        )


def read(name: str, dtype: str | None) -> Attention:
    whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config = whole.get_text_config()

    def first(*names: str) -> Any:
        return next((value for x in names if (value := getattr(config, x, None))), None)

    heads = first("num_attention_heads")
    if not isinstance(heads, int):
        raise ValueError(f"{name} has no one number of attention heads in its config.")
    # Only the model's own code says which terms it adds. On this device it has no weights.
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(whole, trust_remote_code=False)
    parameters = [key for key, _ in skeleton.named_parameters()]
    if any("relative_attention_bias" in key for key in parameters):
        raise NotImplementedError(
            f"{name} has a position bias, which is not covered. Run it once on the GPU instead."
        )

    dim = first("head_dim") or config.hidden_size // heads
    dims, latent = {(x, x) for x in (dim, first("global_head_dim") or dim)}, None
    if first("kv_lora_rank"):
        latent = config.kv_lora_rank, config.qk_rope_head_dim
        dims = {(config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim)}
    own = whole.dtype if whole.dtype in (torch.float16, torch.bfloat16) else torch.bfloat16
    return Attention(
        dtype=own if dtype is None else getattr(torch, dtype),
        heads=heads,
        kv_heads=first("num_key_value_heads") or heads,
        dims=tuple(sorted(dims)),
        latent=latent,
        softcap=first("attn_logit_softcapping"),
        has_sinks=any(key.endswith("sinks") for key in parameters),
        dropout=first("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop") or 0.0,
    )
