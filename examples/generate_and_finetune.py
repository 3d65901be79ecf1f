"""A pretrained model generates text and takes some fine-tuning steps with Fulmen as its attention.

The same is done with stock attention (PyTorch's SDPA), to show the agreement and both times.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tqdm import trange

import fulmen
import fulmen.integrations.transformers

ATTENTIONS = {"stock": "sdpa", "fulmen": "fulmen"}
PROMPTS = ["Lightning is", "The best way to learn a programming language is to"]


@dataclass
class Generation:
    texts: list[str]
    prompt_logits: torch.Tensor
    seconds: float


@dataclass
class Training:
    losses: list[float]
    first_gradient: torch.Tensor
    seconds_per_step: float


def choose_device() -> tuple[torch.device, str]:
    """The GPU if Fulmen runs on it, else the CPU, and a description that says why."""
    on_cpu = f"the CPU in fp32 with {torch.get_num_threads()} threads"
    if not torch.cuda.is_available():
        return torch.device("cpu"), f"{on_cpu}, because PyTorch finds no GPU"
    probe = torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
    try:
        fulmen.attention(probe, probe, probe)
    except RuntimeError as error:
        return torch.device("cpu"), f"{on_cpu}, because Fulmen cannot use the GPU: {error}"
    return torch.device("cuda"), f"{torch.cuda.get_device_name()} in bf16"


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def load(name: str, attention: str, device: torch.device, dtype: torch.dtype) -> Any:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=dtype
    )
    return model.to(device)


@torch.no_grad()
def generate(model: Any, tokenizer: Any, tokens: int) -> Generation:
    """Continues a left-padded batch of prompts greedily."""
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(model.device)
    logits = model(**batch).logits[batch.attention_mask.bool()].float()
    options = {"do_sample": False, "pad_token_id": tokenizer.pad_token_id}

    # On a GPU, either attention builds kernels for the shapes that it first meets.
    model.generate(**batch, **options, max_new_tokens=tokens if logits.is_cuda else 2)
    start = now(model.device)
    ids = model.generate(**batch, **options, max_new_tokens=tokens)
    seconds = now(model.device) - start
    return Generation(tokenizer.batch_decode(ids, skip_special_tokens=True), logits, seconds)


def finetune(model: Any, batch: torch.Tensor, steps: int, label: str) -> Training:
    """Takes AdamW steps on one batch. The first warms up, and is not timed."""
    # The model stays in eval mode: with dropout the two runs could not be compared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    losses, finished = [], []
    for step in trange(steps, desc=label, leave=False, disable=None):
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        if step == 0:
            gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        finished.append(now(batch.device))
    return Training(losses, gradient, (finished[-1] - finished[0]) / (steps - 1))


def difference(actual: torch.Tensor, expected: torch.Tensor) -> str:
    relative = (actual - expected).abs().max() / expected.abs().max()
    return f"differ by at most {relative:.1e} of the largest"


def show_generation(name: str, tokenizer: Any, device: torch.device, tokens: int) -> None:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    stock, ours = (
        generate(load(name, attention, device, dtype), tokenizer, tokens)
        for attention in ATTENTIONS.values()
    )
    print(f"\nGenerating {tokens} tokens for each of {len(PROMPTS)} prompts")
    for text, stock_text in zip(ours.texts, stock.texts, strict=True):
        print(f"  fulmen     {text!r}")
        print(f"  stock      {'the same text' if stock_text == text else repr(stock_text)}")
    if ours.texts != stock.texts and dtype == torch.bfloat16:
        print("             (in bf16, rounding can tip the choice between two likely tokens)")
    print(f"  logits     {difference(ours.prompt_logits, stock.prompt_logits)}")
    print(f"  time       fulmen {ours.seconds:.2f} s, stock {stock.seconds:.2f} s")


def show_finetuning(name: str, tokenizer: Any, device: torch.device, steps: int) -> None:
    rows, length = (8, 1024) if device.type == "cuda" else (1, 256)
    manual = "\n".join(topics.values())[: 10 * rows * length]
    ids = tokenizer(manual, return_tensors="pt", verbose=False).input_ids
    batch = ids[0, : rows * length].view(rows, length).to(device)

    print(f"\nFine-tuning for {steps} steps on {rows} x {length} tokens of Python's manual")
    stock, ours = (
        finetune(load(name, attention, device, torch.float32), batch, steps, label)
        for label, attention in ATTENTIONS.items()
    )
    for label, run in (("fulmen", ours), ("stock", stock)):
        print(f"  {label:<11}loss {'  '.join(f'{loss:.4f}' for loss in run.losses)}")
    print(f"  gradients  {difference(ours.first_gradient, stock.first_gradient)}")
    print(
        f"  step time  fulmen {ours.seconds_per_step:.3f} s, stock {stock.seconds_per_step:.3f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="to generate for each prompt")
    parser.add_argument("--steps", type=int, default=4, help="of fine-tuning")
    options = parser.parse_args()
    if options.tokens < 1 or options.steps < 2:
        parser.error("--tokens must be at least 1, and --steps at least 2")

    fulmen.integrations.transformers.register()
    device, description = choose_device()
    print(f"Running {options.model} on {description}.", flush=True)
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
        load(options.model, "fulmen", torch.device("cpu"), torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}\nWithout a network, use --model FOLDER.")
    transformers.logging.disable_progress_bar()  # The download is done.
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    show_generation(options.model, tokenizer, device, options.tokens)
    show_finetuning(options.model, tokenizer, device, options.steps)


if __name__ == "__main__":
    main()
