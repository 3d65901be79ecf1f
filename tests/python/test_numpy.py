"""NumPy arrays in, NumPy arrays out."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import fulmen
from fulmen import Bias, Dropout, Quantized, RelativeBias, Sequences, masks
from harness import assert_accurate, encode, packed_blocks, randn, random_inputs
from reference import band

NUMPY_TYPES = {
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float32: np.float32,
}


def to_numpy(x):
    return x.float().numpy().astype(NUMPY_TYPES[x.dtype])


def to_results(out, lse):
    return {"out": torch.from_numpy(out.astype(np.float32)), "lse": torch.from_numpy(lse)}


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "arrange",
    [np.copy, read_only, np.asfortranarray, lambda x: np.flip(np.flip(x).copy())],
    ids=["compact", "read_only", "fortran", "negative_strides"],
)
def test_arrays_of_any_layout(dtype, arrange):
    inputs = random_inputs("cpu", dtype, batch=2, queries=37, keys=70, heads=4, kv_heads=2, dim=20)
    q, k, v = (arrange(to_numpy(x)) for x in inputs[:3])

    out, lse = fulmen.attention(q, k, v, mask=masks.causal(), return_lse=True)

    assert (type(out), out.dtype, lse.dtype) == (np.ndarray, q.dtype, np.float32)
    assert_accurate(to_results(out, lse), *inputs, visible=band(37, 70, right=0))


def test_broadcast_and_empty_arrays(dtype):
    q, k, v, dout = random_inputs("cpu", dtype, batch=3, queries=5)
    k, v = k[:1], v[:1]
    shared = [np.broadcast_to(to_numpy(x), q.shape) for x in (k, v)]

    results = to_results(*fulmen.attention(to_numpy(q), *shared, return_lse=True))
    out, lse = fulmen.attention(to_numpy(q), *(x[:, :0] for x in shared), return_lse=True)

    assert_accurate(results, q, k.expand(q.shape), v.expand(q.shape), dout)
    assert not out.any()
    assert (lse == -math.inf).all()


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor], ids=["list", "numpy", "tensor"])
def test_every_mask_gives_the_result_that_it_gives_for_tensors(convert):
    q, k, v, _ = random_inputs("cpu", torch.float32, batch=2, queries=9, keys=14)
    ranges = [[[n // 2, n + 7] for n in range(9)]]
    mask = masks.documents(convert([[8, 6], [3, 9]])) & masks.key_ranges(convert(ranges))
    mask &= masks.padding(convert([14, 10]), side="left")

    out = fulmen.attention(q.numpy(), k.numpy(), v.numpy(), mask=mask)

    assert out.any()
    np.testing.assert_array_equal(out, fulmen.attention(q, k, v, mask=mask).numpy())


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor], ids=["list", "numpy", "tensor"])
def test_packed_arrays(convert):
    inputs = random_inputs("cpu", torch.float32, queries=12, keys=20, heads=2)
    offsets = [0, 3, 12], [0, 15, 20]
    mask = masks.causal() & masks.window(None, 1, align="top_left")

    out, lse = fulmen.attention(
        *(x[0].numpy() for x in inputs[:3]),
        mask=mask,
        sequences=Sequences(*map(convert, offsets)),
        return_lse=True,
    )

    blocks = packed_blocks(*offsets, right=0)
    for block in blocks:
        block.visible &= band(*block.visible.shape[1:], right=1, align="top_left")
    assert_accurate(to_results(out[None], lse[None]), *inputs, visible=blocks)


def test_every_feature_gives_the_result_that_it_gives_for_tensors(dtype):
    inputs = random_inputs("cpu", dtype, batch=2, queries=9, keys=14, heads=2)
    inputs += [randn(*shape, dtype=dtype, seed=7) for shape in ((2, 9, 14), (2, 5), (2,))]

    def results(q, k, v, dout, bias, table, by_head):
        operands = (q[..., :40], q[..., 40:]), (k[..., :40], k[..., 40:]), v
        options = {"bias": (Bias(bias, 0.5), RelativeBias(table)), "mask": bias > -1}
        options |= {"alibi": by_head, "sinks": by_head, "dropout": Dropout(0.5, seed=3)}
        extras = ("lse", "weights", "column_sums", "max_logit")
        out, lse, *more = fulmen.attention(*operands, extras=extras, **options)
        dq, dk, dv, dbias, dsinks = fulmen.attention_backward(
            dout, *operands, out, lse=lse, extras=("bias", "sinks"), **options
        )
        merged = fulmen.merge([(out, lse), (dout, lse - 1)])
        return out, lse, *more, *dq, *dk, dv, *dbias, dsinks, *merged

    for array, tensor in zip(results(*map(to_numpy, inputs)), results(*inputs), strict=True):
        assert array.dtype == NUMPY_TYPES[tensor.dtype]
        torch.testing.assert_close(torch.from_numpy(array.astype(np.float32)).to(tensor), tensor)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "hifloat8"])
def test_8_bit_arrays_give_float32(name):
    *inputs, dout = random_inputs("cpu", queries=9)
    codes, values = zip(*(encode(x, name) for x in inputs), strict=True)
    codes = [x.numpy().view(getattr(ml_dtypes, name, np.uint8)) for x in codes]
    operands = [Quantized(x, 0.5, format=name if name == "hifloat8" else None) for x in codes]

    out, lse = fulmen.attention(*operands, return_lse=True)

    assert out.dtype == np.float32
    assert_accurate(to_results(out, lse), *((x / 2).float() for x in values), dout.float())


def test_dropout_draws_its_seed_from_numpys_global_generator():
    x = np.ones((1, 50, 1, 4), np.float32)

    def two_outputs():
        np.random.seed(1)  # noqa: NPY002
        return [fulmen.attention(x, x, x, dropout=0.5) for _ in range(2)]

    first = two_outputs()

    assert not np.array_equal(*first)
    np.testing.assert_array_equal(first, two_outputs())
