"""Attention over a KV cache, against fp64."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen import masks
from harness import (
    assert_accurate,
    assert_rows,
    int32,
    poisoned_allocations,
    ramp,
    randn,
    random_inputs,
    run,
)
from reference import Block, Reference, band
from serving_problems import Step, same_bytes

# Each combination of these is a kernel to compile.
FEW_KERNELS = {
    "dtype": torch.bfloat16,
    "codes": None,
    "heads": (4, 2),
    "dims": (64, 64),
    "latent": None,
    "with_terms": False,
}


def attend(step):
    operands, layer, shared = step.arguments()
    with poisoned_allocations():
        return fulmen.attention(*operands, return_lse=True, **layer, **shared)


def assert_matches(out, q, k, v, visible=None):
    """For one sequence, whose keys are all of k."""
    visible = band(q.shape[1], k.shape[1]) if visible is None else visible
    reference = Reference(q, k, v, torch.zeros_like(out), None, [Block(visible)])
    assert reference.faults({"out": out}) == []


@pytest.mark.parametrize("seed", range(100))
def test_random_steps(seed):
    step = Step(seed)

    step.check(*attend(step))


@pytest.mark.parametrize("seed", range(16))
def test_random_steps_of_one_model(seed, device):
    step = Step(seed, device, **FEW_KERNELS, mask=["causal", "window", "none", "chunk"][seed % 4])

    step.check(*attend(step))


KINDS = {
    "fp8": {"codes": torch.float8_e4m3fn},
    "latent": {"latent": "whole", "dims": (576, 512), "heads": (16, 1)},
    "latent parts": {"latent": "parts", "dims": (576, 512), "heads": (16, 1)},
    "drafts": {"mask": "recent"},
    "terms": {"with_terms": True},
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_decoding(kind, device):
    paged = {"layout": "paged", "page_size": 16, "appends": True, "rotates": True, "count": 3}
    shape = {"mask": "causal", "packed": False, "most_queries": 4}
    step = Step(1, device, **FEW_KERNELS | paged | shape | KINDS[kind])

    step.check(*attend(step))


def paged(x, page_size, filler):
    """The tokens of (1, tokens, heads, dim) in pages, the last of which ends in `filler`."""
    padding = 0, 0, 0, 0, 0, -x.shape[1] % page_size
    return torch.nn.functional.pad(x[0], padding, value=filler).unflatten(0, (-1, page_size))


@pytest.mark.parametrize("filler", [math.nan, math.inf])
def test_unused_slots_change_nothing(filler, dtype, device):
    q, k, v, _ = ramp(device, dtype, queries=1, keys=128)
    is_used = (torch.arange(128) < torch.tensor([[1], [45]])).to(device)[..., None, None]
    rows = [x.where(is_used, filler) for x in (k, v)]
    pages = [paged(x[:, :13], 4, filler) for x in (k, v)]

    of_rows = fulmen.attention(q.expand(2, -1, -1, -1), *rows, cache=fulmen.Cache([1, 45]))
    of_pages = fulmen.attention(q, *pages, cache=fulmen.Cache([13], [[0, 1, 2, 3]]))

    assert_rows(of_rows.transpose(0, 1), [1, 23])
    assert_rows(of_pages, [7])


@pytest.mark.sanitizer
@pytest.mark.parametrize("extra", [[], [-1, 2**30]], ids=["none", "wild"])
def test_unused_columns_of_the_page_table_change_nothing(extra, device):
    q, k, v, _ = ramp(device, torch.bfloat16, queries=1, keys=17)
    cache = fulmen.Cache(int32([17], device), int32([[1, 0, *extra]], device))

    out = fulmen.attention(q, *(paged(x, 16, math.nan).flip(0) for x in (k, v)), cache=cache)

    assert_rows(out, [9])


def test_tokens_are_appended_beyond_32_bit_offsets(device):
    # The CPU touches only the few pages of this that are used.
    room = torch.empty(2**31 + 1024, dtype=torch.bfloat16, device=device)
    k, v = (room.as_strided((3, 5, 1, 64), (2**30, 64, 64, 1), at) for at in (0, 512))
    q, *old, _ = random_inputs(device, queries=1, keys=5, batch=3)
    new = [randn(3, 3, 1, 64, device=device, seed=seed) for seed in (8, 9)]
    k.copy_(old[0]), v.copy_(old[1])

    out = fulmen.attention(q, k, v, cache=fulmen.Cache(1), new_k=new[0], new_v=new[1])

    for cached, before, added in zip((k, v), old, new, strict=True):
        assert same_bytes(cached, torch.cat([before[:, :1], added, before[:, 4:]], 1))
    assert_matches(out, q, k[:, :4], v[:, :4])


@pytest.mark.sanitizer
def test_tokens_are_appended_to_unaligned_rows(device):
    q, new_k, new_v, _ = random_inputs(device, queries=20, dim=46)
    k, v = (torch.full_like(new_k, math.nan) for _ in range(2))

    steps = [
        fulmen.attention(
            q[:, [t]], k, v, cache=fulmen.Cache(t), new_k=new_k[:, [t]], new_v=new_v[:, [t]]
        )
        for t in range(20)
    ]

    assert same_bytes(k, new_k)
    assert same_bytes(v, new_v)
    assert_matches(torch.cat(steps, 1), q, k, v, band(20, 20, right=0))


@pytest.mark.parametrize("queries", [300, 1])
def test_batch_invariant_bits_depend_on_neither_neighbours_nor_capacity(queries, device):
    q, k, v, _ = random_inputs(device, queries=queries + 63, keys=4096, heads=4, kv_heads=2)
    pools = [torch.cat([paged(x, 16, 0)] * 2) for x in (k, v)]
    table = torch.arange(512, dtype=torch.int32, device=device)[None]

    def first_of(neighbours, columns):
        offsets = [0, *range(queries, queries + neighbours + 1)]
        lengths = [4096, *range(1, neighbours + 1)]
        out, lse = fulmen.attention(
            q[0, : offsets[-1]],
            *pools,
            sequences=fulmen.Sequences(offsets),
            cache=fulmen.Cache(lengths, table[:, :columns].expand(len(lengths), -1)),
            mask=masks.causal(),
            batch_invariant=True,
            return_lse=True,
        )
        return out[:queries], lse[:, :queries]

    alone = first_of(0, 256)
    for other in first_of(63, 256), first_of(0, 512):
        assert all(map(same_bytes, alone, other))
    assert_matches(alone[0][None], q[:, :queries], k, v, band(queries, 4096, right=0))


@pytest.mark.parametrize("queries", [3, 5, 8])
@pytest.mark.parametrize("parents", [[-1, 0, 1, 0, 3], [-1, 0, 0, 1, 2]], ids=["deep", "broad"])
def test_a_tree_of_drafts_ends_at_each_sequences_own_length(parents, queries):
    q, k, v, _ = random_inputs("cpu", queries=queries, keys=40, batch=2)

    out = fulmen.attention(q, k, v, cache=fulmen.Cache([9, 33]), mask=masks.tree(parents))

    among_nodes = torch.eye(5, dtype=torch.bool)
    for node, parent in enumerate(parents):
        among_nodes[node] |= among_nodes[max(parent, 0)]
    for n, keys in enumerate([9, 33]):
        visible = band(keys, keys, right=0)
        visible[0, -5:, -5:] = among_nodes
        own = q[[n]], k[[n], :keys], v[[n], :keys]
        assert_matches(out[[n]], *own, visible[:, -queries:])
        uncached = fulmen.attention(
            *own, mask=masks.causal() & masks.recent(visible[:, -queries:, -5:])
        )
        assert_matches(uncached, *own, visible[:, -queries:])


def test_masks_by_key_and_by_block_count_from_each_sequences_start():
    q, k, v, _ = random_inputs("cpu", queries=4, keys=40, batch=2)
    cache = fulmen.Cache([20, 35], starts=[0, 5])
    hidden = torch.tensor([[0, j % 3] for j in range(30)])
    blocks = torch.tensor([[True, False, True, True], [True, True, False, True]])
    mask = masks.hidden_queries(hidden) & masks.blocks(blocks, (2, 8))

    out = fulmen.attention(q, k, v, cache=cache, mask=mask)

    i, j = torch.arange(4)[:, None], torch.arange(30)
    visible = ((i >= j % 3) & blocks[i // 2, j // 8])[None]
    assert_matches(out[:1], q[:1], k[:1, :20], v[:1, :20], visible[..., :20])
    assert_matches(out[1:], q[1:], k[1:, 5:35], v[1:, 5:35], visible)


def test_a_kept_mask_follows_lengths_that_change_in_place():
    q, k, v, _ = ramp("cpu", torch.float32, queries=1, keys=40)
    lengths, mask = int32([10], "cpu"), masks.causal() & masks.chunk(8)
    cache = fulmen.Cache(lengths)
    assert_rows(fulmen.attention(q, k, v, cache=cache, mask=mask), [9.5])

    lengths.fill_(36)

    assert_rows(fulmen.attention(q, k, v, cache=cache, mask=mask), [34.5])


@pytest.mark.parametrize("way", ["cached", "dense", "packed"])
def test_drafts_that_are_not_copied_are_followed(way):
    q, k, v, _ = ramp("cpu", torch.float32, queries=1, keys=4)
    visible = torch.tensor([False, True])
    options = {
        "cached": {"cache": fulmen.Cache([4])},
        "dense": {},
        "packed": {"sequences": fulmen.Sequences([0, 1], [0, 4])},
    }[way]
    plan = fulmen.plan(mask=masks.recent(visible, copy=False), **options)
    for _ in range(3):
        assert_rows(plan.run(q, k, v), [7 / 3])

    visible.logical_not_()

    assert_rows(plan.run(q, k, v), [2])


def test_batch_invariance_leaves_the_gradients_of_an_uncached_call():
    q, k, v, dout = random_inputs("cpu", queries=9)

    assert_accurate(run(q, k, v, dout, batch_invariant=True), q, k, v, dout)


def test_sequences_share_pages_and_new_tokens_have_their_own_offsets():
    q, k, v, _ = random_inputs("cpu", queries=2, keys=11)
    pools = [
        torch.cat([paged(x[:, :8], 4, 0), torch.zeros_like(paged(x[:, :8], 4, 0))]) for x in (k, v)
    ]
    cache = fulmen.Cache([8, 8], [[0, 1, 2], [0, 1, 3]], new_offsets=[0, 0, 3])

    out = fulmen.attention(q.transpose(0, 1), *pools, cache=cache, new_k=k[0, 8:], new_v=v[0, 8:])

    assert_matches(out[:1], q[:, :1], k[:, :8], v[:, :8])
    assert_matches(out[1:], q[:, 1:], k, v)


@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float8_e4m3fn"])
def test_numpy_arrays_are_a_cache_too(stored):
    q, k, v, _ = random_inputs("cpu", torch.bfloat16, queries=2, keys=6)
    k, v = (x.to(getattr(torch, stored)).bfloat16() for x in (k, v))
    wide = np.float32 if stored == "float32" else ml_dtypes.bfloat16
    arrays = [x.float().numpy().astype(wide) for x in (q, k, v)]
    pools = [np.zeros((4, 2, 1, 64), getattr(ml_dtypes, stored, np.float32)) for _ in range(2)]
    plan = fulmen.plan(cache=fulmen.Cache(np.array([0]), np.array([[3, 0, 1]])))
    out = np.empty((1, 2, 1, 64), np.float32)

    assert plan.run(arrays[0], *pools, new_k=arrays[1], new_v=arrays[2], out=out) is out

    assert np.array_equal(pools[1][[3, 0, 1]].reshape(v.shape).astype(np.float32), v.float())
    assert_matches(torch.from_numpy(out), q, k, v)


def test_explain_counts_the_tiles_of_the_used_lengths_and_appends_nothing(device):
    q, k, v, _ = random_inputs(device, queries=1, keys=5000, batch=2, heads=2)
    before = k.clone()
    cache = fulmen.Cache(int32([0, 2999], device))

    found = fulmen.explain(q, k, v, cache=cache, new_k=q, new_v=q)

    assert found.backward is None
    assert found.forward.tiles_visited == 2 * (1 + math.ceil(3000 / found.forward.key_tile))
    assert torch.equal(k, before)


@pytest.mark.cuda
def test_free_multiprocessors_leave_the_result_right_cuda():
    step = Step(3, "cuda", **FEW_KERNELS, mask="causal")
    operands, layer, shared = step.arguments()

    step.check(
        *fulmen.attention(*operands, return_lse=True, free_multiprocessors=8, **layer, **shared)
    )
