"""Tiny models built from configs, against the same weights with stock attention."""

import copy
import itertools

import pytest
import torch
import transformers

import fulmen
import fulmen.integrations.transformers
from fulmen.integrations import _transformers_masks

fulmen.integrations.transformers.register()

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.1,  # Large enough for attention to be far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 64}
MODELS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 9},
    "llama4_text": {
        **GROUPED,
        "attention_chunk_size": 8,
        "moe_layers": [],
        "intermediate_size_mlp": 64,
    },
    "deepseek_v3": {
        "num_key_value_heads": 2,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
    },
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bert": {},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.1},
}
DECODERS = ["llama", "mistral", "llama4_text", "deepseek_v3", "gpt2"]


def build(kind, attention="fulmen", **changes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS.get(kind, {}), **changes})
    factory = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModel
    torch.manual_seed(0)
    return factory.from_config(config, attn_implementation=attention).eval()


@pytest.fixture
def target(device):
    return device, torch.float32 if device == "cpu" else torch.bfloat16


def trio(kind, target, **changes):
    """The model with Fulmen, with eager attention in the same type, and with SDPA in fp64.

    Eager attention does its softmax in fp32, where fp64's lowest value becomes -inf and a row of
    padding NaN.
    """
    ours = build(kind, **changes).to(*target)
    plain = copy.deepcopy(ours)
    plain.set_attn_implementation("eager")
    exact = copy.deepcopy(ours).double()
    exact.set_attn_implementation("sdpa")
    return ours, plain, exact


def assert_agrees(ours, plain, exact):
    """Rounding elsewhere in the model sets the scale; a wrong mask is off by tens of percent."""

    def error(x):
        return float((x.double() - exact).norm() / exact.norm())

    assert error(plain) < 0.1
    assert error(ours) <= 2 * error(plain)


def tokens(batch, length, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


def padding(side, length, device="cpu"):
    """For three rows: one whole, one short, and one of a single token."""
    real = torch.arange(length) < torch.tensor([[length], [length // 3], [1]])
    return {"left": real.flip(1), "right": real, "none": real | True}[side].long().to(device)


def output_and_gradient(model, real=None, call=None, **inputs):
    out = (model if call is None else call)(**inputs)[0]
    out = out if real is None else out[real.bool()]
    weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out)
    gradients = torch.autograd.grad(out, list(model.parameters()), weights, materialize_grads=True)
    return out.detach(), torch.cat([gradient.flatten() for gradient in gradients])


def assert_all_agree(*results):
    for ours, plain, exact in zip(*results, strict=True):
        assert_agrees(ours, plain, exact)


@pytest.mark.parametrize("side", ["left", "right", "none"])
@pytest.mark.parametrize("kind", [*DECODERS, "bert", "modernbert"])
def test_padded_batch_matches_eager(kind, side, target):
    ids, real = tokens(3, 150, target[0]), padding(side, 150, target[0])

    results = [
        output_and_gradient(model, real, input_ids=ids, attention_mask=real)
        for model in trio(kind, target)
    ]

    assert_all_agree(*results)


def test_cross_attention_matches_eager(target):
    inputs = {
        "input_ids": tokens(3, 40, target[0]),
        "attention_mask": padding("right", 40, target[0]),
        "decoder_input_ids": tokens(3, 7, target[0]),
    }

    assert_all_agree(*(output_and_gradient(model, **inputs) for model in trio("bart", target)))


def test_decoder_made_bidirectional_matches_eager(target):
    models = trio("llama", target, is_causal=False)

    assert_all_agree(*(output_and_gradient(m, input_ids=tokens(2, 20, target[0])) for m in models))


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens", "both"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_documents_match_separate_ones(kind, told_by, target):
    lengths = [5, 140, 1, 31]
    ids = tokens(1, sum(lengths), target[0])
    offsets = torch.tensor([0, *lengths], device=target[0]).cumsum(0).int()
    inputs = {
        "position_ids": torch.cat([torch.arange(n, device=target[0]) for n in lengths])[None],
        # transformers reads documents from position_ids only when there is no cache.
        "use_cache": told_by == "cu_seq_lens",
    }
    if told_by != "position_ids":
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    ours, *others = trio(kind, target)

    def separately(model):
        return lambda: [torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1)]

    assert_all_agree(
        output_and_gradient(ours, input_ids=ids, **inputs),
        *(output_and_gradient(model, call=separately(model)) for model in others),
    )


@pytest.mark.parametrize("side", ["left", "none"])
@pytest.mark.parametrize(
    ("kind", "cache"),
    [*itertools.product(["llama", "mistral"], ["dynamic", "static"]), ("llama4_text", "dynamic")],
)
def test_generation_matches_eager_without_a_cache(kind, cache, side, target):
    # The prompt is shorter than the window and the chunk, and the result is longer.
    ids, real = tokens(3, 6, target[0]), padding(side, 6, target[0])
    ours, *others = trio(kind, target)

    result = ours.generate(
        ids,
        attention_mask=real,
        max_new_tokens=12,
        do_sample=False,
        cache_implementation=cache,
        disable_compile=True,
        output_logits=True,
        return_dict_in_generate=True,
    )

    real = torch.nn.functional.pad(real, (0, 11), value=1)
    inputs = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        expected = [model(result.sequences[:, :-1], **inputs).logits[:, 5:] for model in others]
    assert_agrees(torch.stack(result.logits, 1), *expected)


@pytest.mark.parametrize(
    ("kind", "side"), [("llama", "left"), ("llama", None), ("mistral", "left")]
)
def test_compiles_as_one_graph_for_any_length(kind, side, target):
    ours, *others = trio(kind, target, num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")

    for length, stance in ((20, "default"), (37, "fail_on_recompile")):
        real = side and padding(side, length, target[0])
        inputs = {"input_ids": tokens(3, length, target[0]), "attention_mask": real}
        with torch.compiler.set_stance(stance):
            result = output_and_gradient(ours, real, compiled, use_cache=False, **inputs)
        assert_all_agree(result, *(output_and_gradient(model, real, **inputs) for model in others))


@torch.no_grad()
def test_compiled_decoding_follows_a_static_cache(target):
    ids = tokens(2, 9, target[0])
    ours, *others = trio("llama", target)
    cache = transformers.StaticCache(config=ours.config, max_cache_len=16)
    ours(ids[:, :5], past_key_values=cache)
    torch.compiler.reset()
    step = torch.compile(ours, fullgraph=True, backend="aot_eager")

    logits = [step(ids[:, [i]], past_key_values=cache).logits for i in range(5, 9)]

    assert_agrees(torch.cat(logits, 1), *(model(ids).logits[:, 5:] for model in others))


def test_autocast_and_checkpointing(target):
    ids = tokens(2, 33, target[0])
    ours, plain, exact = trio("llama", (target[0], torch.float32), use_cache=False)
    ours.train().gradient_checkpointing_enable()

    def under_autocast(model):
        call = torch.autocast(target[0], torch.bfloat16)(model.__call__)
        return output_and_gradient(model, call=call, input_ids=ids)

    assert_all_agree(
        under_autocast(ours), under_autocast(plain), output_and_gradient(exact, input_ids=ids)
    )


@pytest.mark.parametrize("form", ["boolean", "lowest", "infinite"])
def test_users_own_mask_of_one_range_per_query_is_converted(form, target):
    index = torch.arange(30, device=target[0])
    prefix = ((index <= index[:, None]) | (index < 11))[None, None]
    hidden = -torch.inf if form == "infinite" else torch.finfo(target[1]).min
    added = torch.where(prefix, 0.0, hidden).to(target[1])
    ours, plain, exact = trio("llama", target)

    results = [
        output_and_gradient(model, input_ids=tokens(2, 30, target[0]), attention_mask=mask)
        for model, mask in (
            (ours, prefix if form == "boolean" else added),
            (plain, added),
            (exact, added.double()),
        )
    ]

    assert_all_agree(*results)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("side", [None, "none"])
def test_unpadded_batch_gets_the_plain_causal_kernel(kind, side, monkeypatch):
    model = build(kind)
    monkeypatch.delattr(fulmen.masks, "key_ranges")

    # Eight tokens are within Mistral's window.
    out = model(tokens(3, 8), attention_mask=side and padding(side, 8)).logits

    torch.testing.assert_close(out, build(kind, "eager")(tokens(3, 8)).logits, atol=1e-4, rtol=0)


def make_causal_mask(length, **overlays):
    embeddings = torch.empty(2, length, 0)
    return transformers.masking_utils.create_causal_mask(
        build("llama").config, embeddings, None, None, **overlays
    )


def test_custom_predicate_is_converted_in_parts(monkeypatch):
    monkeypatch.setattr(_transformers_masks, "BITS_AT_ONCE", 2 * 10 * 3)

    mask = make_causal_mask(10, or_mask_function=lambda b, h, i, j: j < 3 + b)

    expected = [[[0, max(i + 1, 3 + b)] for i in range(10)] for b in range(2)]
    assert mask[:, 0].tolist() == expected


def test_image_tokens_see_each_other_both_ways():
    blocks = torch.tensor([-1, 0, 0, 0, -1, 1, 1]).expand(2, -1)

    mask = make_causal_mask(7, block_sequence_ids=blocks)

    assert mask[1, 0].tolist() == [[0, end] for end in (1, 4, 4, 4, 5, 7, 7)]


def test_custom_predicate_of_two_ranges_is_refused():
    with pytest.raises(NotImplementedError, match="several separate ranges"):
        make_causal_mask(10, and_mask_function=lambda b, h, i, j: (j == 0) | (j > i - 3))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_generating_from_a_right_padded_batch_is_refused(kind, cache):
    inputs = {"attention_mask": padding("right", 6), "cache_implementation": cache}

    with pytest.raises(NotImplementedError, match=r"[Pp]ad on the left"):
        build(kind).generate(tokens(3, 6), max_new_tokens=2, **inputs)


def test_holes_are_refused_in_a_compiled_graph():
    torch.compiler.reset()
    model = torch.compile(build("llama"), fullgraph=True, backend="aot_eager")

    with pytest.raises(NotImplementedError, match="padding between real tokens"):
        model(tokens(1, 4), attention_mask=torch.tensor([[1, 0, 1, 1]]), use_cache=False)


def test_holes_are_refused_on_every_device(device):
    real = torch.tensor([[True, False, True, True]], device=device)

    with pytest.raises(NotImplementedError, match="padding between real tokens"):
        _transformers_masks.make_mask(1, 4, 4, attention_mask=real, device=device)


@pytest.mark.cuda
def test_a_padded_batch_can_be_captured_in_a_graph_cuda():
    model = build("llama", use_cache=False).to("cuda", torch.bfloat16).requires_grad_(False)
    ids, real = tokens(3, 50, "cuda"), padding("right", 50, "cuda")
    expected = model(ids, attention_mask=padding("left", 50, "cuda")).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(ids, attention_mask=real).logits

    real.copy_(padding("left", 50, "cuda"))
    graph.replay()

    assert torch.equal(logits, expected)


def test_messages_fit_a_device_side_assertion():
    masks = _transformers_masks
    assert max(map(len, (masks.HOLES, masks.SEVERAL_RANGES, masks.BIAS))) <= 254


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (~torch.eye(5, dtype=torch.bool)[None, None], "several separate ranges"),
        (torch.full((1, 1, 5, 5), -0.5), "a bias"),
        (torch.full((1, 1, 5, 5), torch.nan), "a bias"),
        (torch.zeros(1, 1, 5, 5, requires_grad=True), "needs a gradient"),
        (torch.zeros(1, 2, 5, 5), r"one for all heads, but is torch.float32 \[1, 2, 5, 5\]"),
        (torch.zeros(1, 1, 5, 6), r"\[batch, 1, 5, 5\]"),
        (torch.ones(1, 1, 5, 5, dtype=torch.int64), "boolean or float"),
    ],
)
def test_other_masks_of_the_users_are_refused(mask, message):
    with pytest.raises((NotImplementedError, ValueError), match=message):
        build("llama")(tokens(1, 5), attention_mask=mask)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gemma2", GROUPED, r"Gemma2Attention asks for a soft cap .*\(softcap\)"),
        ("gpt_oss", {**GROUPED, "num_local_experts": 4}, r"attention sinks \(s_aux\)"),
        ("t5", {"d_ff": 64}, r"bias on the scores \(position_bias\)"),
        ("bloom", {}, "BloomConfig compute attention themselves"),
        ("doge", {}, "DogeConfig compute attention themselves"),
    ],
)
def test_models_that_need_more_are_refused(kind, changes, message):
    model = build(kind, **changes)

    with pytest.raises(NotImplementedError, match=message):
        (model.encoder if kind == "t5" else model)(tokens(1, 5))


@pytest.mark.parametrize("name", ["output_attentions", "head_mask", "indices", "block_indices"])
def test_unsupported_keywords_are_refused(name):
    with pytest.raises(NotImplementedError, match=f'{name}.*attn_implementation="eager"'):
        build("llama")(tokens(1, 5), **{name: True})


def test_dropout_is_refused_only_in_training():
    model = build("gpt2", attn_pdrop=0.1)

    assert model(tokens(1, 5)).logits.isfinite().all()
    with pytest.raises(NotImplementedError, match=r"dropout of 0\.1.*attn_pdrop"):
        model.train()(tokens(1, 5))
