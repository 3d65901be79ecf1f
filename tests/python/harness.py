"""Runs Fulmen on hostile memory and compares it with the reference."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import torch

import fulmen
from reference import Block, Reference, band

# Without its caching allocator, PyTorch leaves the bounds to compute-sanitizer, which margins would
# blind.
MARGIN_BYTES = 0 if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 512
POISON = 0xFF  # NaN in every float type.


@contextlib.contextmanager
def poisoned_allocations():
    """Fill Fulmen's outputs and workspaces with NaN, and check that it keeps inside them."""
    buffers = []

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            model = allocate(*args, **kwargs)
            size = model.untyped_storage().nbytes() + 2 * MARGIN_BYTES
            buffers.append(torch.full((size,), POISON, dtype=torch.uint8, device=model.device))
            offset = MARGIN_BYTES // model.element_size()
            return model.set_(buffers[-1].untyped_storage(), offset, model.shape, model.stride())

        return poisoned

    with (
        mock.patch.object(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty)),
        mock.patch.object(torch, "empty_like", poisoning(torch.empty_like)),
    ):
        yield
    assert buffers, "Fulmen allocates in a way that this harness does not poison"
    for n, buffer in enumerate(buffers):
        size = len(buffer) - 2 * MARGIN_BYTES
        for side, margin in (
            ("before", buffer[:MARGIN_BYTES]),
            ("after", buffer[size + MARGIN_BYTES :]),
        ):
            assert (margin == POISON).all(), f"a write {side} allocation {n}, of {size} bytes"


def randn(*shape, device="cpu", dtype=torch.bfloat16, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def random_inputs(
    device, dtype=torch.bfloat16, *, queries, keys=None, batch=1, heads=1, kv_heads=None, dim=64
):
    """Return q, k, v and dout."""
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    q_shape, k_shape = (batch, queries, heads, dim), (batch, keys, kv_heads, dim)
    return [
        randn(*shape, device=device, dtype=dtype, seed=seed)
        for seed, shape in enumerate((q_shape, k_shape, k_shape, q_shape))
    ]


def ramp(device, dtype, *, queries, keys):
    """q = 0 and v[j] = j + 1, so that an output is the mean of j + 1 over the keys seen."""
    q, k, v, dout = random_inputs(device, dtype, queries=queries, keys=keys)
    return q.zero_(), k, v.copy_(torch.arange(1, keys + 1)[:, None, None]), dout


def differentiate(attention, q, k, v, dout, dlse=None, **options):
    """Return out, lse, dq, dk and dv by name."""
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out, lse = attention(*leaves, return_lse=True, **options)
    outputs, seeds = ((out,), (dout,)) if dlse is None else ((out, lse), (dout, dlse))
    dq, dk, dv = torch.autograd.grad(outputs, leaves, seeds)
    return {"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv}


def run(q, k, v, dout, dlse=None, **options):
    with poisoned_allocations():
        return differentiate(fulmen.attention, q, k, v, dout, dlse, **options)


def run_forward(q, k, v, **options):
    with poisoned_allocations():
        return fulmen.attention(q, k, v, **options)


def assert_accurate(results, q, k, v, dout, dlse=None, *, visible=None, scale=None, **kind):
    """`visible` is a tensor, a list of blocks, or None for no mask."""
    visible = band(q.shape[1], k.shape[1]) if visible is None else visible
    blocks = visible if isinstance(visible, list) else [Block(visible)]
    faults = Reference(q, k, v, dout, dlse, blocks, scale, **kind).faults(results)
    assert not faults, "\n".join(faults)


def assert_rows(out, expected):
    """Every channel of token i of `out` is expected[i], to within one unit in the last place."""
    expected = torch.tensor(expected).double()[None, :, None, None].expand(out.shape)
    torch.testing.assert_close(
        out.cpu().double(), expected, rtol=torch.finfo(out.dtype).eps, atol=0
    )


def packed_blocks(q_offsets, k_offsets=None, q_lengths=None, k_lengths=None, **window):
    blocks = []
    k_offsets = k_offsets or q_offsets
    for n in range(len(q_offsets) - 1):
        queries = q_lengths[n] if q_lengths else q_offsets[n + 1] - q_offsets[n]
        keys = k_lengths[n] if k_lengths else k_offsets[n + 1] - k_offsets[n]
        blocks.append(
            Block(
                band(queries, keys, **window),
                queries=slice(q_offsets[n], q_offsets[n] + queries),
                keys=slice(k_offsets[n], k_offsets[n] + keys),
            )
        )
    return blocks


def poison_gaps(blocks, q, k, v, dout, dlse=None):
    """Put NaN in the tokens that no block has."""
    q_gaps, k_gaps = (torch.ones(x.shape[1], dtype=torch.bool) for x in (q, k))
    for block in blocks:
        q_gaps[block.queries] = False
        k_gaps[block.keys] = False
    for x, gaps in (q, q_gaps), (dout, q_gaps), (k, k_gaps), (v, k_gaps):
        x.masked_fill_(gaps.to(x.device)[:, None, None], math.nan)
    if dlse is not None:
        dlse.masked_fill_(q_gaps.to(dlse.device), math.nan)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def run_python(source):
    """Run a script in a fresh interpreter, and return what it prints."""
    path = [str(Path(fulmen.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout
