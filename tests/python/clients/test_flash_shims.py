"""The packages under shims/, as ring-flash-attn, transformers and TransformerEngine use them."""

import copy
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import flash_formula as formula
import fulmen
from client_checks import exact_gradients
from flash_formula import exact, inputs, noise, offsets_of, on_cpu_and_gpu, split
from fulmen import _core

SHIMS = Path(__file__).parents[3] / "shims"


@pytest.fixture(scope="module", autouse=True)
def site(tmp_path_factory):
    """What pip would install, built by setuptools alone so that it needs no network."""
    folder = tmp_path_factory.mktemp("site")
    for name in "flash-attn", "flash-attn-3":
        source = shutil.copytree(SHIMS / name, tmp_path_factory.mktemp("source") / name)
        steps = "-q", "egg_info", "--egg-base", folder, "build_py", "--build-lib", folder
        setup = sys.executable, "-c", "import setuptools; setuptools.setup()"
        subprocess.run([*setup, *steps], cwd=source, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield folder


def test_names_and_versions_are_those_that_callers_look_for():
    private = ["_flash_attn_forward", "_flash_attn_backward", "flash_attn_varlen_func"]
    for module, names in {
        "flash_attn": ["flash_attn_func", "flash_attn_interface"],
        "flash_attn.flash_attn_interface": [*private, "_flash_attn_varlen_backward"],
        "flash_attn.bert_padding": ["unpad_input", "index_first_axis"],
        "flash_attn.layers.rotary": ["apply_rotary_emb", "RotaryEmbedding"],
        "flash_attn.ops.triton.rotary": ["apply_rotary"],
        "flash_attn_2_cuda": ["fwd", "varlen_fwd", "bwd", "varlen_bwd", "fwd_kvcache"],
        "flash_attn_interface": private,
        "flash_attn_3.flash_attn_interface": private,
    }.items():
        assert set(names) <= set(dir(importlib.import_module(module)))
    assert (
        importlib.metadata.version("flash-attn") == sys.modules["flash_attn"].__version__ == "2.8.3"
    )
    assert importlib.metadata.version("flash-attn-3") == "3.0.0"


def test_the_private_functions_are_operators():
    importlib.import_module("flash_attn")
    leaves = [x.detach() for x in inputs("cpu", (2, 5), (2, 7))]
    dout, options = (
        noise("cpu", *leaves[0].shape, seed=9),
        (0.0, 0.2, True, -1, -1, 0.0, None, False),
    )

    def both_passes(dout, *leaves):
        out, lse, _, _ = torch.ops.flash_attn._flash_attn_forward(*leaves, *options)
        gradients = [torch.empty_like(x) for x in leaves]
        sums = torch.ops.flash_attn._flash_attn_backward(
            dout, *leaves, out, lse, *gradients, *options
        )
        return *gradients, out, lse, sums

    results = both_passes(dout, *leaves)

    exact_leaves = exact(*leaves)
    exact_out, _ = formula.dense(*exact_leaves, softmax_scale=0.2, causal=True)
    formula.assert_gradients(results[:3], exact_gradients(exact_out, exact_leaves, dout))
    declared = both_passes(*(x.to("meta") for x in (dout, *leaves)))
    assert [x.stride() for x in declared] == [x.stride() for x in results]


def ring_tokens(name, rank, lengths):
    """The tokens that each of ring-flash-attn's schemes gives to one of two ranks."""
    tokens = torch.arange(sum(lengths))
    if name.startswith("llama3"):
        return tokens.chunk(2)[rank]
    if name.startswith("stripe"):
        return tokens[rank::2]
    quarters = (rank, 3 - rank) if name.startswith("zigzag") else (2 * rank, 2 * rank + 1)
    return torch.cat([x.chunk(4)[n] for x in tokens.split(lengths) for n in quarters])


def test_ring_flash_attn_on_two_ranks(site, tmp_path):
    if importlib.util.find_spec("ring_flash_attn") is None:
        pytest.skip("needs ring-flash-attn")
    names = [f"{x}_flash_attn_func" for x in ("ring", "zigzag_ring", "stripe")]
    names += [f"{x}_flash_attn_varlen_func" for x in ("ring", "zigzag_ring", "llama3")]
    tensors = *inputs("cpu", (24,), (24,)), noise("cpu", 24, formula.HEADS, formula.DIM, seed=9)
    tensors = [x.detach().bfloat16() for x in tensors]
    lengths = {name: [8, 16] if "varlen" in name else [24] for name in names}

    def share(name, rank):
        parts = [x[ring_tokens(name, rank, lengths[name])] for x in tensors]
        if "varlen" in name:
            return parts, offsets_of(lengths[name], "cpu")
        return [x[None] for x in parts], None

    torch.save([{name: share(name, n) for name in names} for n in (0, 1)], tmp_path / "inputs.pt")
    path = [site, Path(fulmen.__file__).parents[1], *filter(None, sys.path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    script = Path(__file__).with_name("ring_ranks.py")
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True, timeout=200)

    for name in names:
        leaves, offsets = exact(*tensors[:3]), offsets_of(lengths[name], "cpu")
        out, _ = formula.packed(*(split(x, offsets) for x in leaves), causal=True)
        expected = out, *exact_gradients(out, leaves, tensors[3])
        for rank in 0, 1:
            own = ring_tokens(name, rank, lengths[name])
            for result, whole in zip(
                torch.load(tmp_path / f"{rank}.pt")[name], expected, strict=True
            ):
                error = result.double().view(whole[own].shape) - whole[own]
                assert error.norm() < torch.finfo(torch.bfloat16).eps * whole[own].norm(), name


@pytest.fixture(scope="module")
def transformers():
    """It offers flash attention only if it finds a GPU, and remembers what it found."""
    module = pytest.importorskip("transformers")
    checks = module.utils.import_utils
    # Another test file may have imported it before the shims were there.
    if hasattr(checks, "PACKAGE_DISTRIBUTION_MAPPING"):
        checks.PACKAGE_DISTRIBUTION_MAPPING.update(importlib.metadata.packages_distributions())
    else:
        checks._package_distribution_mapping.cache_clear()
    with mock.patch.object(checks, "is_torch_cuda_available", return_value=True):
        for check in checks.is_flash_attn_2_available, checks.is_flash_attn_3_available:
            check.cache_clear()
            assert check()
    return module


SIZES = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "pad_token_id": 0}
SIZES |= {"initializer_range": 0.1}  # Large enough for attention to be far from uniform.


def logits_and_gradient(model, form, is_flash):
    ids = torch.randint(1, 96, (2, 20), generator=torch.Generator().manual_seed(0)).to(model.device)
    mask = torch.ones_like(ids)
    mask[0, :6] = "padded" not in form
    if form == "packed" and is_flash:
        positions = torch.arange(40, device=model.device)[None] % 20
        logits = model(ids.view(1, 40), position_ids=positions, use_cache=False).logits.view(
            2, 20, -1
        )
    elif "cached" in form:  # A prompt, then several tokens, then one.
        cache, steps = None, []
        for begin, end in (0, 15), (15, 19), (19, 20):
            step = model(ids[:, begin:end], mask[:, :end], None, cache, use_cache=True)
            cache, steps = step.past_key_values, [*steps, step.logits]
        logits = torch.cat(steps, 1)
    else:
        logits = model(ids, mask).logits
    logits = logits[mask.bool()].double()
    weight = model.model.layers[0].self_attn.k_proj.weight
    return logits.detach(), torch.autograd.grad(logits.square().mean(), weight)[0].double()


@on_cpu_and_gpu
@pytest.mark.parametrize("form", ["plain", "padded", "packed", "cached", "padded and cached"])
@pytest.mark.parametrize("implementation", ["flash_attention_2", "flash_attention_3"])
def test_transformers_agrees_with_its_own_attention(transformers, device, implementation, form):
    config = transformers.MistralConfig(**SIZES, sliding_window=9)
    torch.manual_seed(0)
    ours = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation, dtype=torch.bfloat16
    ).to(device)
    plain, wide = copy.deepcopy(ours), copy.deepcopy(ours).double()
    plain.set_attn_implementation("eager")
    wide.set_attn_implementation("sdpa")

    with mock.patch.object(_core, "run", wraps=_core.run) as run:
        results = logits_and_gradient(ours, form, True)

    assert run.call_count == 2 * 2 * (3 if "cached" in form else 1)
    others = logits_and_gradient(plain, form, False), logits_and_gradient(wide, form, False)
    # Rounding elsewhere in the model sets the scale; a wrong mask is off by tens of percent.
    for result, eager, truth in zip(results, *others, strict=True):
        assert (result - truth).norm() <= 2 * (eager - truth).norm() < 0.2 * truth.norm()
