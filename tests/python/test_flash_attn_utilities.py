"""flash_attn's padding and rotary utilities."""

import pytest
import torch

import flash_formula as formula
from client_checks import assert_close
from flash_formula import assert_both_passes, exact, noise, on_cpu_and_gpu, split
from fulmen.compat.flash_attn import bert_padding
from fulmen.compat.flash_attn.layers import rotary
from fulmen.compat.flash_attn.ops.triton.rotary import apply_rotary
from harness import int32


@on_cpu_and_gpu
def test_unpadding_and_padding(device):
    x = noise(device, 3, 4, 2, 5, seed=0).requires_grad_()
    used = torch.tensor([[0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 0, 0]], device=device)
    unused = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0], [0, 0, 0, 0]], device=device)

    rows, indices, offsets, longest, counts = bert_padding.unpad_input(x, used, unused)
    padded = bert_padding.pad_input(rows, indices.int(), 3, 4)

    assert indices.tolist() == [1, 2, 3, 8, 9]
    assert (offsets.tolist(), longest, counts.tolist()) == ([0, 3, 3, 5], 3, [2, 0, 2])
    assert offsets.dtype == counts.dtype == torch.int32
    kept = (used + unused)[..., None, None].to(x).expand_as(x)
    assert torch.equal(padded, x * kept)
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0], kept)
    with pytest.raises(ValueError, match=r"The mask is \[3, 3\]"):
        bert_padding.unpad_input(x, used[:, :3])


def test_unpadding_concatenated_sequences_and_gathering():
    x = torch.arange(8.0).view(2, 4, 1).requires_grad_()
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])

    rows, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, lengths
    )
    chosen, whole = bert_padding.index_first_axis_residual(x, torch.tensor([1]))

    assert rows[:, 0].tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (offsets.tolist(), longest) == ([0, 1, 3, 7], 4)
    assert torch.equal(bert_padding.index_first_axis(x, torch.tensor([1])), x[1:])
    assert torch.autograd.grad(chosen.sum() + whole.sum(), x)[0][:, 0, 0].tolist() == [1, 2]


def turned(sequences, cos, sin, firsts, interleaved):
    pairs = zip(sequences, firsts, strict=True)
    return [formula.rotated(x, cos, sin, p + torch.arange(len(x)), interleaved) for x, p in pairs]


@on_cpu_and_gpu
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("firsts", [[2, 2], [4, 1]])
@pytest.mark.parametrize("is_packed", [False, True])
def test_apply_rotary_emb(device, interleaved, inplace, firsts, is_packed):
    x = noise(device, *((10,) if is_packed else (2, 5)), 3, 12, seed=0).requires_grad_()
    before, (y,), (cos, sin) = x.detach().clone(), exact(x), formula.tables(device, 11, 4)
    options = {"interleaved": interleaved, "inplace": inplace}
    options["seqlen_offsets"] = 2 if firsts == [2, 2] else int32(firsts, device)
    if is_packed:
        options |= {"cu_seqlens": int32([0, 3, 10], device), "max_seqlen": 7}

    out = rotary.apply_rotary_emb(x, cos, sin, **options)

    assert torch.equal(x, out if inplace else before)
    sequences = split(y, options["cu_seqlens"]) if is_packed else y
    expected = torch.cat(turned(sequences, cos, sin, firsts, interleaved)).view(y.shape)
    assert_both_passes(out, [x], expected, [y])
    back = apply_rotary(out, cos, sin, conjugate=True, **options)
    assert_close("turned back", back, y, x.dtype)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_forms(interleaved):
    x, (cos, sin) = noise("cpu", 2, 5, 3, 8, seed=0), formula.tables("cpu", 5, 4)
    quarter = torch.zeros(5, 4), torch.ones(5, 4)

    for result, tables in (
        (rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), (cos, sin)),
        (rotary.rotate_half(x, interleaved), quarter),
    ):
        expected = torch.stack(turned(x.double(), *tables, [0, 0], interleaved))
        assert_close("out", result, expected, x.dtype)


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["qkv", "heads", "q and kv"])
def test_the_module(form, scale_base):
    x = noise("cpu", 2, 5, 3, 2, 12, seed=0).requires_grad_()
    (y,) = exact(x)
    module = rotary.RotaryEmbedding(8, base=100, scale_base=scale_base)
    with torch.inference_mode():
        module(torch.zeros(1, 8, 3, 1, 12))

    if form == "qkv":
        out = module(x * 1, seqlen_offset=3)
    elif form == "heads":
        options = {"seqlen_offset": int32([3, 3], "cpu"), "max_seqlen": 8, "num_heads_q": 2}
        out = module((x * 1).flatten(2, 3), **options).view(x.shape)
    else:
        q, kv = (x * 1).split([1, 2], 2)
        q, kv = module(q[:, :, 0], kv, seqlen_offset=3)
        out = torch.cat([q[:, :, None], kv], 2)

    position, pair = torch.arange(8.0).double()[:, None], torch.arange(4.0).double()
    angle = position / 100 ** (pair / 4)
    size = ((2 * pair + 3.2) / 11.2) ** ((position - 4) / scale_base) if scale_base else 1
    q, k = (
        torch.stack(turned(y[:, :, n], angle.cos() * s, angle.sin() * s, [3, 3], False))
        for n, s in enumerate((size, 1 / size))
    )
    assert_both_passes(out, [x], torch.stack([q, k, y[:, :, 2]], 2), [y])


def test_positions_past_the_tables():
    x, (cos, sin) = noise("cpu", 1, 5, 1, 8, seed=0), formula.tables("cpu", 6, 4)

    with pytest.raises(ValueError, match="5 tokens from position 2 on do not fit the 6"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    out = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=torch.tensor([2]))

    assert (out == x).all(3).flatten().tolist() == [False] * 4 + [True]
