"""fulmen.attention on JAX arrays."""

import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import fulmen
from fulmen import masks
from harness import assert_accurate, packed_blocks, randn, random_inputs
from reference import Terms, band

jax = pytest.importorskip("jax")

import jax.numpy as jnp  # noqa: E402
from jax_harness import check, passes, to_jax, to_torch  # noqa: E402

N = 72
I, J = torch.arange(N)[:, None], torch.arange(N)  # noqa: E741
CAUSAL = band(N, N, right=0)
SAME_DOCUMENT = (I < 30) == (J < 30)
SCATTERED = randn(2, 1, N, N, seed=5) > 0


def inputs(dtype=torch.bfloat16, **shape):
    return random_inputs(
        "cpu", dtype, **{"queries": N, "batch": 2, "heads": 4, "kv_heads": 2} | shape
    )


def jitted(**options):
    return jax.jit(partial(passes, **options))


def same_bits(first, second):
    return np.asarray(first).tobytes() == np.asarray(second).tobytes()


def test_our_declarations_match_jaxlibs_header():
    include, source = Path(jax.ffi.include_dir()), Path(__file__).with_name("api_check.cpp")
    assert (include / "xla/ffi/api/c_api.h").exists()

    command = ["c++", "-std=c++20", "-fsyntax-only", f"-I{include}", source]
    compiler = subprocess.run(command, capture_output=True, text=True)

    assert compiler.returncode == 0, compiler.stderr


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_both_passes_keep_the_accuracy_rule(device, wrap):
    run = wrap(partial(passes, mask=masks.causal()))

    results = check(run, *inputs(keys=150), visible=band(N, 150, right=0))

    assert results["out"].devices() == results["dq"].devices() == {device}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_types_and_a_negative_scale(cpu, dtype):
    check(jitted(scale=-0.3), *inputs(dtype, dim=24), scale=-0.3)


def test_results_have_the_bits_of_numpys_even_where_xla_would_flush_them(cpu):
    q, k, v, _ = (x.numpy() for x in inputs(torch.float32, queries=300))
    v = v * np.float32(1e-39)

    out = fulmen.attention(*jax.device_put((q, k, v)))

    assert np.asarray(out).any()
    assert same_bits(out, fulmen.attention(q, k, v))


def test_a_program_is_two_custom_calls_that_read_the_callers_arrays(device):
    q, k, v, dout = map(to_jax, inputs())

    def both(q, k, v, dout):
        out, pull_back = jax.vjp(fulmen.attention, q, k, v)
        return out, pull_back(dout)

    text = jax.jit(both).lower(q, k, v, dout).as_text()

    assert text.count("stablehlo.") == text.count("stablehlo.custom_call") == 2
    assert "_attention(%arg0, %arg1, %arg2)" in text


# Each takes the traced array [30, 42].
MASKS = {
    "documents": (lambda n: masks.causal() & masks.documents(n), CAUSAL & SAME_DOCUMENT),
    "padding": (lambda n: masks.padding(n), (torch.tensor([30, 42])[:, None, None] > J) | (I < 0)),
    "far window": (lambda n: masks.window(2**35, 0) | masks.prefix(n[0]), CAUSAL | (J < 30)),
    "booleans": (lambda n: to_jax(SCATTERED) & masks.causal(), SCATTERED & CAUSAL),
    "host predicate": (
        lambda n: masks.predicate(lambda b, h, i, j: jnp.abs(i - j) % 3 == 0),
        ((I - J) % 3 == 0)[None],
    ),
    "traced predicate": (
        lambda n: masks.predicate(lambda b, h, i, j: (i + j) % n[b] < 9),
        (I + J) % torch.tensor([30, 42])[:, None, None] < 9,
    ),
    "blocks": (
        lambda n: masks.blocks(n[:, None] >= n, 36),
        ((I >= 36) | (J < 36))[None],
    ),
    "global tokens": (
        lambda n: masks.window(2, 2) | masks.global_tokens(n),
        band(N, N, 2, 2) | (I == 30) | (I == 42) | (J == 30) | (J == 42),
    ),
    "flashmask": (
        lambda n: masks.flashmask(n[None, 1:], causal=True),
        CAUSAL & (I < 42),
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_may_hold_traced_values(device, name):
    make, visible = MASKS[name]
    run = jax.jit(lambda lengths, *arrays: passes(*arrays, mask=make(lengths)))

    check(partial(run, np.array([30, 42], np.int32)), *inputs(), visible=visible)


def test_a_large_predicate_becomes_blocks_and_not_a_boolean_for_each_score(cpu):
    x = jax.ShapeDtypeStruct((1, 2304, 1, 8), jnp.float32)
    mask = masks.predicate(lambda b, h, i, j: i // 128 % 2 == j // 128 % 2)

    text = jax.jit(partial(fulmen.attention, mask=mask)).lower(x, x, x).as_text()

    assert 'operands = "q,k,v,blocks"' in text


def test_from_bias_leaves_the_results_as_they_are(cpu):
    bias = randn(2, 1, N, N, dtype=torch.float32).masked_fill(~CAUSAL, -3e38)

    def run(*arrays):
        return passes(*arrays, mask=masks.from_bias(arrays[5]["bias"]))

    check(jax.jit(run), *inputs(), terms=Terms(bias=bias), visible=CAUSAL)


def test_every_term_and_dropout_from_a_key(device):
    key = jax.random.key(3)
    keep = fulmen.dropout_pattern(fulmen.Dropout(0.2, seed=key), (2, 4, N, N))
    terms = Terms(
        softcap=20.0, slopes=torch.tensor([[0.5, 0.2, 0.1, 0.05]]), bias=randn(1, 4, N, N, seed=6),
        bias_scale=0.5, table=randn(1, 4, 9, dtype=torch.float32), center=4,
        sinks=randn(4, dtype=torch.float32), dropout=0.2, keep=torch.from_numpy(keep),
    )  # fmt: skip

    def run(key, *arrays):
        given = replace(terms, slopes=terms.slopes.numpy())
        return passes(*arrays, given, dropout=fulmen.Dropout(0.2, seed=key))

    check(partial(jax.jit(run), key), *inputs(), terms=terms)
    assert 0.78 < keep.mean() < 0.82


def test_a_seed_gives_the_pattern_that_it_gives_to_numpy(cpu):
    q, k, v, _ = (x.numpy() for x in inputs(torch.float32))
    attend = partial(fulmen.attention, *jax.device_put((q, k, v)))

    out, words = attend(dropout=fulmen.Dropout(0.5, seed=jax.random.key(0)), extras="dropout_seed")

    seed = np.array(words).view(np.int64)
    assert same_bits(out, fulmen.attention(q, k, v, dropout=fulmen.Dropout(0.5, seed=seed)))
    as_numbers = fulmen.Dropout(0.5, seed=int(seed[0]), offset=int(seed[1]))
    for same in jax.random.PRNGKey(0), words, seed:
        assert same_bits(out, attend(dropout=fulmen.Dropout(0.5, seed=same)))
    assert same_bits(out, attend(dropout=as_numbers))
    assert not same_bits(out, attend(dropout=fulmen.Dropout(0.5, seed=jax.random.key(1))))


def test_packed_sequences_with_traced_offsets(device):
    offsets = [0, 20, 20, 65]

    def run(offsets, *arrays):
        return passes(*arrays, sequences=fulmen.Sequences(offsets), mask=masks.causal())

    run = partial(jax.jit(run), np.array(offsets, np.int32))
    check(run, *inputs(batch=1), visible=packed_blocks(offsets, right=0))


def test_more_results_and_a_wider_output(cpu):
    q, k, v, dout = inputs()
    names = ("lse", "row_max", "row_sum", "weights", "column_sums")

    attend = partial(fulmen.attention, out_dtype=jnp.float32, extras=(*names, "max_logit"))
    out, *more, largest = jax.jit(attend)(*map(to_jax, (q, k, v)))

    results = jax.tree.map(to_torch, dict(zip(("out", *names), (out, *more), strict=True)))
    assert_accurate(results, q, k, v, dout)
    assert out.dtype == jnp.float32
    assert torch.equal(to_torch(largest), results["row_max"].amax((0, 2)))


def test_column_parts_merged_halves_and_checkpointing(cpu):
    def in_pieces(q, k, v, return_lse):
        def half(keys):
            own = k[:, keys]
            parts = (q[..., :48], q[..., 48:]), (own[..., :48], own[..., 48:])
            return fulmen.attention(*parts, v[:, keys], return_lse=True)

        return jax.checkpoint(lambda: fulmen.merge([half(slice(30)), half(slice(30, N))]))()

    check(jitted(attention=in_pieces), *inputs(torch.float32))


def test_the_public_backward_pass(cpu):
    def run(q, k, v, dout, dlse, leaves):
        out, lse = fulmen.attention(q, k, v, return_lse=True)
        gradients = fulmen.attention_backward(dout, q, k, v, out, lse=lse, dlse=dlse)
        return dict(zip(("dq", "dk", "dv"), gradients, strict=True))

    check(jax.jit(run), *inputs())


def test_eight_bit_inputs_give_what_they_give_to_numpy(cpu):
    codes = [x.float().numpy().astype(jnp.float8_e4m3fn) for x in inputs()[:3]]

    def attend(*codes):
        return fulmen.attention(*[fulmen.Quantized(x, 0.5) for x in codes], out_dtype=np.float32)

    assert same_bits(jax.jit(attend)(*codes), attend(*codes))


def test_a_paged_cache_is_read_with_traced_lengths(device):
    q, k, v, dout = inputs(queries=1, keys=32)
    pages = np.array([[0, 1], [2, 3]], np.int32)

    def attend(q, k, v, lengths):
        k, v = (x.reshape(4, 16, 2, 64) for x in (k, v))
        return fulmen.attention(q, k, v, cache=fulmen.Cache(lengths, pages))

    out = jax.jit(attend)(*map(to_jax, (q, k, v, torch.tensor([20, 7], dtype=torch.int32))))

    visible = torch.arange(32) < torch.tensor([20, 7])[:, None, None]
    assert_accurate({"out": to_torch(out)}, q, k, v, dout, visible=visible)


@pytest.mark.parametrize("shape", [{"queries": 0, "keys": 5}, {"keys": 0}], ids=str)
def test_empty_arrays_are_legal(device, shape):
    check(jitted(), *inputs(**shape))


def over_rows(f, in_axes):
    """Map `f` over the batch, so that each of its calls has a batch of one."""

    def run(*arrays):
        *rows, leaves = arrays
        results = jax.vmap(f, in_axes)(*[x[:, None] for x in rows], leaves)
        shared = {f"d{name}": results.pop(f"d{name}").sum(0) for name in leaves}
        return {name: x[:, 0] for name, x in results.items()} | shared

    return run


def test_vmap_makes_one_call_with_a_larger_batch(device):
    run = jax.jit(over_rows(partial(passes, mask=masks.documents([30, 42])), (0, 0, 0, 0, 0, None)))

    def run_without_loop(*arrays):
        assert "while" not in run.lower(*arrays).as_text()
        return run(*arrays)

    check(run_without_loop, *inputs(), visible=SAME_DOCUMENT[None])


def test_vmap_gives_each_row_its_own_gradient_of_a_shared_bias(cpu):
    terms = Terms(bias=randn(1, 4, N, N, dtype=torch.float32), sinks=torch.zeros(4))

    check(jax.jit(over_rows(passes, (0, 0, 0, 0, 0, None))), *inputs(torch.float32), terms=terms)


def test_vmap_over_an_inner_axis_of_q_alone(device):
    q, k, v, dout = inputs(kv_heads=1)

    attend = jax.vmap(lambda q, k, v: fulmen.attention(q[:, :, None], k, v), (2, None, None), 2)
    out = jax.jit(attend)(*map(to_jax, (q, k, v)))

    assert_accurate({"out": to_torch(out)[:, :, :, 0]}, q, k, v, dout)


def test_vmap_draws_the_dropout_of_separate_calls(cpu):
    q, k, v, _ = map(to_jax, inputs())
    attend = partial(fulmen.attention, dropout=fulmen.Dropout(0.5, seed=1))

    outs = jax.jit(jax.vmap(attend))(*[np.stack([x, x]) for x in (q, k, v)])

    assert same_bits(outs[0], outs[1])
    assert same_bits(outs[0], attend(q, k, v))


def sharded(devices, **options):
    """Attention over a mesh whose axes divide the batch and the heads."""
    grid = np.array(devices).reshape((2, 2) if len(devices) == 4 else (1, 1))
    tokens, rows = jax.P("batch", None, "heads"), jax.P("batch", "heads")

    def attention(q, k, v, bias=(), return_lse=True):
        def local(q, k, v, values):
            return fulmen.attention(q, k, v, bias=values or None, return_lse=True, **options)

        return jax.shard_map(
            local,
            mesh=jax.sharding.Mesh(grid, ("batch", "heads")),
            in_specs=(tokens, tokens, tokens, jax.P(None, "heads")),
            out_specs=(tokens, rows),
        )(q, k, v, [x.values for x in bias])

    return attention


def test_shard_map_divides_the_batch_and_the_heads(device):
    devices = jax.devices(device.platform)
    mask = masks.predicate(lambda b, h, i, j: jnp.less_equal(j, i))
    attention = sharded(devices[:4] if len(devices) >= 4 else [device], mask=mask)

    check(jitted(attention=attention), *inputs(), visible=CAUSAL)


def test_shard_map_needs_no_jit(cpu):
    q, k, v, dout = inputs()

    out, _ = sharded(jax.devices("cpu")[:4], mask=masks.causal())(*map(to_jax, (q, k, v)))

    assert_accurate({"out": to_torch(out)}, q, k, v, dout, visible=CAUSAL)


def test_shard_map_sums_the_gradient_of_a_bias_that_shards_share(cpu):
    terms = Terms(bias=randn(1, 4, N, N, dtype=torch.float32))

    check(jitted(attention=sharded(jax.devices("cpu")[:4])), *inputs(torch.float32), terms=terms)


def test_a_predicate_may_ask_which_shard_of_the_queries_it_has(cpu):
    q, k, v, dout = inputs()
    mask = masks.predicate(lambda b, h, i, j: j <= i + N // 4 * jax.lax.axis_index("tokens"))
    mesh, tokens = jax.sharding.Mesh(jax.devices("cpu")[:4], ("tokens",)), jax.P(None, "tokens")
    specs = {"in_specs": (tokens, jax.P(), jax.P()), "out_specs": tokens}

    attend = jax.shard_map(partial(fulmen.attention, mask=mask), mesh=mesh, **specs)
    out = jax.jit(attend)(*map(to_jax, (q, k, v)))

    assert_accurate({"out": to_torch(out)}, q, k, v, dout, visible=CAUSAL)


def test_explain_describes_both_passes(cpu):
    x = to_jax(randn(1, 1024, 1, 64))

    facts = fulmen.explain(x, x, x, mask=masks.causal() & masks.documents([512, 512]))

    assert facts.backend == "cpu"
    assert facts.forward.tiles_skipped > facts.forward.tiles_visited > 0
    assert facts.backward.tiles_skipped > 0


def test_the_cpu_refuses_bad_offsets_when_it_reads_them(cpu):
    x = to_jax(randn(8, 1, 8))

    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="q_offsets"):
        fulmen.attention(x, x, x, sequences=fulmen.Sequences(jnp.array([0, 9]))).block_until_ready()


def grad(f):
    return jax.grad(lambda x: f(x).astype(jnp.float32).sum())


def attend(x, **options):
    return fulmen.attention(x, x, x, **options)


def explicitly_sharded(x):
    mesh = jax.make_mesh(
        (2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    return attend(jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P("rows"))))


REFUSALS = {
    "multiple of k's 3": (ValueError, lambda x: fulmen.attention(x, x[:, :, :3], x[:, :, :3])),
    "must have one type": (TypeError, lambda x: fulmen.attention(x, x.astype("float16"), x)),
    "k is a Tensor": (TypeError, lambda x: fulmen.attention(x, torch.zeros(x.shape), x)),
    "needs a key": (ValueError, partial(attend, dropout=0.1)),
    "one key of jax.random": (TypeError, lambda x: attend(x, dropout=fulmen.Dropout(0.1, seed=x))),
    "new_k asks for a write": (
        NotImplementedError,
        lambda x: attend(x, cache=fulmen.Cache(0), new_k=x, new_v=x),
    ),
    "has room for 6": (ValueError, partial(attend, cache=fulmen.Cache([7, 1]))),
    "through a cache": (NotImplementedError, grad(partial(attend, cache=fulmen.Cache(3)))),
    "gradient of alibi": (NotImplementedError, grad(lambda x: attend(x, alibi=x[0, 0, :, 0]))),
    "8-bit inputs": (NotImplementedError, grad(lambda x: attend(x.astype(jnp.float8_e4m3fn)))),
    "through weights": (NotImplementedError, grad(lambda x: attend(x, extras="weights")[1])),
    "second derivatives": (NotImplementedError, grad(grad(attend))),
    "inside jax.shard_map": (NotImplementedError, explicitly_sharded),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_mistakes_are_named_while_tracing(message):
    error, function = REFUSALS[message]

    with pytest.raises(error, match=message):
        jax.eval_shape(function, jax.ShapeDtypeStruct((2, 6, 4, 8), jnp.float32))
