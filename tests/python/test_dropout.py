"""Dropout: one pattern for both passes, drawn from PyTorch's generator or given."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fulmen
from fulmen import Dropout, Sequences, dropout_pattern, masks
from fulmen._dropout import DropoutPart
from harness import assert_accurate, differentiate, pattern_in, random_inputs, revealing_inputs, run
from reference import Terms, band

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def test_the_gradients_follow_the_pattern_that_the_output_shows(device, dtype):
    inputs = revealing_inputs(device, dtype, tokens=128, heads=2)

    results = run(*inputs, mask=masks.causal(), dropout=0.5, extras=("dropout_seed",))

    seed, keep = results.pop("dropout_seed"), pattern_in(results["out"])
    visible = band(128, 128, right=0).to(device)
    assert_accurate(results, *inputs, visible=visible, terms=Terms(dropout=0.5, keep=keep))
    assert torch.equal(keep, dropout_pattern(Dropout(0.5, seed=seed), keep.shape) & visible)


def test_a_part_of_a_problem_draws_the_whole_ones_pattern(device):
    inputs = random_inputs(device, queries=128, batch=2, heads=2, dim=128)
    part = DropoutPart(0.5, seed=7, first_query=48, first_key=16, heads_before=1, heads_after=2)

    results = run(*inputs, dropout=part)

    whole = dropout_pattern(Dropout(0.5, seed=7), (2, 5, 176, 144))
    keep = torch.from_numpy(whole[:, 1:3, 48:, 16:]).to(device)
    assert_accurate(results, *inputs, terms=Terms(dropout=0.5, keep=keep))
    with pytest.raises(ValueError, match="dropout_first_key is 8, but must be a multiple of 16"):
        fulmen.attention(*inputs[:3], dropout=DropoutPart(0.5, seed=7, first_key=8))


def test_the_seed_comes_from_pytorchs_generator(device):
    q, k, v, _ = revealing_inputs(device, tokens=64)

    def two_outputs():
        torch.manual_seed(3)
        return [fulmen.attention(q, k, v, dropout=0.5) for _ in range(2)]

    first, again = two_outputs(), two_outputs()

    assert not torch.equal(*first)
    assert all(torch.equal(a, b) for a, b in zip(first, again, strict=True))


def test_calls_that_draw_no_pattern_leave_the_generator_alone():
    q, k, v, _ = revealing_inputs("cpu", tokens=8)
    before = torch.get_rng_state()

    fulmen.explain(q, k, v, dropout=0.5)
    fulmen.attention(q, k, v, dropout=Dropout(0.5, seed=1))
    _, seed = fulmen.attention(q, k, v, dropout=0, extras="dropout_seed")

    assert seed is None
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("how", ["plain", "reentrant", "aot_eager", "inductor"])
def test_checkpointing_recomputes_the_same_pattern(device, how):
    if (device, how) == ("cpu", "inductor"):
        pytest.skip("Inductor takes too long to compile its generator in C++")
    inputs = revealing_inputs(device, tokens=64)

    def twice(q, k, v):
        return [fulmen.attention(q, k, v, dropout=0.5) for _ in range(2)]

    def checkpointed(q, k, v):
        return checkpoint(lambda *x: tuple(twice(*x)), q, k, v, use_reentrant=how == "reentrant")

    # On a GPU, a compiled checkpoint draws from a generator of its own.
    has_own_generator = how == "inductor" or (how == "aot_eager" and device == "cuda")
    outcomes = []
    for function in [checkpointed] if has_own_generator else [checkpointed, twice]:
        if how in ("aot_eager", "inductor"):
            function = torch.compile(function, fullgraph=True, backend=how)
        q, k, v = (x.clone().requires_grad_() for x in inputs[:3])
        torch.manual_seed(5)
        first, out = function(q, k, v)
        torch.autograd.backward((first, out), (0 * inputs[3], inputs[3]))

        assert not torch.equal(first, out)
        results = {"out": out, "dq": q.grad, "dv": v.grad}
        assert_accurate(results, *inputs, terms=Terms(dropout=0.5, keep=pattern_in(out)))
        outcomes.append(v.grad)
    assert torch.equal(outcomes[0], outcomes[-1])


def test_heads_of_2_to_the_32_scores_draw_different_patterns():
    dropout = Dropout(0.5, seed=7)
    corners = [
        dropout_pattern(dropout, (1, 2, 64, 64), first_query=query, first_key=key)[0]
        for query in (0, 65472)
        for key in (0, 65472)
    ]

    squares = np.concatenate(corners).reshape(8, -1)
    agreement = (squares[:, None] == squares).mean(2) - np.eye(8) / 2
    assert np.abs(agreement - 0.5).max() < 0.04  # Five standard deviations.


def test_both_passes_agree_at_the_far_end_of_2_to_the_32_scores(device):
    tokens, last = 65536, slice(-64, None)
    end = [x.expand(-1, -1, 2, -1) for x in revealing_inputs(device, tokens=64)]
    inputs = [x.new_zeros(1, tokens, 2, 64) for x in end]
    for x, own in zip(inputs, end, strict=True):
        x[:, last] = own
    ranges = torch.zeros(tokens, 2, dtype=torch.int32)
    ranges[last] = torch.tensor([tokens - 64, tokens])
    dropout = Dropout(0.5, seed=7)

    results = differentiate(
        fulmen.attention, *inputs, mask=masks.key_ranges(ranges), dropout=dropout
    )

    results = {name: results[name][:, last] for name in ("out", "dq", "dv")}
    keep = pattern_in(results["out"])
    corner = dropout_pattern(dropout, keep.shape, first_query=tokens - 64, first_key=tokens - 64)
    assert np.array_equal(keep.cpu(), corner)
    assert not torch.equal(keep[0, 0], keep[0, 1])
    assert_accurate(results, *end, terms=Terms(dropout=0.5, keep=keep))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_the_share_that_is_dropped_is_p(p):
    kept = dropout_pattern(Dropout(p, seed=11, offset=2**40), (2, 2, 500, 500))

    assert abs(1 - kept.mean() - p) < 5.5 * (p * (1 - p) / kept.size) ** 0.5


def test_seeds_and_offsets_have_64_bits_however_they_are_written():
    def pattern(**seed):
        return np.asarray(dropout_pattern(Dropout(0.5, **seed), (1, 1, 16, 16))).tobytes()

    assert pattern(seed=2**64 - 1, offset=3) == pattern(seed=-1, offset=3)
    assert pattern(seed=torch.tensor([-1, 3])) == pattern(seed=np.uint64(2**64 - 1), offset=3)
    words = [(0, 0), (1, 0), (2**63, 0), (0, 1), (0, 2**62)]
    assert len({pattern(seed=seed, offset=offset) for seed, offset in words}) == len(words)


def test_a_packed_sequence_draws_the_pattern_of_its_row_in_a_batch(device):
    q, k, v, _ = revealing_inputs(device, tokens=64, batch=3, heads=2)
    dropout = Dropout(0.3, seed=1)

    packed = fulmen.attention(
        *(x.flatten(0, 1) for x in (q, k, v)),
        sequences=Sequences([0, 64, 128, 192]),
        dropout=dropout,
    )

    assert torch.equal(packed.view(q.shape) != 0, fulmen.attention(q, k, v, dropout=dropout) != 0)


def test_dropping_everything_leaves_zeros_and_the_lse(device):
    inputs = random_inputs(device, queries=20)

    results = run(*inputs, dropout=1)

    assert_accurate({"lse": results.pop("lse")}, *inputs)
    assert not any(x.any() for x in results.values())


@pytest.mark.parametrize("keys", [1, 8, 13])
def test_bits_are_read_from_the_least_significant(device, keys):
    q, k, v, _ = revealing_inputs(device, tokens=64)
    bits = torch.tensor([[0b10000101, 0b11110010], [0b110, 1]], dtype=torch.uint8, device=device)
    kept = [[1, 0, 1, 0, 0, 0, 0, 1, 0, 1, 0, 0, 1], [0, 1, 1, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0]]
    dropout = Dropout(0.5, keep_bits=bits[:, : (keys + 7) // 8])

    out = fulmen.attention(q[:, :2], k[:, :keys], v[:, :keys], dropout=dropout)

    assert pattern_in(out)[0, 0, :, :keys].int().tolist() == [row[:keys] for row in kept]
