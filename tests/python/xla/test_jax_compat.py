"""fulmen.compat.jax, against JAX's and Flax's own attention."""

import inspect
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fulmen
from harness import assert_accurate, random_inputs
from reference import band

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax_harness import to_jax, to_torch  # noqa: E402

ours = fulmen.compat.jax.dot_product_attention


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(found, expected):
    """Both sides are float32 sums of at most a few hundred terms near 1."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, rtol=2e-5, atol=2e-5, strict=True)


def test_the_signature_starts_with_jaxs():
    def of(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    theirs = of(jax.nn.dot_product_attention)

    assert of(ours)[: len(theirs)] == theirs


CASES = {
    "causal": {"is_causal": True, "scale": np.float64(0.3), "return_residual": True},
    "window and mask": {"local_window_size": (3, 1), "mask": np.arange(14) != 2},
    "lengths": {
        "query_seq_lengths": np.array([4, 10], np.int32),
        "key_value_seq_lengths": np.array([14, 9], np.int32),
        "local_window_size": 5,
    },
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_are_jaxs(cpu, name):
    arrays = normal(2, 10, 4, 8), normal(2, 14, 2, 8, seed=1), normal(2, 14, 2, 8, seed=2)

    def both(function):
        out, pull_back = jax.vjp(partial(function, **CASES[name]), *arrays, normal(4, 10, 14))
        return out, pull_back(jax.tree.map(lambda x: normal(*x.shape, seed=3), out))

    assert_close(*jax.jit(lambda: (both(ours), both(jax.nn.dot_product_attention)))())


def test_one_sequence_with_a_traced_scale(cpu):
    x = normal(10, 4, 8)

    def both(scale):
        return [f(x, x, x, scale=scale) for f in (ours, jax.nn.dot_product_attention)]

    assert_close(*jax.jit(both)(0.2))


def test_causal_attention_with_lengths_keeps_the_accuracy_rule(device):
    q, k, v, dout = random_inputs("cpu", queries=40, keys=70, batch=2, heads=2)
    lengths = torch.tensor([70, 9], dtype=torch.int32)

    def attend(q, k, v, lengths):
        return ours(q, k, v, is_causal=True, key_value_seq_lengths=lengths)

    out = jax.jit(attend)(*map(to_jax, (q, k, v, lengths)))

    visible = band(40, 70, right=0, align="top_left") & (torch.arange(70) < lengths[:, None, None])
    assert_accurate({"out": to_torch(out)}, q, k, v, dout, visible=visible)


def test_linen_trains_as_with_its_own_attention_even_with_dropout(cpu):
    nn = pytest.importorskip("flax.linen")
    x, key = normal(2, 3, 10, 16), jax.random.key(0)
    layer = partial(nn.MultiHeadDotProductAttention, 2, dropout_rate=0.3, deterministic=False)
    shapes = jax.eval_shape(layer().init, key, x)
    parameters = jax.tree.map(lambda x: normal(*x.shape) / 4, shapes)

    def step(layer):
        def loss(parameters):
            out, sown = layer.apply(
                parameters, x, mask=nn.make_causal_mask(x[..., 0]), rngs={"dropout": key},
                sow_weights=True, mutable="intermediates",
            )  # fmt: skip
            return jnp.square(out).mean(), (out, sown)

        return jax.grad(loss, has_aux=True)(parameters)

    assert_close(*jax.jit(lambda: (step(layer(attention_fn=ours)), step(layer())))())


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_nnx_gives_what_its_own_attention_gives(cpu):
    nnx = pytest.importorskip("flax.nnx")
    x = normal(2, 10, 16)

    def run(**options):
        layer = nnx.MultiHeadAttention(
            2, 16, decode=False, kernel_init=lambda key, shape, dtype: normal(*shape) / 4,
            rngs=nnx.Rngs(0), **options,
        )  # fmt: skip
        out = layer(x, mask=nnx.make_causal_mask(x[..., 0]), sow_weights=True)
        return out, layer.attention_weights.get_value()

    assert_close(*jax.jit(lambda: (run(attention_fn=ours), run()))())


def test_the_manuals_examples_run(cpu):
    pytest.importorskip("flax")
    page, names = (Path(__file__).parents[3] / "docs/jax.md").read_text(), {}

    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)

    assert np.asarray(names["dq"], np.float32).std() > 0
    assert names["out"].shape == (2, 100, 256)


def test_dropout_that_is_not_broadcast_differs_between_heads(cpu):
    q, v = np.zeros((1, 32, 2, 32), np.float32), np.eye(32, dtype=np.float32)[None, :, None]

    options = {"dropout_rate": 0.25, "broadcast_dropout": False}
    kept = np.asarray(ours(q, 0 * v, v, dropout_rng=jax.random.key(0), **options)) != 0

    assert 0.7 < kept.mean() < 0.8
    assert (kept[:, :, 0] != kept[:, :, 1]).any()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": np.zeros((6, 6), np.float32)}, TypeError, "must be boolean"),
        ({"bias": normal(3, 1, 6, 6)}, ValueError, r"bias is \[3, 1, 6, 6\]"),
        ({"query_seq_lengths": np.array([1])}, ValueError, r"query_seq_lengths .* shape \[2\]"),
        ({"dropout_rate": 0.1}, ValueError, "dropout_rng is None"),
        ({"implementation": "triton"}, ValueError, "implementation"),
        ({"qk_attn_weights_einsum": jnp.einsum}, NotImplementedError, "einsum"),
    ],
)
def test_mistakes_are_named(options, error, message):
    x = normal(2, 6, 4, 8)

    with pytest.raises(error, match=message):
        jax.eval_shape(partial(ours, **options), x, x, x)
