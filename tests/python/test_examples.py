"""The example programs, run small and without a network."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import rank_programs
import ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern, text)]


def test_loss_curves_fall_together(run, device):
    sizes = "--layers 1 --heads 2 --kv-heads 1 --head-dim 64 --length 96 --batch 2 --steps 12"

    out = run("loss_curve.py", "--device", device, *sizes.split())

    ours = numbers(r"(?m)^ +\d+ +[\d.]+ +([\d.]+)$", out)
    assert len(ours) == 12
    assert ours[-1] < ours[0] - 0.3
    assert numbers(r"largest gap: (\S+)", out)[0] < 0.01
    assert re.search(r"tokens/s: stock [\d,]+, fulmen [\d,]+", out)


def test_loss_curve_refuses_a_text_that_is_too_short(run, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("abc")

    with pytest.raises(SystemExit):
        run("loss_curve.py", "--text", tmp_path / "short.txt")
    assert "the text has 3 bytes" in capsys.readouterr().err


@pytest.fixture
def tiny_model(tmp_path):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.ByteLevelBPETokenizer({c: i for i, c in enumerate(alphabet)}, [])
    bytewise.save(str(tmp_path / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(tmp_path / "tokenizer.json"), eos_token="<end>"
    )
    tokenizer.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(
        vocab_size=257,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    return tmp_path


def test_demo_agrees_with_stock_attention(run, tiny_model, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    out = run("generate_and_finetune.py", "--model", tiny_model, "--tokens", 4, "--steps", 3)

    logits, gradients = numbers(r"differ by at most (\S+)", out)
    if device == "cpu":
        assert "because PyTorch finds no GPU" in out
        assert out.count("the same text") == 2
    else:
        assert "in bf16." in out
    assert max(logits, gradients) < (1e-4 if device == "cpu" else 3e-2)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_finetuning_across_ranks_matches_one_process(tiny_model, where):
    arguments = EXAMPLES / "finetune_across_ranks.py", tiny_model, where
    leader = ranks.SERVER.Process(target=rank_programs.lead_finetuning, args=arguments)

    leader.start()
    leader.join()

    assert leader.exitcode == 0, [x.read_text() for x in tiny_model.glob("rank*.txt")]
    out = (tiny_model / "out0.txt").read_text()
    losses = numbers(r"(?m)^ +\d+ +([\d.]+) +[\d.]+$", out)
    assert losses[2] < losses[1] < losses[0]
    assert numbers(r"largest gap: (\S+)", out)[0] < (1e-5 if where == "cpu" else 5e-3)
