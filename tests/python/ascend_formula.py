"""Ascend's FlashAttentionScore from its definition, in fp64, one sequence at a time."""

import math
from itertools import pairwise

import torch

MAX = 2**31 - 1
FLT_MAX = torch.finfo(torch.float32).max
CAUSAL = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
CAUSAL_AND_PREFIX = torch.cat([CAUSAL, (torch.arange(2048) >= 1024).expand(1024, 2048)])

# From (batch, heads, tokens, dim).
_TO_LAYOUT = {"BSH": (0, 2, 1, 3), "SBH": (2, 0, 1, 3), "BSND": (0, 2, 1, 3), "BNSD": (0, 1, 2, 3)}


def philox(counter, seed):
    words = [counter % 2**32, counter // 2**32, 0, 0]
    key = [seed % 2**32, seed // 2**32]
    for _ in range(7):
        high0, low0 = divmod(0xD2511F53 * words[0], 2**32)
        high1, low1 = divmod(0xCD9E8D57 * words[2], 2**32)
        words = [high1 ^ words[1] ^ key[0], low1, high0 ^ words[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return words


def drawn_bits(seed, offset, keep_prob, row_lengths):
    """One bit for each score, from rows that are padded to a multiple of 16."""
    counter, bits = math.ceil(offset / 16), []
    for length in row_lengths:
        row = b""
        while len(row) < length:
            row += b"".join(word.to_bytes(4, "little") for word in philox(counter, seed))
            counter += 1
        bits += [byte <= 255 * keep_prob for byte in row[:length]]
    return bits


def visible(sq, sk, mode, pre, next_, prefix, is_split):
    i, j, d = torch.arange(sq)[:, None], torch.arange(sk), sk - sq
    if mode in (7, 8):
        mode = 4 if is_split else {7: 3, 8: 2}[mode]
    if mode == 0:
        return (-pre <= j - i) & (j - i <= next_)
    if mode == 4:
        return (-pre <= j - i - d) & (j - i - d <= next_)
    if mode in (5, 6):
        return (j <= i + d) | (j < prefix)
    return {1: j + i >= 0, 2: j <= i, 3: j <= i + d}[mode]


def split(x, layout, heads, ends):
    """A (heads, tokens, dim) view for each sequence."""
    if layout[0] == "T":
        x = x.reshape(len(x), heads, -1)
        return [x[a : max(a, b)].transpose(0, 1) for a, b in pairwise([0, *ends])]
    x = x.unflatten(-1, (heads, -1)) if "H" in layout else x
    return list(x.permute(*[_TO_LAYOUT[layout].index(axis) for axis in range(4)]))


def flash_attention_score(
    query, key, value, head_num, input_layout, *, pse=None, atten_mask=None, query_rope=None,
    key_rope=None, scale=1.0, keep_prob=1.0, pre_tokens=MAX, next_tokens=MAX, prefix=None,
    actual_seq_qlen=None, actual_seq_kvlen=None, sparse_mode=0, pse_type=1, q_start_idx=(0,),
    kv_start_idx=(0,), softmax_layout="", sink=None, dropout_mask=None, seed=0, offset=0,
):  # fmt: skip
    """Return out, and softmax_max and softmax_sum as flat lists over the tokens in sequences."""
    layout, n = input_layout.upper(), head_num
    qs = split(query, layout, n, actual_seq_qlen)
    kv_heads = key.shape[-1] // qs[0].shape[2] if "H" in layout else key.shape[layout.index("N")]

    def by_query_head(x):
        parts = split(x, layout, kv_heads, actual_seq_kvlen)
        return [part.repeat_interleave(n // kv_heads, 0) for part in parts]

    ks, vs = by_query_head(key), by_query_head(value)
    products = [q @ k.mT for q, k in zip(qs, ks, strict=True)]
    if query_rope is not None:
        ropes = zip(
            split(query_rope, layout, n, actual_seq_qlen), by_query_head(key_rope), strict=True
        )
        products = [x + q @ k.mT for x, (q, k) in zip(products, ropes, strict=True)]
    bits = None
    if dropout_mask is not None:
        bits = [byte >> bit & 1 for byte in dropout_mask.flatten().tolist() for bit in range(8)]
    elif keep_prob < 1:
        rows = [x.shape[2] for x in products for _ in range(n * x.shape[1])]
        bits = drawn_bits(seed, offset, keep_prob, rows)
    with_queries = [b for b, x in enumerate(products) if x.shape[1]]

    outs, statistics, scores_before, keys_before = [], [], 0, 0
    for b, x in enumerate(products):
        _, sq, sk = x.shape
        i, j = torch.arange(sq)[:, None], torch.arange(sk)
        if pse is None:
            s = x * scale
        elif pse_type >= 2:
            shift = 0 if sparse_mode == 8 and b > 0 else q_start_idx[0] - kv_start_idx[0]
            distance = (i + shift - j).abs().double() ** (1 if pse_type == 2 else 0.5)
            s = x * scale - pse.detach().expand(len(qs), n)[b, :, None, None] * distance
        else:
            if pse.ndim == 4 and pse.shape[2] == 1024 and (layout == "TND" or sq > 1024):
                term = pse.detach()[b % len(pse), :, 1023, pse.shape[3] - 1 - (i - j).clamp(min=0)]
            elif pse.ndim == 4:
                term = pse[b % len(pse)]
            elif len(pse) == sum(y.numel() for y in products):
                term = pse[scores_before:][: x.numel()].reshape(x.shape)
            else:
                term = pse[n * keys_before :][: n * sk].reshape(n, 1, sk)
            s = (x + term) * scale if pse_type == 1 else x * scale + term
        if atten_mask is not None:
            is_split = b == with_queries[-1 if sparse_mode == 7 else 0]
            keep = visible(
                sq, sk, sparse_mode, pre_tokens, next_tokens, prefix and prefix[b], is_split
            )
            if sparse_mode in (0, 1, 5):
                hidden = atten_mask if atten_mask.ndim == 2 else atten_mask[b % len(atten_mask)]
                keep = keep & (hidden[..., :sq, :sk] == 0)
            s = s.masked_fill(~keep, -math.inf)
        extra = torch.full((n,), -math.inf).double() if sink is None else sink
        s = torch.cat([s, extra[:, None, None].expand(n, sq, 1)], 2)
        m = s.detach().amax(2, keepdim=True).clamp(min=-FLT_MAX)
        total = (s - m).exp().sum(2, keepdim=True)
        total = total.masked_fill(total == 0, FLT_MAX)
        p = (s - m).exp()[..., :sk] / total
        if bits is not None:
            p = p * torch.tensor(bits[scores_before:][: x.numel()]).reshape(x.shape) / keep_prob
        outs.append(p @ vs[b])
        rows = torch.stack([m, total.detach()])[..., 0]
        statistics.append((rows.mT if softmax_layout == "TND" else rows).reshape(2, -1))
        scores_before, keys_before = scores_before + x.numel(), keys_before + sk
    if layout[0] == "T":
        out = torch.cat(outs, 1).transpose(0, 1)
        out = torch.cat([out, out.new_zeros(len(query) - len(out), *out.shape[1:])])
    else:
        out = torch.stack(outs).permute(*_TO_LAYOUT[layout])
    out = out.flatten(-2) if "H" in layout else out
    return out, *torch.cat(statistics, 1)
