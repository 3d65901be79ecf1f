"""fulmen.compat.paddle, under Paddle's autograd, against each mask's own definition."""

import inspect
import math
import weakref
from itertools import pairwise

import pytest
import torch

import fulmen
from client_checks import assert_close, exact_gradients
from harness import randn

paddle = pytest.importorskip("paddle")
ours = fulmen.compat.paddle

N = 24
ROW, COLUMN = torch.arange(N)[:, None], torch.arange(N)


@pytest.fixture(autouse=True)
def on_device(device):
    if device == "cuda" and not paddle.is_compiled_with_cuda():
        pytest.skip("needs Paddle for GPUs")
    paddle.set_device("gpu" if device == "cuda" else "cpu")


@pytest.fixture(params=[2, 3])
def version(request, monkeypatch):
    name = "FLAGS_flash_attn_version"
    monkeypatch.setenv(name, str(request.param))
    has_flag = paddle.is_compiled_with_cuda()
    if has_flag:
        paddle.set_flags({name: request.param})
    yield request.param
    if has_flag:
        paddle.set_flags({name: 2})


def to_paddle(x, dtype=torch.float32):
    if not x.is_floating_point():
        return paddle.to_tensor(x.numpy(), "int32")
    return paddle.to_tensor(x.detach().float().numpy()).astype(str(dtype).removeprefix("torch."))


def to_torch(x):
    return torch.tensor(x.astype("float32").numpy())


def leaves_of(queries=N, keys=N, batch=(2,)):
    shapes = (queries, 4, 16), (keys, 2, 16), (keys, 2, 16)
    drawn = [randn(*batch, *shape, seed=seed).double() for seed, shape in enumerate(shapes)]
    return [((x * 32).round() / 32).requires_grad_() for x in drawn]


def formula(q, k, v, keep, scale=0.25, factors=1):
    """Return out, the LSE and the weights. Query heads 2 h and 2 h + 1 read key head h."""
    q, k, v = (x.transpose(-2, -3) for x in (q, *[y.repeat_interleave(2, -2) for y in (k, v)]))
    s = (q @ k.mT * scale).masked_fill(~keep, -math.inf)
    p = s.masked_fill(~keep.any(-1, keepdim=True), 0).softmax(-1) * keep
    return ((p * factors) @ v).transpose(-2, -3), s.detach().logsumexp(-1), p.detach()


def check(function, leaves, exact, dtype=torch.float32):
    """`function` returns the output, or a sequence that starts with it."""
    inputs = [to_paddle(x, dtype) for x in leaves]
    for x in inputs:
        x.stop_gradient = False
    dout = randn(*exact.shape, seed=9)

    results = function(*inputs)
    out = results if paddle.is_tensor(results) else results[0]
    gradients = paddle.grad(out, inputs, to_paddle(dout, dtype))

    assert out.dtype == inputs[0].dtype
    assert_close("out", to_torch(out), exact, dtype)
    for n, wanted in enumerate(exact_gradients(exact, leaves, dout)):
        assert_close(f"gradient {n}", to_torch(gradients[n]), wanted, dtype)
    return results


@pytest.mark.parametrize("name", ours.__all__)
def test_the_signatures_are_paddles(name):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    theirs = getattr(paddle.nn.functional.flash_attention, name)

    assert parameters(getattr(ours, name)) == parameters(theirs)


def test_the_version_decides_the_causal_diagonal(dtype, version):
    leaves, keep = leaves_of(9, N), ROW[:9] + (N - 9 if version == 3 else 0) >= COLUMN

    _, softmax = check(
        lambda *qkv: ours.flash_attention(*qkv, causal=True, softmax_scale=0.5),
        leaves,
        formula(*leaves, keep, 0.5)[0],
        dtype,
    )

    assert softmax is None


def test_agrees_with_paddles_own_function_on_the_cpu(device):
    if device != "cpu":
        pytest.skip("Paddle's GPU kernels take no float32")
    q, k, v = (to_paddle(randn(2, N, 4, 16, seed=seed)) for seed in range(3))

    theirs = paddle.nn.functional.flash_attention.flash_attention(q, k, v, causal=True)[0]
    out = ours.flash_attention(q, k, v, causal=True)[0]

    assert_close("out", to_torch(out), to_torch(theirs).double(), torch.float32)


def test_views_of_a_packed_tensor_are_read_in_place(monkeypatch):
    qkv = randn(2, N, 8, 16).double().requires_grad_()
    run, seen = fulmen._core.run, []

    def spy(fields, *rest):
        seen.append([fields[name].data_ptr() for name in "qkv"])
        run(fields, *rest)

    def function(x):
        out = ours.flash_attention(x[:, :, :4], x[:, :, 4:6], x[:, :, 6:])
        assert seen == [[x.data_ptr() + 4 * 16 * head for head in (0, 4, 6)]]
        return out

    monkeypatch.setattr(fulmen._core, "run", spy)
    check(function, [qkv], formula(*qkv.split([4, 2, 2], 2), ROW + COLUMN >= 0)[0])


def test_only_some_inputs_need_gradients():
    leaves = leaves_of()
    q, k, _ = (to_paddle(x) for x in leaves)

    check(
        lambda v: ours.flash_attention(q, k, v), leaves[2:], formula(*leaves, ROW + COLUMN >= 0)[0]
    )


def test_a_graph_that_is_dropped_frees_its_tensors(monkeypatch):
    q = to_paddle(leaves_of()[0])
    q.stop_gradient = False
    apply, contexts = ours._Attention.apply, []

    class Fields(dict):
        def __or__(self, other):
            joined = Fields({**self, **other})
            contexts.append(weakref.ref(joined))
            return joined

    monkeypatch.setattr(ours._Attention, "apply", lambda *x: apply(*x[:3], Fields(x[3]), x[4]))
    out = ours.flash_attention(q, q, q)
    assert contexts[0]() is not None
    del out

    assert contexts[0]() is None


def test_double_backward_is_refused():
    q = to_paddle(leaves_of()[0])
    q.stop_gradient = False

    with pytest.raises(Exception, match="double backward"):
        paddle.grad(ours.flash_attention(q, q, q)[0].sum(), q, create_graph=True)


def test_unpadded_sequences_align_top_left(dtype, version):
    leaves, offsets = leaves_of(18, 21, batch=()), ([0, 5, 5, 14, 18], [0, 7, 10, 19, 21])
    parts = [
        formula(leaves[0][a:b], *[x[c:d] for x in leaves[1:]], COLUMN[: d - c] <= ROW[: b - a], 0.5)
        for (a, b), (c, d) in zip(*map(pairwise, offsets), strict=True)
    ]
    cu = [to_paddle(torch.tensor(x)) for x in offsets]

    _, softmax = check(
        lambda *qkv: ours.flash_attn_unpadded(*qkv, *cu, 9, 9, 0.5, 0.0, True, True),
        leaves,
        torch.cat([part[0] for part in parts]),
        dtype,
    )

    assert softmax.shape == [4, 4, 128, 128]
    assert_close("softmax", to_torch(softmax)[0, :, :5, :7], parts[0][2], dtype)


def test_the_softmax_is_negative_where_dropout_dropped():
    leaves, keep = leaves_of(), COLUMN <= ROW
    fixed = paddle.to_tensor([7, 64], "int64")

    def function(*qkv):
        return ours.flash_attention(*qkv, 0.25, True, True, fixed_seed_offset=fixed)

    softmax = to_torch(function(*map(to_paddle, leaves))[1])[..., :N, :N]
    exact, _, weights = formula(*leaves, keep, factors=(softmax > 0) / 0.75)

    check(function, leaves, exact)
    assert_close("softmax", softmax.abs(), weights, torch.float32)
    assert (softmax[..., keep] < 0).float().mean().item() == pytest.approx(0.25, abs=0.05)


@pytest.mark.parametrize("rng_name", ["", "fulmen"])
def test_drawn_seeds_follow_paddles_generators(rng_name):
    qkv = [to_paddle(x) for x in leaves_of()]
    core = paddle.base.core
    try:
        named = core.get_random_seed_generator("fulmen")
    except RuntimeError:
        named = core.set_random_seed_generator("fulmen", 0)

    def call(**options):
        options |= {"dropout": 0.5, "rng_name": rng_name, "return_seed_offset": True}
        out, seed_offset = ours.flashmask_attention(*qkv, **options)
        return out.tolist(), seed_offset

    def two_calls():
        (named.manual_seed if rng_name else paddle.seed)(3)
        return call(), call()

    (first, seed_offset), (second, _) = two_calls()

    assert first != second
    assert [out for out, _ in two_calls()] == [first, second]
    assert call(fixed_seed_offset=seed_offset)[0] == first
    assert call(training=False)[0] == ours.flashmask_attention(*qkv).tolist()


def standard_masks():
    """For each: whether it is causal, its columns for key j, and which scores it stands for."""
    i, j, n, zero = ROW, COLUMN, torch.full((N,), N), torch.zeros(N).long()
    edges = torch.tensor([0, 7, 16, N])
    document = torch.bucketize(j, edges, right=True) - 1
    s, e, own = edges[document], edges[document + 1], document[:, None] == document
    is_causal, is_global, in_span = j <= i, j < 3, (j >= 5) & (j < 11)
    last_row = j + 1 + (randn(N).abs() * 9).long()
    return {
        "full": (False, [n, zero], i + j >= 0),
        "causal": (True, [n], is_causal),
        "sliding window": (True, [j + 5], is_causal & (i - j < 5)),
        "causal document": (True, [e], is_causal & own),
        "document": (False, [e, s], own),
        "shared question": (True, [e.where(document > 0, n)], is_causal & (own | (document == 0))),
        "global tokens and window": (
            False,
            [(j + 5).where(~is_global, n), n, 3 * ~is_global, (j - 2) * ~is_global],
            is_global | (i < 3) | ((i - 4 <= j) & (j <= i + 2)),
        ),
        "causal blockwise": (True, [e, n.where(document == 2, 16)], is_causal & (own | (i >= 16))),
        "prefix": (False, [n, j * (j >= 9)], is_causal | (j < 9)),
        "prefix per document": (False, [e, s.where(j < s + 3, j)], own & (is_causal | (j < s + 3))),
        "QK-sparse": (
            True,
            [j.where(in_span, n), n.where(~in_span, 11)],
            is_causal & ~(in_span & (i < 11)),
        ),
        "hash-sparse": (True, [(j // 5 + 1) * 5], is_causal & (i // 5 == j // 5)),
        "random eviction": (True, [last_row], is_causal & (i < last_row)),
    }


@pytest.mark.parametrize("name", standard_masks())
def test_standard_flashmasks(name):
    causal, columns, keep = standard_masks()[name]
    indices = to_paddle(torch.stack(columns, 1).clamp(0, N).expand(2, 1, N, -1))
    leaves = leaves_of()

    check(
        lambda *qkv: ours.flashmask_attention(*qkv, indices, causal=causal),
        leaves,
        formula(*leaves, keep)[0],
    )


@pytest.mark.parametrize("heads", [2, 4])
def test_flashmask_for_each_head_with_empty_rows(version, heads):
    leaves = leaves_of(N, 15)
    indices = (randn(2, heads, 15, 2).abs() * 15).long()
    indices[0, 0, 0] = torch.tensor([0, 3])
    start, end = indices.repeat_interleave(4 // heads, 1)[:, :, None].unbind(-1)
    keep = (COLUMN[:15] <= ROW + (15 - N if version == 3 else 0)) & ~((start <= ROW) & (end > ROW))
    exact, exact_lse, _ = formula(*leaves, keep)

    _, lse = check(
        lambda *qkv: ours.flashmask_attention(
            *qkv, to_paddle(indices), causal=True, return_softmax_lse=True
        ),
        leaves,
        exact,
    )

    assert exact_lse.isinf().any()
    exact_lse[exact_lse.isinf()] = math.inf if version == 2 else -math.inf
    torch.testing.assert_close(to_torch(lse), exact_lse.float())


@pytest.mark.parametrize(
    ("size", "causal", "left", "right"), [(3, False, 3, 3), ((5, 1), False, 5, 1), (4, True, 4, 0)]
)
def test_window_size(size, causal, left, right):
    leaves, keep = leaves_of(), (ROW - left <= COLUMN) & (ROW + right >= COLUMN)

    check(
        lambda *qkv: ours.flashmask_attention(*qkv, causal=causal, window_size=size),
        leaves,
        formula(*leaves, keep)[0],
    )


def test_block_mask():
    leaves, blocks = leaves_of(200, 300), (randn(2, 2, 2, 3) > -0.5).long()
    i, j = torch.arange(200)[:, None], torch.arange(300)
    keep = blocks.bool().repeat_interleave(2, 1)[:, :, i // 128, j // 128] & (i < 190)
    indices = to_paddle(torch.tensor([190, 0]).expand(2, 2, 300, 2))

    check(
        lambda *qkv: ours.flashmask_attention(
            *qkv, indices, block_mask=to_paddle(blocks), softmax_scale=0.125
        ),
        leaves,
        formula(*leaves, keep, 0.125)[0],
    )


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (1, {}, "extent 2 or 4"),
        (4, {"causal": True}, "extent 1 or 2"),
        (2, {"window_size": 3}, "either window_size or"),
        (2, {"dropout": 1.5}, "dropout is 1.5"),
        (2, {"dropout": 0.5, "fixed_seed_offset": (1, 2)}, "fixed_seed_offset must be"),
        (2, {"block_mask": 1}, "block_mask must be"),
    ],
)
def test_bad_arguments_are_named(columns, options, message):
    indices = to_paddle(torch.zeros(2, 1, N, columns).long())

    with pytest.raises((TypeError, ValueError), match=message):
        ours.flashmask_attention(*map(to_paddle, leaves_of()), indices, **options)
