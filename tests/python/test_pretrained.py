"""Pretrained models, which are downloaded, and the q, k and v that one of them produces.

For a machine with no network, save the activations where there is one and name the file there:

    python tests/python/test_pretrained.py qkv.pt
    FULMEN_TEST_ACTIVATIONS=qkv.pt HF_HUB_OFFLINE=1 pytest tests/python/test_pretrained.py
"""

import os
import sys
from pydoc_data.topics import topics

import pytest
import torch
import transformers

import fulmen
import fulmen.integrations.transformers
from harness import batching_config
from reference import Block, Reference, band

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
PROMPTS = [
    "Lightning is",
    "The best way to learn a programming language is to write programs in it, and",
    "In 1905, a clerk at the patent office",
]
LAYERS = [0, 11, 17, 29]
TOKENS = 1000


def download(factory, name, **options):
    try:
        return factory.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def load(name):
    model = download(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    tokenizer = download(transformers.AutoTokenizer, name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def run(model, batch, attention):
    model.set_attn_implementation(attention)
    real = batch.attention_mask.bool()
    # A padding position has no prediction to compare, so the first real token is not a label.
    labels = batch.input_ids.where(real.cumsum(1) > 1, -100)
    output = model(**batch, labels=labels)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    text = model.generate(**batch, max_new_tokens=16, do_sample=False)
    return output.logits[real].detach(), gradients, text


def relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM])
def test_left_padded_batch_matches_eager_attention(name, monkeypatch):
    fulmen.integrations.transformers.register()
    model, tokenizer = load(name)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    eager_logits, eager_gradients, eager_text = run(model, batch, "eager")
    monkeypatch.delattr(torch.nn.functional, "softmax")  # So eager attention cannot stand in.

    logits, gradients, text = run(model, batch, "fulmen")

    logit_error = relative_error(logits, eager_logits)
    gradient_errors = list(map(relative_error, gradients, eager_gradients))
    print(f"{name}: logits {logit_error:.1e}, worst gradient {max(gradient_errors):.1e}")
    assert logit_error <= 1e-4
    assert all(error <= 1e-3 for error in gradient_errors)
    assert torch.equal(text, eager_text)


def test_a_paged_cache_gives_the_greedy_text_of_eager_attention(monkeypatch):
    fulmen.integrations.transformers.register()
    model, tokenizer = load(SMOLLM)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    model.set_attn_implementation("eager")
    expected = model.generate(**batch, max_new_tokens=16, do_sample=False)[:, -16:].tolist()
    model.set_attn_implementation("fulmen")
    paged_calls, attention = [], fulmen.attention

    def record(*operands, **options):
        paged_calls.append(options["new_k"] is not None)
        return attention(*operands, **options)

    monkeypatch.setattr(fulmen, "attention", record)
    prompts = tokenizer(PROMPTS).input_ids

    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=16, do_sample=False, eos_token_id=-1),
        batching_config(page_size=8, num_blocks=32, max_batch_tokens=64),
        warmup=False,
        progress_bar=False,
    )

    texts = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    assert [texts[tuple(prompt)] for prompt in prompts] == expected
    assert sum(paged_calls) >= 15 * model.config.num_hidden_layers


def inputs_for(name, model):
    """Small ones: an image of 4 x 4 patches, and a second of sound."""
    generator = torch.Generator().manual_seed(0)
    if "vit" in name:
        pixels = torch.randn(2, 3, 64, 64, generator=generator)
        return {"pixel_values": pixels, "interpolate_pos_encoding": True}
    if "whisper" in name:
        positions = model.encoder.embed_positions
        model.config.max_source_positions = positions.num_embeddings = 50
        positions.weight.data = positions.weight.data[:50]
        ids = torch.tensor([[50258, 50259, 50359, 50363, 400, 370]])
        sound = torch.randn(1, 80, 100, generator=generator) / 2
        return {"input_features": sound, "decoder_input_ids": ids}
    batch = download(transformers.AutoTokenizer, name)(PROMPTS, padding=True, return_tensors="pt")
    return {**batch, **({"decoder_input_ids": batch.input_ids[:, :4]} if "t5" in name else {})}


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "google/vit-base-patch16-224",
        "openai/whisper-tiny",
    ],
)
def test_encoders_and_their_decoders_match_eager_attention(name, monkeypatch):
    fulmen.integrations.transformers.register()

    def results(attention):
        torch.manual_seed(0)
        model = download(transformers.AutoModel, name, attn_implementation=attention)
        out = model(**inputs_for(name, model)).last_hidden_state
        (out * torch.randn(out.shape, generator=torch.Generator().manual_seed(1))).sum().backward()
        # A bias on the keys moves a whole row of scores, so its true gradient is 0.
        return out.detach(), {
            key: parameter.grad
            for key, parameter in model.named_parameters()
            if parameter.grad is not None and not key.endswith(("key.bias", "k_proj.bias"))
        }

    eager_out, eager_gradients = results("eager")
    monkeypatch.delattr(torch.nn.functional, "softmax")  # So eager attention cannot stand in.

    out, gradients = results("fulmen")

    errors = {key: relative_error(gradients[key], exact) for key, exact in eager_gradients.items()}
    of_bias = [f"{error:.1e}" for key, error in errors.items() if "relative_attention" in key]
    print(f"{name}: {relative_error(out, eager_out):.1e}, {max(errors.values()):.1e}", *of_bias)
    assert relative_error(out, eager_out) <= 1e-4
    assert all(error <= 1e-3 for error in errors.values())
    assert len(of_bias) == (2 if "t5" in name else 0)


def capture():
    """q, k, v and the output's gradient in some layers of SmolLM2, as bf16."""
    model, tokenizer = load(SMOLLM)
    seen = {}

    def record(module, q, k, v, *arguments, **options):
        out, _ = transformers.AttentionInterface()["sdpa"](module, q, k, v, *arguments, **options)
        seen[module.layer_idx] = [*(x.transpose(1, 2) for x in (q, k, v)), out]
        return out, None

    transformers.AttentionInterface.register("recorded", record)
    model.set_attn_implementation("recorded")
    text = " ".join(topics["specialnames"].split()[: 2 * TOKENS])
    ids = tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS]
    douts = torch.autograd.grad(model(ids, labels=ids).loss, [seen[n][3] for n in LAYERS])

    # A loss scaler would do the same, to keep fp16 gradients from underflowing.
    return {
        n: [x.detach().bfloat16() for x in (*seen[n][:3], dout / dout.abs().max())]
        for n, dout in zip(LAYERS, douts, strict=True)
    }


@pytest.fixture(scope="module")
def activations():
    path = os.environ.get("FULMEN_TEST_ACTIVATIONS")
    return torch.load(path, weights_only=True) if path else capture()


@pytest.mark.parametrize("layer", LAYERS)
def test_real_activations_meet_the_accuracy_rule(activations, layer, device, dtype):
    q, k, v, dout = (x.to(device, dtype, copy=True) for x in activations[layer])
    reference = Reference(q, k, v, dout, None, [Block(band(TOKENS, TOKENS, right=0))])
    inputs = [x.requires_grad_() for x in (q, k, v)]

    out = fulmen.attention(*inputs, mask=fulmen.masks.causal())
    dq, dk, dv = torch.autograd.grad(out, inputs, dout)

    assert reference.faults({"out": out, "dq": dq, "dk": dk, "dv": dv}) == []


if __name__ == "__main__":
    torch.save(capture(), sys.argv[1])
