"""What each example in the manual takes for granted, by its page and heading.

A Python context is a generator. It yields the names that the example needs, and then checks those
that the example has bound. A C or C++ context is the declarations that the example needs.
"""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.nn.functional import scaled_dot_product_attention

import fulmen
import fulmen.distributed

PYTHON = {}


def context(page, heading):
    def register(function):
        PYTHON[page, heading] = function
        return function

    return register


def qkv(*shape, dtype=torch.float32):
    return dict(zip("qkv", torch.randn(3, *shape, dtype=dtype), strict=True))


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_attends(out, q, k, v, tolerance=1e-5, **options):
    q, k, v = (x.double().transpose(-3, -2) for x in (q, k, v))
    expected = scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(-3, -2)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance)


@context("masks.md", "Masks")
def documents_with_prefixes():
    x = yield qkv(1, 16384, 1, 8)
    q, k, v = (x[name][:, 5000:8100] for name in "qkv")
    assert_attends(x["out"][:, 5000:5010], q[:, :10], k[:, :700], v[:, :700])


@context("masks.md", "Additive masks")
def additive_mask():
    additive = torch.zeros(9, 9).index_fill(1, torch.tensor([3]), -torch.inf)
    x = yield qkv(1, 9, 2, 8) | {"additive": additive}
    assert_attends(x["out"], x["q"], x["k"], x["v"], attn_mask=additive.isfinite().tril())


@context("python.md", "`fulmen.attention`")
def attention():
    x = yield qkv(2, 9, 2, 8) | {"bias": torch.randn(9, 9)}
    assert x["lse"].shape == (2, 2, 9)


@context("python.md", "Attention in pieces")
def pieces():
    q, k, v = qkv(1, 10, 2, 8).values()
    x = yield {"q": q, "dout": q, "pieces": [*zip(k.split(6, 1), v.split(6, 1), strict=True)]}
    assert_attends(x["out"], q, k, v)
    assert x["dk"].shape[1] == 6


@context("python.md", "Packed sequences")
def packed():
    x = yield qkv(1000, 2, 8)
    assert_attends(*(x[name][700:] for name in ("out", *"qkv")), is_causal=True)


@context("sdpa.md", "PyTorch's own signature")
def sdpa():
    query, (key, value) = torch.randn(1, 4, 9, 8), torch.randn(2, 1, 2, 9, 8)
    x = yield {"query": query, "key": key, "value": value, "attn_mask": torch.randn(9, 9)}
    assert x["out"].shape == query.shape


@context("serving.md", "Serving")
def step():
    k_pool, v_pool = torch.randn(2, 4, 16, 2, 8)
    cache = {"lengths": int32(0, 20), "page_table": int32([3, 0], [1, 2]), "q_offsets": [0, 5, 6]}
    x = yield qkv(6, 2, 8) | cache | {"k_pool": k_pool, "v_pool": v_pool}
    assert torch.equal(k_pool[2, 4], x["k"][5])
    assert_attends(*(x[name][:5] for name in ("out", *"qkv")), is_causal=True)


@context("serving.md", "Bad values")
def status():
    q, (k_pool, v_pool) = torch.randn(1, 1, 2, 8), torch.randn(2, 2, 16, 2, 8)
    cache = {"lengths": int32(16), "page_table": int32([1]), "k_pool": k_pool, "v_pool": v_pool}
    x = yield cache | {"q": q}
    assert_attends(x["out"], q, k_pool[1:], v_pool[1:])


@context("serving.md", "Latent attention")
def latent():
    q, pool, latents = torch.randn(1, 1, 4, 576), torch.randn(1, 16, 1, 576), torch.randn(576)
    names = {"q": q, "pool": pool, "latents": latents.view(1, 1, 1, 576), "scale": 0.07}
    names["q_nope"], names["q_rope"] = q.split(512, -1)
    names["latent"], names["rope"] = pool.split(512, -1)
    x = yield names | {"cache": fulmen.Cache(9)}
    assert torch.equal(pool[0, 9, 0], latents)
    assert_attends(x["out"], q, pool[:, :9], pool[:, :9, :, :512], scale=0.07)


@context("transformers.md", "transformers")
def small_model():
    config = transformers.LlamaConfig(
        vocab_size=8,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    factory = transformers.AutoModelForCausalLM
    with mock.patch.object(
        factory, "from_pretrained", lambda _, **x: factory.from_config(config, **x)
    ):
        x = yield {}
    assert x["model"].config._attn_implementation == "fulmen"
    assert x["model"](torch.tensor([[1, 2, 3]])).logits.isfinite().all()


@context("compatibility.md", "PyTorch's flash operators")
def activation():
    try:
        yield {}
        assert torch.nn.attention.current_flash_attention_impl() == "fulmen"
    finally:
        torch.nn.attention.restore_flash_attention_impl()


@context("compatibility.md", "FlashInfer")
def paged_decode():
    q, cache = torch.randn(1, 32, 128).bfloat16(), torch.randn(2, 2, 16, 8, 128).bfloat16()
    table = {"indptr": int32(0, 1), "indices": int32(1), "last_page_len": int32(16)}
    x = yield table | {
        "workspace": torch.empty(8, dtype=torch.uint8),
        "q": q,
        "paged_kv_cache": cache,
    }
    assert_attends(x["out"], q, *cache[1], tolerance=2e-2)


@context("compatibility.md", "torch_npu")
def tokens_first():
    x = yield qkv(9, 1, 32 * 128)
    assert_attends(*(x[name].reshape(9, 32, 128) for name in ("out", *"qkv")), is_causal=True)


@contextlib.contextmanager
def one_rank():
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@context("distributed.md", "A call")
def sharded_documents():
    whole = {f"whole_{name}": x for name, x in qkv(1, 4096, 1, 8).items()}
    with one_rank():
        x = yield whole
    assert_attends(*(y[:, 3000:] for y in (x["whole_out"], *whole.values())), is_causal=True)


@context("distributed.md", "Ring, heads, or both")
def mesh():
    with one_rank():
        x = yield {
            "distributed": fulmen.distributed,
            "device": "cpu",
            "nodes": 1,
            "gpus_by_node": 1,
        }
    assert len(x["sharding"].positions) == 4096


C = {
    "c-api.md": (
        "#include <fulmen/fulmen.hpp>\n"
        "extern int64_t batch, tokens, sequences, pages, columns;\n"
        "extern uint64_t seed, step;\n"
        "extern void *q, *k, *v, *out, *workspace, *stream, *mask, *bias, *tile_map;\n"
        "extern fulmen::Problem problem;\n"
        "extern fulmen::Arguments arguments;\n"
    ),
    "compatibility.md": (
        "#include <stdio.h>\n"
        "#include <fulmen/ascend.h>\n"
        "extern fulmen_layout q_layout;\n"
        "extern void *q, *stream, *allocate(uint64_t);\n"
    ),
}
