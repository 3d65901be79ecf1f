"""Score terms, dropout and the optional results under autocast, checkpointing and compilers."""

import functools
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fulmen
import fulmen.ops
from fulmen import Alibi, Bias, Dropout, Quantized, RelativeBias, Sequences, _core, dropout_pattern
from harness import (
    assert_accurate,
    differentiate,
    encode,
    int32,
    packed_blocks,
    pattern_in,
    randn,
    random_inputs,
    revealing_inputs,
)
from reference import Terms

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def every_term(device, tokens, heads):
    def normal(*shape):
        return randn(*shape, device=device, dtype=torch.float32, seed=sum(shape))

    return Terms(
        softcap=4.0,
        slopes=normal(1, heads) / 8,
        sqrt=True,
        slopes_offset=2,
        bias=normal(1, heads, tokens, tokens).mT,
        bias2=normal(1, 1, 1, tokens),
        bias2_scale=-0.5,
        table=normal(1, heads, 7),
        center=3,
        sinks=normal(heads),
    )


def test_inductor_compiles_every_feature_for_changing_lengths_and_seeds(device):
    """Inductor checks the declared shapes and strides of every result against the real ones."""

    @torch.compile(fullgraph=True, dynamic=True)
    def attend(q, k, v, mask, seed, return_lse, **options):
        parts = [(x[..., :48], x[..., 48:]) for x in (q, k)]
        dropout = Dropout(0.25, seed=seed)
        return fulmen.attention(*parts, v, mask=mask, dropout=dropout, return_lse=True, **options)

    for tokens in 128, 196, 257:
        inputs = random_inputs(device, queries=tokens, heads=3)
        terms, seed = every_term(device, tokens, 3), torch.tensor([tokens, 5], device=device)
        mask = randn(tokens, tokens, device=device, seed=7) > -1
        with torch.compiler.set_stance("default" if tokens == 128 else "fail_on_recompile"):
            results = differentiate(attend, *inputs, mask=mask, seed=seed, terms=terms)

        terms.dropout = 0.25
        terms.keep = dropout_pattern(Dropout(0.25, seed=seed), (1, 3, tokens, tokens))
        assert_accurate(results, *inputs, visible=mask[None], terms=terms)


def test_options_may_be_made_inside_a_graph_from_numbers_that_change(device):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def attend(q, k, v, slopes, table, offsets, p, cap, seed):
        return fulmen.attention(
            *(x[0] for x in (q, k, v)),
            sequences=Sequences(offsets, max_q_length=20),
            alibi=Alibi(slopes, offset=q.shape[1]),
            bias=(RelativeBias(table), Bias(table[:, :1, None], p)),
            softcap=cap,
            dropout=Dropout(p, seed=seed, offset=1),
            extras=("weights",),
        )

    for tokens, p, cap, seed in (30, 0.5, 2.0, 3), (25, 0.25, 9.0, 2**63 + 4):
        inputs = random_inputs(device, queries=tokens, heads=2)
        slopes, table = torch.tensor([0.25, 0.5], device=device), randn(2, 5, device=device)
        offsets = [0, 20, tokens]

        out, weights = attend(*inputs[:3], slopes, table, int32(offsets, device), p, cap, seed)

        terms = Terms(softcap=cap, slopes=slopes[None], slopes_offset=tokens, dropout=p)
        terms.table, terms.center = table[None], 2
        terms.bias, terms.bias_scale = table[None, :, :1, None], p
        terms.keep = torch.from_numpy(
            dropout_pattern(Dropout(p, seed=seed, offset=1), weights.shape)
        )
        results = {"out": out[None], "weights": weights}
        assert_accurate(results, *inputs, visible=packed_blocks(offsets), terms=terms)


def test_a_compiled_graph_may_return_extras_but_refuses_their_gradient(device):
    q, k, v, dout = random_inputs(device, queries=9)
    attend = torch.compile(fulmen.attention, fullgraph=True, backend="aot_eager")
    extras = ("weights", "max_logit")

    out, weights, _ = attend(q.requires_grad_(), k, v, extras=extras)
    out.backward(dout)

    assert_accurate({"dq": q.grad, "weights": weights}, q, k, v, dout)
    with pytest.raises(NotImplementedError, match="gradient through weights"):
        attend(q, k, v, extras=extras)[1].square().sum().backward()


def test_8_bit_passes_and_a_merge_compile_in_one_graph(device):
    *inputs, dout = random_inputs(device, queries=20)
    codes, values = zip(*(encode(x, "hifloat8") for x in inputs), strict=True)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(q, k, v, dout):
        def wrap(codes):
            return Quantized(codes, 0.5, format="hifloat8")

        halves = [(wrap(k[:, own]), wrap(v[:, own])) for own in (slice(10), slice(10, 20))]
        wide = {"out_dtype": torch.float32}
        parts = [fulmen.attention(wrap(q), *x, return_lse=True, **wide) for x in halves]
        out, lse = fulmen.merge(parts, out_dtype=torch.bfloat16)
        return out, *fulmen.attention_backward(dout, wrap(q), wrap(k), wrap(v), out, lse=lse)

    results = dict(zip(("out", "dq", "dk", "dv"), step(*codes, dout), strict=True))

    assert_accurate(results, *((x / 2).bfloat16() for x in values), dout)


def test_autocast_lowers_the_parts_of_q_and_k_and_leaves_the_terms(device):
    q, k, v, dout = random_inputs(device, queries=20, heads=2)
    terms = every_term(device, 20, 2)

    def attend(q, k, v, **options):
        with torch.autocast(device, dtype=torch.bfloat16):
            return fulmen.attention(q.split(40, 3), k.split(40, 3), v, **options)

    results = differentiate(attend, q.float(), k, v.float(), dout, terms=terms)

    assert [results[name].dtype for name in ("out", "dbias")] == [torch.bfloat16, torch.float32]
    assert_accurate(results, q, k, v, dout, terms=terms)


@pytest.mark.parametrize("saved", [[], [fulmen.ops.attention]], ids=["recomputed", "saved"])
def test_selective_checkpointing_keeps_the_pattern_and_the_tile_map(device, saved):
    q, k, v, dout = revealing_inputs(device, tokens=64)
    mask = randn(64, 64, device=device) > -1
    attend = functools.partial(fulmen.attention, mask=mask, dropout=0.5)
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    out = checkpoint(attend, q, k, v.requires_grad_(), use_reentrant=False, context_fn=contexts)
    out.backward(dout)

    terms = Terms(dropout=0.5, keep=pattern_in(out))
    assert_accurate({"out": out, "dv": v.grad}, q, k, v, dout, visible=mask[None], terms=terms)


def test_an_exported_program_keeps_the_terms_and_their_gradients():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(randn(1, 2, 7))

        def forward(self, q, k, v, mask):
            return fulmen.attention(q, k, v, mask=mask, bias=RelativeBias(self.table), softcap=3.0)

    q, k, v, dout = random_inputs("cpu", queries=20, heads=2)
    mask = randn(20, 20) > -1
    module = torch.export.export(Layer(), (q, k, v, ~mask)).module()

    module(q, k, v, mask).backward(dout)

    terms = Terms(softcap=3, table=module.table, center=3)
    assert_accurate({"dtable": module.table.grad}, q, k, v, dout, visible=mask[None], terms=terms)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_under_vmap_a_bias_gets_its_gradient_and_slopes_are_refused():
    q, k, v, dout = random_inputs("cpu", queries=5)
    biases, slopes = randn(2, 5, 5).requires_grad_(), torch.ones(2, 1, requires_grad=True)

    torch.vmap(lambda x: fulmen.attention(q, k, v, bias=x))(biases)[1].backward(dout)

    terms = Terms(bias=biases[None, 1:])
    assert_accurate({"dbias": biases.grad[None, 1:]}, q, k, v, dout, terms=terms)
    with pytest.raises(NotImplementedError, match="alibi"):
        torch.vmap(lambda x: fulmen.attention(q, k, v, alibi=x))(slopes).sum().backward()


@pytest.mark.parametrize("name", ["bias", "sinks", "alibi"])
def test_a_tangent_of_a_term_is_refused_and_not_dropped(name):
    q, k, v, _ = random_inputs("cpu", queries=5)

    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        fulmen.attention(q, k, v, **{name: forward_ad.make_dual(torch.ones(1), torch.ones(1))})


def test_a_lazily_negated_bias_is_read_by_its_values():
    q, k, v, dout = random_inputs("cpu", queries=5)
    bias = randn(1, 1, 5, 5, dtype=torch.float32)

    out = fulmen.attention(q, k, v, bias=torch.complex(bias, bias).conj().imag)

    assert_accurate({"out": out}, q, k, v, dout, terms=Terms(bias=-bias))


@pytest.mark.parametrize("how", ["argument", "switch", "neither"])
def test_the_backward_pass_is_told_whether_to_be_deterministic(how):
    inputs = random_inputs("cpu", queries=5)

    with mock.patch.object(_core, "run", wraps=_core.run) as run:
        try:
            torch.use_deterministic_algorithms(how == "switch", warn_only=True)
            differentiate(fulmen.attention, *inputs, deterministic=how == "argument")
        finally:
            torch.use_deterministic_algorithms(False)

    assert run.call_args.args[0].get("deterministic", 0) == (how != "neither")
