"""PyTorch's own SDPA and varlen_attn, with Fulmen as their flash implementation."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention

import flash_formula as formula
import fulmen
from client_checks import assert_close
from flash_formula import (
    assert_both_passes,
    assert_lse,
    exact,
    inputs,
    offsets_of,
    on_cpu_and_gpu,
    split,
)
from fulmen import _core
from harness import int32, pattern_in, randn, revealing_inputs

aten = torch.ops.aten


@pytest.fixture
def passes(monkeypatch):
    """Activates Fulmen, and lists the passes that it runs."""
    names, run = [], _core.run

    def noting(fields, is_backward, *rest):
        names.append("backward" if is_backward else "forward")
        run(fields, is_backward, *rest)

    monkeypatch.setattr(_core, "run", noting)
    fulmen.integrations.pytorch.activate()
    yield names
    if attention.current_flash_attention_impl() is not None:
        attention.restore_flash_attention_impl()


def heads_second(*tensors):
    return [x.transpose(1, 2) for x in tensors]


@on_cpu_and_gpu
@pytest.mark.parametrize("is_contiguous", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_runs_on_fulmen(passes, device, causal, is_contiguous):
    leaves = inputs(device, (2, 11), (2, 11 if causal else 14))
    q, k, v = (x.contiguous() if is_contiguous else x for x in heads_second(*leaves))

    out = F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.2, enable_gqa=True)

    exact_leaves = exact(*leaves)
    exact_out, _ = formula.dense(*exact_leaves, causal=causal, softmax_scale=0.2)
    assert out.stride() == q.stride()
    assert_both_passes(out.transpose(1, 2), leaves, exact_out, exact_leaves)
    assert passes == ["forward", "backward"]


def test_restoring_gives_pytorch_its_kernels_back(passes):
    q, k, v = inputs("cpu", (1, 4), (1, 4), 4)
    assert attention.current_flash_attention_impl() == "fulmen"
    assert not torch.backends.cuda.cudnn_sdp_enabled()

    fulmen.integrations.pytorch.activate()
    attention.restore_flash_attention_impl()
    F.scaled_dot_product_attention(q, k, v).sum().backward()

    assert passes == []
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("mask_shape", [None, (7, 10), (2, 1, 7, 10)])
def test_on_the_cpu_masks_and_strides_are_pytorchs(passes, mask_shape):
    leaves = inputs("cpu", (2, 7), (2, 10), 4)
    options = {"is_causal": True}
    if mask_shape:
        options = {"attn_mask": randn(*mask_shape, dtype=torch.float32)}
        options["attn_mask"][..., 2, :] = options["attn_mask"][..., 5] = -math.inf
    operator = aten._scaled_dot_product_flash_attention_for_cpu

    out, lse = operator(*heads_second(*leaves), **options)

    # PyTorch keeps float64.
    exact_leaves = exact(*leaves)
    options = {name: x.double() if mask_shape else x for name, x in options.items()}
    exact_out, exact_lse = operator(*heads_second(*exact_leaves), **options)
    assert (out.stride(), lse.stride()) == (exact_out.stride(), exact_lse.stride())
    assert_lse(lse, exact_lse)
    assert_both_passes(out, leaves, exact_out, exact_leaves)
    assert passes == ["forward", "backward"]


@on_cpu_and_gpu
def test_the_cuda_operator_aligns_bottom_right_with_the_declared_strides(passes, device):
    """As torch.nn.attention.bias.causal_lower_right and compiled programs rely on."""
    leaves = inputs(device, (2, 5), (2, 9))
    q, k, v = heads_second(*leaves)
    operator = aten._scaled_dot_product_flash_attention

    results = operator(q.contiguous(), k, v, is_causal=True)

    declared = operator(*(x.to("meta") for x in (q.contiguous(), k, v)), is_causal=True)
    for n in 0, 1, 6, 7, 8:
        assert results[n].stride() == declared[n].stride()
        assert (results[n].shape, results[n].dtype) == (declared[n].shape, declared[n].dtype)
    exact_leaves = exact(*leaves)
    exact_out, exact_lse = formula.dense(*exact_leaves, causal=True)
    assert_lse(results[1], exact_lse)
    assert_both_passes(results[0].transpose(1, 2), leaves, exact_out, exact_leaves)
    assert passes == ["forward", "backward"]


@on_cpu_and_gpu
def test_dropout_has_one_pattern_in_both_passes(passes, device):
    leaves = [x.requires_grad_() for x in revealing_inputs(device, tokens=64, heads=2)[:3]]
    tensors = (x.contiguous() for x in heads_second(*leaves))

    out = aten._scaled_dot_product_flash_attention(*tensors, 0.5)[0].transpose(1, 2)

    kept, exact_leaves = pattern_in(out).cpu().double(), exact(*leaves)
    assert 0.45 < kept.mean() < 0.55
    exact_out, _ = formula.dense(*exact_leaves, multipliers=2 * kept)
    assert_both_passes(out, leaves, exact_out, exact_leaves)
    assert passes == ["forward", "backward"]


@on_cpu_and_gpu
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 1)])
def test_varlen_attn_runs_on_fulmen(passes, device, window):
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    leaves = inputs(device, (14,), (19,), 4)
    cu_q, cu_k = offsets_of([5, 0, 9], device), offsets_of([7, 3, 9], device)

    out, lse = varlen_attn(
        *leaves, cu_q, cu_k, 9, 9, window_size=window, return_aux=AuxRequest(True)
    )

    q, k, v = exact_leaves = exact(*leaves)
    exact_out, exact_lse = formula.packed(
        split(q, cu_q), split(k, cu_k), split(v, cu_k), window_size=window
    )
    assert_lse(lse.detach(), exact_lse)
    assert_both_passes(out, leaves, exact_out, exact_leaves)
    assert passes == ["forward", "backward"]


def test_varlen_attn_out_reads_pages(passes):
    from torch.nn.attention import varlen

    if not hasattr(varlen, "varlen_attn_out"):
        pytest.skip("needs a newer PyTorch")
    q, k, v = (x.detach() for x in inputs("cpu", (5,), (3, 4)))
    cu_q, out = offsets_of([2, 3], "cpu"), torch.full_like(q, math.nan)
    where = {"seqused_k": int32([6, 3], "cpu"), "block_table": int32([[2, 0], [1, -1]], "cpu")}

    varlen.varlen_attn_out(out, q, k, v, cu_q, None, 3, 6, enable_gqa=True, num_splits=1, **where)

    keys, values = ([torch.cat([x[2], x[0, :2]]), x[1, :3]] for x in exact(k, v))
    assert_close("out", out, formula.packed(split(q.double(), cu_q), keys, values)[0], out.dtype)
    assert passes == ["forward"]


@pytest.mark.usefixtures("passes")
def test_the_quantized_overload_takes_descales():
    codes = [x.detach().to(torch.float8_e4m3fn) for x in inputs("cpu", (2, 5), (2, 9))]
    scales = [torch.full((2, 2), x) for x in (0.5, 0.25, 3.0)]

    out = aten._scaled_dot_product_flash_attention.quantized(*heads_second(*codes), *scales)[0]

    values = (x.double() * scale[0, 0] for x, scale in zip(codes, scales, strict=True))
    assert_close("out", out.transpose(1, 2), formula.dense(*values)[0], torch.bfloat16)
