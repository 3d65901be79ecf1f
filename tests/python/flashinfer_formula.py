"""FlashInfer's attention as its documentation gives it, and batches to try it on."""

import itertools
import math

import torch

from harness import int32, randn

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 64, 4


def alibi_slopes(heads):
    n = 2 ** math.floor(math.log2(heads))
    first = [2 ** (-8 * (h + 1) / n) for h in range(n)]
    return torch.tensor(first + [2 ** (-4 * (2 * t + 1) / n) for t in range(heads - n)]).double()


def rotated(x, positions, scale, theta):
    half = x.shape[-1] // 2
    rates = torch.tensor([theta ** (-t / half) / scale for t in range(half)], dtype=torch.float64)
    turns = torch.exp(1j * positions[:, None, None] * rates)
    turned = torch.complex(x[..., :half], x[..., half:]) * turns
    return torch.cat([turned.real, turned.imag], -1)


def one_request(
    q, k, v, mask, rounded, *, causal=False, window_left=-1, window_right=-1, sm_scale=None,
    logits_soft_cap=None, pos_encoding_mode="NONE", rope_scale=1, rope_theta=1e4, sinks=None,
    v_scale=1,
):  # fmt: skip
    (queries, heads, dim), keys = q.shape, len(k)
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    p = i + keys - queries
    if pos_encoding_mode == "ROPE_LLAMA":
        q = rounded(rotated(q, p[:, 0], rope_scale, rope_theta))
        k = rounded(rotated(k, j, rope_scale, rope_theta))
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    x = torch.einsum("ihd,jhd->hij", q, k) * (dim**-0.5 if sm_scale is None else sm_scale)
    if logits_soft_cap:
        x = logits_soft_cap * torch.tanh(x / logits_soft_cap)
    if pos_encoding_mode == "ALIBI":
        x = x + alibi_slopes(heads)[:, None, None] * (j - i)
    keep = mask if mask is not None else j <= (p if causal else p + keys + queries)
    if window_left >= 0:
        keep = keep & (j >= p - window_left)
    if window_right >= 0:
        keep = keep & (j <= p + window_right)
    x = x.masked_fill(~keep, -math.inf)
    lse = x.logsumexp(-1)
    if sinks is not None:
        lse = torch.logaddexp(lse, sinks.double().cpu()[:, None])
    weights = rounded((x - lse[..., None]).exp().nan_to_num(0))
    return rounded(rounded(torch.einsum("hij,jhd->ihd", weights, v)) * v_scale), lse.T / math.log(2)


def offsets_of(counts, device="cpu"):
    return int32([0, *itertools.accumulate(counts)], device)


class Requests:
    """Random q, k and v, packed and in shuffled pages whose other slots hold NaN."""

    def __init__(
        self, device, queries, keys, *, dtype=torch.bfloat16, kv_dtype=None,
        heads=(HEADS, KV_HEADS), dims=(DIM, DIM), page_size=PAGE, seed=0,
    ):  # fmt: skip
        self.device, self.queries, self.keys, self.page_size = device, queries, keys, page_size
        self.q = randn(sum(queries), heads[0], dims[0], device=device, seed=seed).to(dtype)
        self.k, self.v = (
            randn(sum(keys), heads[1], dim, device=device, seed=seed + n).to(kv_dtype or dtype)
            for n, dim in enumerate(dims, 1)
        )
        self.qo_indptr, self.kv_indptr = offsets_of(queries, device), offsets_of(keys, device)
        self.types = {"q_data_type": dtype, "kv_data_type": kv_dtype or dtype}
        self.masks = [None] * len(keys)

        pages = [-(-count // page_size) for count in keys]
        self._random = torch.Generator().manual_seed(seed)
        order = torch.randperm(sum(pages) + 2, generator=self._random)[: sum(pages)]
        self._slots = [
            own[j // page_size] * page_size + j % page_size
            for own, count in zip(order.split(pages), keys, strict=True)
            for j in range(count)
        ]
        last = [(count - 1) % page_size + 1 if count else 0 for count in keys]
        self.table = offsets_of(pages, device), order.int().to(device), int32(last, device)

    def in_pages(self, rows):
        shape = len(self.table[1]) + 2, self.page_size, *rows.shape[1:]
        pool = torch.full(shape, math.nan)
        pool.flatten(0, 1)[torch.tensor(self._slots, dtype=torch.long)] = rows.float().cpu()
        return pool.to(rows.dtype).to(self.device)

    def pools(self):
        return self.in_pages(self.k), self.in_pages(self.v)

    def draw_mask(self):
        shapes = zip(self.queries, self.keys, strict=True)
        self.masks = [torch.rand(shape, generator=self._random) < 0.5 for shape in shapes]
        return torch.cat([mask.flatten() for mask in self.masks]).to(self.device)

    def solve(self, rounded=lambda x: x, **options):
        q = self.q.cpu().double().split(self.queries)
        k, v = (x.cpu().double().split(self.keys) for x in (self.k, self.v))
        requests = zip(q, k, v, self.masks, strict=True)
        results = [one_request(*request, rounded, **options) for request in requests]
        return [torch.cat(side) for side in zip(*results, strict=True)]

    def check(self, out, lse=None, *, precision=torch.bfloat16, **options):
        """The error may be twice that of the formula in `precision`, and one more rounding."""
        exact = self.solve(**options)
        plain = self.solve(lambda x: x.to(precision).double(), **options)
        eps = max(torch.finfo(precision).eps / 2, 2**-19)
        assert_near(out, exact[0], plain[0], eps)
        if lse is not None:
            assert lse.dtype == torch.float32
            assert_near(lse, exact[1], plain[1], 2**-17)


def assert_near(found, exact, plain, eps):
    found = found.cpu().double()
    assert found.shape == exact.shape
    is_finite = exact.isfinite()
    assert torch.equal(found[~is_finite], exact[~is_finite])
    if is_finite.any():
        found, exact, plain = found[is_finite], exact[is_finite], plain[is_finite]
        allowed = 2 * (plain - exact).abs().max() + eps * exact.abs().max()
        assert (found - exact).abs().max() <= allowed


def dealt_items(queries, keys, heads, causal, workers):
    """Return each worker's (tile, head, request)."""
    costs, items = [0] * workers, [[] for _ in range(workers)]
    for head, request in itertools.product(range(heads), range(len(queries))):
        tiles = math.ceil(queries[request] / 256)
        for tile in reversed(range(tiles)):
            worker = costs.index(min(costs))
            costs[worker] += keys[request] - (256 * (tiles - 1 - tile) if causal else 0)
            items[worker].append((tile, head, request))
    return items
