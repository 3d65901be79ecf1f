"""Tiny models built from configs, against the same weights with stock attention."""

import copy
import itertools

import pytest
import torch
import transformers

import fulmen
import fulmen.integrations.transformers
from fulmen.integrations import _transformers_masks
from harness import batching_config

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
    "gemma2": {**GROUPED, "sliding_window": 9, "attn_logit_softcapping": 0.5},
    "gemma3_text": {
        **GROUPED,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "qwen3": {
        **GROUPED,
        "use_sliding_window": True,
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt_oss": {**GROUPED, "sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
    # With ReLU, one rounding across its kink moves a 16-bit gradient by several percent.
    "t5": {"d_ff": 64, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
    "gpt2": {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bert": {},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.1},
}
DECODERS = ["llama", "mistral", "llama4_text", "deepseek_v3", "gpt2"]


def build(kind, attention="fulmen", **changes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **MODELS.get(kind, {}), **changes})
    generates = kind in (*DECODERS, "qwen3")
    factory = transformers.AutoModelForCausalLM if generates else transformers.AutoModel
    torch.manual_seed(0)
    return factory.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    ).eval()


@pytest.fixture
def target(device):
    return device, torch.float32 if device == "cpu" else torch.bfloat16


def copy_with(model, attention):
    model = copy.deepcopy(model)
    # T5's stacks have configs of their own, which transformers 5.17 leaves as they were.
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(attention)
    return model


def trio(kind, target, **changes):
    """The model with Fulmen, with eager attention in the same type, and with SDPA in fp64.

    Eager attention does its softmax in fp32, where fp64's lowest value becomes -inf and a row of
    padding NaN. Only it has a soft cap and sinks, though.
    """
    ours = build(kind, **changes).to(*target)
    exact = copy_with(ours, "eager" if kind in ("gemma2", "gpt_oss") else "sdpa").double()
    return ours, copy_with(ours, "eager"), exact


def assert_agrees(ours, plain, exact):
    """Rounding elsewhere in the model sets the scale; a wrong mask is off by tens of percent."""

    def error(x):
        return float((x.double() - exact).norm() / exact.norm())

    print(f"against eager: {float((ours - plain).abs().max() / plain.abs().max()):.1e}")
    assert error(plain) < 0.1
    assert error(ours) <= 2 * error(plain)


def tokens(batch, length, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(3, VOCABULARY, (batch, length), generator=generator).to(device)


def padding(side, length, device="cpu"):
    """For three rows: one whole, one short, and one of a single token."""
    real = torch.arange(length) < torch.tensor([[length], [length // 3], [1]])
    sides = {
        "left": real.flip(1),
        "right": real,
        "inside": real | real.flip(1),
        "none": real | True,
    }
    return sides[side].long().to(device)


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


@pytest.mark.parametrize("kind", ["gemma2", "gemma3_text", "gpt_oss", "deepseek_v3"])
def test_soft_caps_sinks_and_padding_with_holes_match_eager(kind, target):
    ids, real = tokens(3, 50, target[0]), padding("none", 50, target[0])
    real[0, 20:23] = real[1, 45:] = 0

    results = [
        output_and_gradient(model, real, input_ids=ids, attention_mask=real)
        for model in trio(kind, target)
    ]

    assert_all_agree(*results)


@pytest.mark.parametrize("kind", ["bart", "t5"])
def test_cross_attention_matches_eager(kind, target):
    inputs = {
        "input_ids": tokens(3, 40, target[0]),
        "attention_mask": padding("right", 40, target[0]),
        "decoder_input_ids": tokens(3, 7, target[0]),
    }

    assert_all_agree(*(output_and_gradient(model, **inputs) for model in trio(kind, target)))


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


@pytest.mark.parametrize("side", ["left", "inside", "none"])
@pytest.mark.parametrize(
    ("kind", "cache"),
    [*itertools.product(["llama", "mistral"], ["dynamic", "static"]), ("llama4_text", "dynamic")],
)
def test_generation_matches_eager_without_a_cache(kind, cache, side, target):
    # The prompt is shorter than the window and the chunk, and the result is longer.
    ids, real = tokens(3, 6, target[0]), padding(side, 6, target[0])
    ours, *others = trio(kind, target)

    logits, expected = generated(
        ours, others, ids, real, cache_implementation=cache, disable_compile=True
    )

    assert_agrees(logits, *expected)


def generated(model, others, ids, real, **options):
    """The logits of 12 greedy steps, and those of the other models for the same text."""
    options |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    result = model.generate(ids, attention_mask=real, max_new_tokens=12, **options)
    real = torch.nn.functional.pad(real, (0, 11), value=1)
    inputs = {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        expected = [other(result.sequences[:, :-1], **inputs).logits[:, -12:] for other in others]
    return torch.stack(result.logits, 1), expected


@pytest.mark.parametrize(
    ("kind", "side"), [("llama", "left"), ("llama", None), ("mistral", "left")]
)
def test_compiles_as_one_graph_for_any_length(kind, side, target):
    ours, *others = trio(kind, target, num_hidden_layers=1)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")

    for length, stance in ((20, "default"), (37, "fail_on_recompile")):
        real = side and padding(side, length, target[0])
        if side:
            real[0, 5:7] = 0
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


def calls_of(monkeypatch):
    """Fills with the arguments of each call of fulmen.attention."""
    calls, attention = [], fulmen.attention

    def record(*operands, **options):
        calls.append((operands, options))
        return attention(*operands, **options)

    monkeypatch.setattr(fulmen, "attention", record)
    return calls


def test_a_static_cache_costs_its_used_length(target, monkeypatch):
    model, calls = build("llama").to(*target), calls_of(monkeypatch)
    cache = transformers.StaticCache(config=model.config, max_cache_len=8192)
    inputs = {"input_ids": tokens(3, 6, target[0]), "attention_mask": padding("left", 6, target[0])}

    model.generate(**inputs, max_new_tokens=2, past_key_values=cache, disable_compile=True)

    assert [options["cache"] is None for _, options in calls] == [True, True, False, False]
    for operands, options in calls:
        assert operands[1].shape[1] == 8192
        assert fulmen.explain(*operands, **options).forward.tiles_visited <= 3 * 2


@pytest.mark.usefixtures("fresh_compiler")
def test_compiled_generation_matches_eager_without_a_cache(target):
    ids, real = tokens(3, 6, target[0]), padding("left", 6, target[0])
    ours, *others = trio("llama", target, num_hidden_layers=1)
    # On a GPU it is the default: Inductor, with CUDA graphs.
    cheap = {"backend": "aot_eager", "mode": None} if target[0] == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **cheap)
    config._compile_all_devices = True
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]

    logits, expected = generated(
        ours, others, ids, real, cache_implementation="static", compile_config=config
    )

    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs + 1
    assert_agrees(logits, *expected)


@pytest.mark.parametrize(
    ("kind", "graphs"),
    [
        ("llama", False),
        ("qwen3", False),
        ("deepseek_v3", False),
        pytest.param("llama", True, marks=pytest.mark.cuda),
    ],
)
def test_continuous_batching_picks_the_tokens_of_eager_attention(kind, graphs, target, monkeypatch):
    if graphs and target[0] == "cpu":
        pytest.skip("needs a GPU")
    if kind == "deepseek_v3" and not hasattr(transformers.ContinuousBatchingConfig, "page_size"):
        pytest.skip("the paged cache of this transformers cannot hold latents")
    ours, _, exact = trio(kind, target)
    prompts = [tokens(1, 30)[0, :length].tolist() for length in (3, 30, 11, 1, 18)]
    calls = calls_of(monkeypatch)
    # Prompts are cut into chunks, which share steps with the sequences that already decode.
    sizes = {"page_size": 4, "num_blocks": 256, "max_batch_tokens": 16, "max_requests_per_batch": 4}

    results = ours.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1),
        batching_config(**sizes, use_cuda_graph=graphs),
        progress_bar=False,
    )

    assert any(options["new_k"] is not None for _, options in calls) == (kind == "llama")
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=target[0])
        logits = exact(ids[:, :-1]).logits[0, len(result.prompt_ids) - 1 :]
        picked = logits[range(10), result.generated_tokens]
        # Rounding may swap two tokens that are as good as tied. A wrong key costs whole units.
        assert (logits.amax(1) - picked).max() <= (1e-4 if target[0] == "cpu" else 0.15)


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


@pytest.mark.parametrize("form", ["boolean", "lowest", "infinite", "bias"])
def test_users_own_mask_with_holes_for_each_head(form, target):
    index = torch.arange(256, device=target[0])
    seen = torch.stack([(index - index[:, None]) % step == 0 for step in (2, 3)])[None]
    hidden = -torch.inf if form == "infinite" else torch.finfo(target[1]).min
    added = torch.where(seen, index.sin() if form == "bias" else 0.0, hidden).to(target[1])
    ours, plain, exact = trio("llama", target)

    results = [
        output_and_gradient(model, input_ids=tokens(1, 256, target[0]), attention_mask=mask)
        for model, mask in (
            (ours, seen if form == "boolean" else added),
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


@pytest.mark.parametrize("traced", [False, True])
def test_custom_predicate_of_two_ranges_stays_boolean(traced, monkeypatch):
    monkeypatch.setattr(_transformers_masks, "is_tracing", lambda _: traced)

    mask = make_causal_mask(4, and_mask_function=lambda b, h, i, j: (j == 0) | (j == i))

    assert mask[1, 0].int().tolist() == [[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]]


def test_a_block_with_a_gap_is_refused_only_in_a_trace(monkeypatch):
    blocks = torch.tensor([0, -1, 0]).expand(2, -1)
    assert make_causal_mask(3, block_sequence_ids=blocks)[0, 0, 0].tolist() == [True, False, True]
    monkeypatch.setattr(_transformers_masks, "is_tracing", lambda _: True)

    with pytest.raises(NotImplementedError, match="must be adjacent"):
        make_causal_mask(3, block_sequence_ids=blocks)
    assert len(_transformers_masks.SEVERAL_RANGES) <= 254  # The most that a GPU can assert.


@pytest.mark.cuda
def test_a_padded_batch_can_be_captured_in_a_graph_cuda():
    model = build("llama", use_cache=False).to("cuda", torch.bfloat16).requires_grad_(False)
    ids, real = tokens(3, 50, "cuda"), padding("right", 50, "cuda")
    expected = model(ids, attention_mask=padding("inside", 50, "cuda")).logits
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model(ids, attention_mask=real).logits

    real.copy_(padding("inside", 50, "cuda"))
    graph.replay()

    assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.zeros(1, 1, 5, 6), r"bias has shape.*5, the number of keys"),
        (torch.ones(1, 1, 5, 5, dtype=torch.int64), "boolean or float"),
    ],
)
def test_masks_that_do_not_fit_are_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        build("llama")(tokens(1, 5), attention_mask=mask)


@pytest.mark.parametrize("kind", ["bloom", "doge"])
def test_models_with_attention_of_their_own_are_refused(kind):
    with pytest.raises(NotImplementedError, match="Config compute attention themselves"):
        build(kind)(tokens(1, 5))


@pytest.mark.parametrize("name", ["sinks", "head_mask", "indices", "block_indices"])
def test_unsupported_keywords_are_refused(name):
    with pytest.raises(NotImplementedError, match=f'{name}.*attn_implementation="eager"'):
        build("llama")(tokens(1, 5), **{name: True})


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert", "gpt_oss", "t5"])
def test_output_attentions_match_eager(kind, target):
    inputs = {"attention_mask": padding("right", 12, target[0]), "output_attentions": True}

    results = [
        (model.encoder if kind == "t5" else model)(tokens(3, 12, target[0]), **inputs).attentions
        for model in trio(kind, target)[:2]
    ]

    assert len(results[0]) == 2
    torch.testing.assert_close(*results, rtol=0, atol=1e-5 if target[0] == "cpu" else 0.05)


def test_dropout_matches_eager_attention_with_the_same_pattern(target, monkeypatch):
    seeds, attention = [], fulmen.attention

    def keep_seed(*inputs, extras, **options):
        out, seed = attention(*inputs, extras="dropout_seed", **options)
        seeds.append(seed)
        return out

    def drop(weights, p, training):
        pattern = fulmen.dropout_pattern(fulmen.Dropout(p, seed=next(replay)), weights.shape)
        return weights * pattern / (1 - p)

    monkeypatch.setattr(fulmen, "attention", keep_seed)
    monkeypatch.setattr(torch.nn.functional, "dropout", drop)
    ours, plain, exact = (model.train() for model in trio("llama", target, attention_dropout=0.3))
    exact.set_attn_implementation("eager")
    replay = (seeds[n % 2] for n in itertools.count())

    ids = tokens(2, 20, target[0])
    assert_all_agree(*(output_and_gradient(m, input_ids=ids) for m in (ours, plain, exact)))
    assert not torch.equal(*seeds)
