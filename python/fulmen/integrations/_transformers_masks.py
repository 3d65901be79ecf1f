"""The masks of transformers, as one range of keys for each query where they allow it.

A mask is made once per forward pass and handed to every layer. It has to be a plain 4-D tensor to
survive `generate`, device maps and torch.compile, so it is int32 [batch or 1, 1, rows, width], with
a range (begin, end) in its first two columns. There is a row for each query, with the keys that it
sees. If the padding may have holes, a row for each key follows, with the queries that it is hidden
from. The width adds what the host knows, which lets a layer choose a cheaper kernel.

A pattern that leaves some query several ranges is boolean [batch, 1, queries, keys] instead.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from fulmen import Cache, masks
from fulmen._types import INT32_MAX

# Widths.
ANY_RANGES = 2
WITHIN_CAUSAL = 3  # No query sees past the bottom-right diagonal.
EXACTLY_CAUSAL = 4

BITS_AT_ONCE = 1 << 24

# Models that use AttentionInterface, but also apply the mask to scores of their own.
READ_THEIR_MASKS = ("doge",)

# A device-side assertion takes at most 254 characters.
SEVERAL_RANGES = (
    "fulmen: in a compiled or captured graph, the model's own pattern must leave each query one "
    "range of keys, so the tokens of one block_sequence_id must be adjacent. Or pass the mask as a "
    "4-D tensor."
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

    def rows(first: int, count: int) -> torch.Tensor:
        seen: torch.Tensor = masking_utils.sdpa_mask(
            batch_size=batch_size,
            q_length=count,
            kv_length=kv_length,
            q_offset=q_offset + first,
            kv_offset=kv_offset,
            mask_function=mask_function,
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )
        return seen

    if causal or mask_function is masking_utils.bidirectional_mask_function:
        ranges = torch.arange(2, dtype=torch.int32, device=device) * kv_length
        ranges = ranges.expand(1, 1, q_length, 2)
        if causal:
            diagonal = torch.arange(1, q_length + 1, device=device) + (q_offset - kv_offset)
            ranges = ranges.minimum(diagonal[:, None].int())
            width = EXACTLY_CAUSAL if aligned and padding is None else width
    else:
        ranges, whole = _ranges_by_rows(rows, q_length, batch_size * kv_length)
        # A trace cannot look. Only a user's predicate, which needs vmap, is likely to have holes.
        traced = is_tracing(whole)
        if use_vmap if traced else not whole:
            seen = rows(0, q_length)
            return seen if padding is None else seen & padding[:, None, None, :]
        ranges = _checked(ranges, whole, SEVERAL_RANGES) if traced else ranges
    if padding is not None:
        ranges = _without_padding(ranges, padding)
    return torch.nn.functional.pad(ranges, (0, width - 2))


def is_ours(mask: torch.Tensor, queries: int, keys: int) -> bool:
    """Whether make_mask() made it of ranges. Otherwise it must be boolean or float."""
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"fulmen: attention_mask must be a tensor, not a {type(mask).__name__}.")
    if mask.ndim == 4 and (mask.dtype == torch.bool or mask.is_floating_point()):
        return False
    if (
        mask.ndim != 4
        or mask.dtype != torch.int32
        or (mask.shape[2] != queries and mask.shape[2] != queries + keys)
        or not ANY_RANGES <= mask.shape[3] <= EXACTLY_CAUSAL
    ):
        raise ValueError(
            "fulmen: attention_mask must be boolean or float, with four axes that broadcast to "
            f"[batch, heads, {queries}, {keys}], but is {mask.dtype} {list(mask.shape)}."
        )
    return True


def as_cache(ranges: torch.Tensor, batch: int) -> Cache | None:
    """The range of a single query, as the slots that are in use, unless it has them all."""
    if ranges.shape[2] != 1 or ranges.shape[3] == EXACTLY_CAUSAL:
        return None
    starts, ends = ranges.expand(batch, 1, 1, -1)[:, 0, 0, :2].unbind(1)
    return Cache(ends, starts=starts)


def from_ranges(ranges: torch.Tensor, queries: int) -> masks.Mask:
    if ranges.shape[3] == EXACTLY_CAUSAL:
        return masks.causal()
    mask = masks.key_ranges(ranges[:, :, :queries, :2])
    if ranges.shape[2] > queries:
        mask = mask & masks.hidden_queries(ranges[:, :, queries:, :2])
    return mask & masks.causal() if ranges.shape[3] == WITHIN_CAUSAL else mask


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


def _without_padding(ranges: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    span, whole = _ranges_of(real[:, None, None, :])
    ranges = ranges.maximum(span[..., :1]).minimum(span[..., 1:])
    if not is_tracing(real) and whole:
        return ranges
    ends = torch.where(real, 0, INT32_MAX).int()[:, None]
    return torch.cat((ranges, torch.stack((torch.zeros_like(ends), ends), -1)), 2)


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
