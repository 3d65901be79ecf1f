"""FlashAttention's formula in fp64, one sequence at a time, and the checks that use it."""

import math
from itertools import accumulate, pairwise

import pytest
import torch

from client_checks import assert_close, exact_gradients
from conftest import HAS_GPU
from harness import randn

# The front ends are the same for every family of kernels, and a variant takes seconds to compile.
# So a GPU runs one family, one type and one head dim.
on_cpu_and_gpu = pytest.mark.parametrize("device", ["cpu", *["cuda"] * HAS_GPU])
HEADS, KV_HEADS, DIM = 4, 2, 64


def noise(device, *shape, seed):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    return randn(*shape, seed=seed, dtype=dtype).to(device)


def inputs(device, q_axes, k_axes, kv_heads=KV_HEADS):
    shapes = (*q_axes, HEADS, DIM), (*k_axes, kv_heads, DIM), (*k_axes, kv_heads, DIM)
    return [noise(device, *shape, seed=n).requires_grad_() for n, shape in enumerate(shapes)]


def exact(*tensors):
    return [x.detach().cpu().double().requires_grad_() for x in tensors]


def offsets_of(lengths, device):
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    attention_chunk=0, slopes=None, qv=None, multiplier=1, empty=math.inf,
):  # fmt: skip
    """From (tokens, heads, dim) to the output, the LSE as (heads, tokens), and the weights."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, dim = torch.einsum("ihd,jhd->hij", q, k), q.shape[2]
    if qv is not None:
        scores, dim = scores + torch.einsum("ihd,jhd->hij", qv, v), dim + v.shape[2]
    scores = scores * (dim**-0.5 if softmax_scale is None else softmax_scale)
    if softcap > 0:
        scores = softcap * (scores / softcap).tanh()

    p, j = torch.arange(len(q))[:, None] + len(k) - len(q), torch.arange(len(k))
    left, right = window_size[0], 0 if causal else window_size[1]
    if slopes is not None:
        is_causal = right == 0 and left < 0
        scores = scores + slopes[:, None, None] * (j if is_causal else -(p - j).abs())
    seen = ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    if attention_chunk:
        seen &= j // attention_chunk == p // attention_chunk
    is_blind = ~seen.any(1)
    scores = scores.masked_fill(~seen & ~is_blind[:, None], -math.inf)
    weights = scores.softmax(-1) * seen
    out = torch.einsum("hij,jhd->ihd", weights * multiplier, v)
    return out, scores.logsumexp(-1).masked_fill(is_blind, empty), weights


def _each(qs, ks, vs, alibi_slopes=None, qv=None, multipliers=None, **options):
    for n, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        if alibi_slopes is not None:
            options["slopes"] = alibi_slopes.cpu().double().expand(len(qs), -1)[n]
        if multipliers is not None:
            options["multiplier"] = multipliers[n, :, : len(q), : len(k)]
        yield sequence(q, k, v, qv=None if qv is None else qv[n], **options)[:2]


def dense(q, k, v, **options):
    """k and v may be lists, of sequences that differ in length."""
    outs, lses = zip(*_each(q, k, v, **options), strict=True)
    return torch.stack(outs), torch.stack(lses)


def packed(q, k, v, **options):
    """q, k and v are lists of sequences."""
    outs, lses = zip(*_each(q, k, v, **options), strict=True)
    return torch.cat(outs), torch.cat(lses, 1)


def split(x, offsets):
    return [x[begin:end] for begin, end in pairwise(offsets.tolist())]


def rotated(x, cos, sin, positions, interleaved):
    """Each pair of columns of (tokens, heads, dim) as a complex number, times cos + i sin."""
    pairs = torch.arange(cos.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turn = torch.complex(cos.cpu().double(), sin.cpu().double())[positions, None]
    product = torch.complex(x[..., real], x[..., imaginary]) * turn
    result = x.clone()
    result[..., real], result[..., imaginary] = product.real, product.imag
    return result


def tables(device, positions, pairs):
    angles = noise(device, positions, pairs, seed=11)
    return angles.cos(), angles.sin()


def assert_lse(lse, expected):
    assert lse.dtype == torch.float32
    assert not lse.requires_grad
    torch.testing.assert_close(lse.cpu().double(), expected.detach(), rtol=1e-4, atol=1e-4)


def assert_both_passes(out, leaves, exact_out, exact_leaves):
    """Return dout and the exact gradients."""
    dout = randn(*out.shape, seed=9).to(out)
    assert_close("out", out, exact_out, out.dtype)
    expected = exact_gradients(exact_out, exact_leaves, dout.cpu())
    assert_gradients(torch.autograd.grad(out, leaves, dout), expected)
    return dout, expected


def assert_gradients(gradients, expected):
    for n, (gradient, truth) in enumerate(zip(gradients, expected, strict=True)):
        assert_close(f"gradient {n}", gradient, truth, gradient.dtype)


def check_cache(device, function, table_name, *, rows, paged, leftpad, rotary, empty, **options):
    """Append two tokens to three sequences, whose unused slots hold NaN."""
    lengths, starts = [5, 17, 9], [2, 0, 9] if leftpad else [0, 0, 0]
    q, k, v = (x.detach() for x in inputs(device, (3, 2), (3, 2)))
    old = [x.detach() for x in inputs(device, (1,), (4, 24))[1:]]
    order = [3, 0, 2] if rows else [0, 1, 2]
    for x in old:
        for row, start, end in zip(order, starts, lengths, strict=True):
            x[row, :start], x[row, end:] = math.nan, math.nan

    def integers(values):
        return torch.as_tensor(values, dtype=torch.int32, device=device)

    given = {"cache_seqlens": integers(lengths), "k": k, "v": v}
    given |= {"cache_leftpad": integers(starts)} if leftpad else {}
    given |= {"cache_batch_idx": integers(order)} if rows else {}
    shuffle = torch.arange(12) * 5 % 12  # Its own inverse.
    caches = [x.view(12, 8, KV_HEADS, DIM)[shuffle] if paged else x.clone() for x in old]
    given |= {table_name: integers(shuffle.view(4, 3)[: 4 if rows else 3])} if paged else {}
    cos, sin = tables(device, 24, 16)
    if rotary:
        given |= {"rotary_cos": cos, "rotary_sin": sin}
        given |= {"rotary_interleaved": False} if rotary == "halves" else {}

    out, lse, *_ = function(q, *caches, return_softmax_lse=True, **given, **options)

    q, k, v, *expected = (x.cpu().double() for x in (q, k, v, *old))
    for n, (row, end) in enumerate(zip(order, lengths, strict=True)):
        if rotary:
            step = torch.arange(2)
            moves = options.get("causal") or "window_size" in options
            q[n] = rotated(q[n], cos, sin, end + step * bool(moves), rotary != "halves")
            k[n] = rotated(k[n], cos, sin, end + step, rotary != "halves")
        expected[0][row, end : end + 2], expected[1][row, end : end + 2] = k[n], v[n]
    for cache, truth in zip(caches, expected, strict=True):
        cache = cache[shuffle].view(truth.shape) if paged else cache
        assert torch.equal(cache.isnan().cpu(), truth.isnan())
        assert_close("cache", cache.nan_to_num(), truth.nan_to_num(), out.dtype)
    spans = list(zip(order, starts, lengths, strict=True))
    keys, values = ([x[row, start : end + 2] for row, start, end in spans] for x in expected)
    exact_out, exact_lse = dense(q, keys, values, empty=empty, **options)
    assert_close("out", out, exact_out, out.dtype)
    # The rotated q and k are rounded to their type.
    assert_close("lse", lse, exact_lse, out.dtype if rotary else torch.float16)
    assert given["cache_seqlens"].tolist() == lengths
