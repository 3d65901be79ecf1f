"""Trains a Llama-shaped model on the bytes of a text, with stock attention and with Fulmen.

Both runs start from the same weights and see the same batches, in bf16 autocast. The defaults suit
an H100. On a CPU try: --layers 2 --heads 2 --kv-heads 1 --head-dim 64 --length 256 --batch 2
"""

import argparse
import math
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from tqdm import tqdm

import fulmen.integrations.transformers

UNTIMED_STEPS = 5
PEAK_LEARNING_RATE = 3e-4


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_options() -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's manual)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    sizes = {"layers": 4, "heads": 8, "kv-heads": 2, "head-dim": 128, "length": 4096, "batch": 4}
    for name, default in {**sizes, "steps": 100}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args()

    try:
        text = options.text.read_bytes() if options.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) < options.length:
        parser.error(f"the text has {len(text)} bytes, fewer than --length {options.length}")
    if options.steps <= UNTIMED_STEPS:
        parser.error(f"--steps must be more than the {UNTIMED_STEPS} that warm up")
    if options.heads % options.kv_heads:
        parser.error(f"--heads {options.heads} is no multiple of --kv-heads {options.kv_heads}")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    options.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    return options, text


def draw_batches(text: bytes, options: argparse.Namespace) -> torch.Tensor:
    """Random windows of the text, as bytes [steps, batch, length]."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, options.length, 1)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(len(windows), (options.steps, options.batch), generator=generator)
    return windows[starts].to(options.device)


def build_model(attention: str, options: argparse.Namespace) -> Any:
    width = options.heads * options.head_dim
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        num_key_value_heads=options.kv_heads,
        max_position_embeddings=options.length,
        use_cache=False,
    )
    factory: Any = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(options.device):
        return factory.from_config(config, attn_implementation=attention).train()


def train(model: Any, batches: torch.Tensor, label: str) -> tuple[list[float], float]:
    """Returns the loss of each step, and tokens per second after warm-up."""
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_LEARNING_RATE, (0.9, 0.95), fused=True)

    def warm_up_then_decay(step: int) -> float:
        done = (step + 1) / len(batches)
        return min(1, done / 0.2) * (0.55 + 0.45 * math.cos(math.pi * done))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up_then_decay)
    losses: list[torch.Tensor] = []
    for step, batch in enumerate(tqdm(batches, desc=label, leave=False, disable=None)):
        if step == UNTIMED_STEPS:
            if batch.is_cuda:
                torch.cuda.synchronize()
            start = time.perf_counter()
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = model(batch.long(), labels=batch.long()).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    curve = torch.stack(losses).tolist()  # Waits for the device.
    return curve, batches[UNTIMED_STEPS:].numel() / (time.perf_counter() - start)


def main() -> None:
    options, text = parse_options()
    fulmen.integrations.transformers.register()
    batches = draw_batches(text, options)
    where = torch.cuda.get_device_name() if batches.is_cuda else "the CPU"
    print(
        f"{options.layers} layers, {options.heads} heads on {options.kv_heads} of dim "
        f"{options.head_dim}; {options.batch} x {options.length} tokens a step, on {where}"
    )
    stock, stock_speed = train(build_model("sdpa", options), batches, "stock")
    ours, our_speed = train(build_model("fulmen", options), batches, "fulmen")

    print(f"\n{'step':>6}{'stock':>10}{'fulmen':>10}")
    for step in sorted({*range(0, options.steps, max(1, options.steps // 20)), options.steps - 1}):
        print(f"{step:>6}{stock[step]:>10.4f}{ours[step]:>10.4f}")
    gaps = (torch.tensor(ours) - torch.tensor(stock)).abs()
    print(f"\nlargest gap: {gaps.max():.4f} at step {gaps.argmax()}; mean gap: {gaps.mean():.4f}")
    print(f"tokens/s: stock {stock_speed:,.0f}, fulmen {our_speed:,.0f}")


if __name__ == "__main__":
    main()
