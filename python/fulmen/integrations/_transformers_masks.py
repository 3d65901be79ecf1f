"""The masks of transformers, as one range of keys for each query.

A mask is made once per forward pass and handed to every layer. It has to be a plain 4-D tensor to
survive `generate`, device maps and torch.compile, so it is int32 [batch or 1, 1, queries, width]
with the range (begin, end) in its first two columns. The ranges alone are the whole mask. The
width adds what the host knows about them, which lets a layer choose a cheaper kernel.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

# Widths.
ANY_RANGES = 2
WITHIN_CAUSAL = 3  # No query sees past the bottom-right diagonal.
EXACTLY_CAUSAL = 4

BITS_AT_ONCE = 1 << 24

# Models that use AttentionInterface, but also apply the mask to scores of their own.
READ_THEIR_MASKS = ("doge",)

# A device-side assertion takes at most 254 characters.
HOLES = (
    "fulmen: attention_mask has padding between real tokens, as when generating from a "
    'right-padded batch. Pad on the left (tokenizer.padding_side = "left"), or use '
    'attn_implementation="sdpa".'
)
SEVERAL_RANGES = (
    "fulmen: the mask gives a query several separate ranges of keys, and only one is supported. "
    'If you generate from a padded batch, pad on the left; else use attn_implementation="sdpa".'
)
BIAS = (
    "fulmen: a float attention_mask may hold only 0, and -inf or its type's lowest value. Other "
    'values are a bias, which is not supported. Use attn_implementation="sdpa".'
)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    config: object = None,
    **_: object,
) -> torch.Tensor | None:
    """The function registered with AttentionMaskInterface.

    transformers allows a "skip" only for its own causal and bidirectional patterns, with nothing
    laid over them but a window or chunk of `local_size` keys.
    """
    if _has_own_attention(type(config).__module__):
        raise NotImplementedError(
            f"fulmen: models with a {type(config).__name__} compute attention themselves, wholly "
            "or in part, so they cannot use Fulmen. Leave out attn_implementation."
        )
    padding = _padding(attention_mask, kv_length, kv_offset)
    unlimited = local_size is None or kv_offset + kv_length < local_size
    if allow_is_bidirectional_skip and unlimited and padding is None:
        return None

    causal = mask_function is masking_utils.causal_mask_function
    width = ANY_RANGES
    aligned = not torch.is_tensor(q_offset) and q_offset + q_length == kv_offset + kv_length
    if aligned and (causal or allow_is_causal_skip):
        width = WITHIN_CAUSAL
    causal = causal or (allow_is_causal_skip and unlimited)

    if causal or mask_function is masking_utils.bidirectional_mask_function:
        ranges = _real_keys(padding, kv_length, device).expand(-1, -1, q_length, -1)
        if causal:
            diagonal = torch.arange(1, q_length + 1, device=device) + (q_offset - kv_offset)
            ranges = ranges.minimum(diagonal[:, None].int())
            width = EXACTLY_CAUSAL if aligned and padding is None else width
    else:

        def rows(first: int, count: int) -> torch.Tensor:
            seen: torch.Tensor = masking_utils.sdpa_mask(
                batch_size=batch_size,
                q_length=count,
                kv_length=kv_length,
                q_offset=q_offset + first,
                kv_offset=kv_offset,
                mask_function=mask_function,
                attention_mask=attention_mask,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            return seen

        ranges, whole = _ranges_by_rows(rows, q_length, batch_size * kv_length)
        ranges = _checked(ranges, whole, SEVERAL_RANGES)
    return torch.nn.functional.pad(ranges, (0, width - 2))


def as_ranges(mask: object, queries: int, keys: int) -> torch.Tensor:
    """The mask that a layer received, whether make_mask() or the user made it."""
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"fulmen: attention_mask must be a tensor, not a {type(mask).__name__}.")
    ours = mask.dtype == torch.int32
    widths = (ANY_RANGES, WITHIN_CAUSAL, EXACTLY_CAUSAL) if ours else (keys,)
    if (
        mask.ndim != 4
        or mask.shape[1] != 1
        or (mask.shape[2] != 1 and mask.shape[2] != queries)
        or all(mask.shape[3] != width for width in widths)
        or not (ours or mask.dtype == torch.bool or mask.is_floating_point())
    ):
        raise ValueError(
            f"fulmen: attention_mask must be boolean or float [batch, 1, {queries}, {keys}], one "
            f"for all heads, but is {mask.dtype} {list(mask.shape)}. "
            'Use attn_implementation="sdpa" for other masks.'
        )
    if ours:
        return mask
    if mask.requires_grad:
        raise NotImplementedError(
            "fulmen: an attention_mask that needs a gradient is a bias, which is not supported. "
            'Use attn_implementation="sdpa".'
        )

    seen = mask if mask.dtype == torch.bool else mask == 0
    ranges, whole = _ranges_by_rows(
        lambda first, count: seen.narrow(2, first, count), mask.shape[2], mask.shape[0] * keys
    )
    if mask.dtype != torch.bool:
        binary = (seen | (mask <= torch.finfo(mask.dtype).min)).all()
        ranges = _checked(ranges, binary, BIAS)
    return _checked(ranges, whole, SEVERAL_RANGES)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_own_attention(config_module: str) -> bool:
    """transformers lets such a model take any name, and it would add our ranges to its scores."""
    if not config_module.startswith("transformers.models."):
        return False
    if config_module.split(".")[2] in READ_THEIR_MASKS:
        return True
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    return modeling is not None and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS")


def _padding(mask: torch.Tensor | None, keys: int, first: int) -> torch.Tensor | None:
    """Which keys are real, as [batch, keys]; None if all are known to be."""
    if mask is None:
        return None
    # The mask may stop short of a static cache's unused tail.
    real = torch.nn.functional.pad(mask, (0, first + keys - mask.shape[1]))[:, first:]
    return None if not is_tracing(real) and real.all() else real


def _real_keys(padding: torch.Tensor | None, keys: int, device: torch.device | str) -> torch.Tensor:
    """Their range, as [batch or 1, 1, 1, 2]."""
    if padding is None:
        return (torch.arange(2, dtype=torch.int32, device=device) * keys).view(1, 1, 1, 2)
    return _checked(*_ranges_of(padding[:, None, None, :]), HOLES)


def _ranges_of(seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The range from each row's first true entry to its last, and whether none has a hole."""
    keys = seen.shape[-1]
    index = torch.arange(keys, dtype=torch.int32, device=seen.device)
    end = torch.where(seen, index + 1, 0).amax(-1)
    begin = torch.where(seen, index, keys).amin(-1).minimum(end)
    return torch.stack((begin, end), -1), (end - begin == seen.sum(-1, dtype=torch.int32)).all()


def _ranges_by_rows(
    rows: Callable[[int, int], torch.Tensor], queries: int, bits_per_query: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """_ranges_of() a mask that is never whole in memory. rows(first, count) gives a part."""
    # A compiler fuses the predicate into the reductions, and a loop would pin the length.
    if torch.compiler.is_compiling() or queries * bits_per_query <= BITS_AT_ONCE:
        return _ranges_of(rows(0, queries))
    step = max(1, BITS_AT_ONCE // bits_per_query)
    parts = [_ranges_of(rows(i, min(step, queries - i))) for i in range(0, queries, step)]
    ranges, whole = zip(*parts, strict=True)
    return torch.cat(ranges, 2), torch.stack(whole).all()


def _check(ranges: torch.Tensor, ok: torch.Tensor, message: str) -> torch.Tensor:
    """Passes the ranges on if `ok`. As an operator, the check also runs in compiled graphs.

    While a CUDA graph is captured the host cannot read `ok`, so the GPU asserts it on each replay.
    """
    if ok.is_cuda and torch.cuda.is_current_stream_capturing():
        torch._assert_async(ok, message)
    elif not ok:
        raise NotImplementedError(message)
    return ranges.clone(memory_format=torch.contiguous_format)


_operator = torch.library.custom_op("fulmen::_check_ranges", _check, mutates_args=())
_operator.register_fake(lambda ranges, *_: ranges.new_empty(ranges.shape))
_checked: Callable[..., torch.Tensor] = _operator
