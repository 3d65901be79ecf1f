"""Fine-tunes a Hugging Face model on packed documents whose tokens are spread over processes.

    torchrun --standalone --nproc-per-node 2 examples/finetune_across_ranks.py

The first rank then takes the same steps alone, with stock attention, and prints both losses.
"""

import argparse
import functools
import os
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers

import fulmen.distributed
from fulmen import masks

IGNORED = -100


@functools.lru_cache(maxsize=4)
def windowed(mask: masks.Mask, tokens: int) -> masks.Mask:
    """Layers that share a mask share its plan."""
    return mask & masks.window(tokens - 1, 0)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    sharding: fulmen.distributed.Sharding,
    whole_mask: masks.Mask,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """For Llama and its relatives, which pass on the keywords that the model was called with."""
    q, k, v = (x.transpose(1, 2).to(value.dtype) for x in (query, key, value))
    mask = whole_mask if sliding_window is None else windowed(whole_mask, sliding_window)
    options = {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
    return fulmen.distributed.attention(q, k, v, sharding, mask=mask, **options), None


def packed_documents(tokenizer: Any, tokens: int) -> tuple[list[int], torch.Tensor]:
    """Pages of Python's manual: their lengths, and ids, positions and labels as (3, 1, tokens)."""
    pages: list[torch.Tensor] = []
    for text in topics.values():
        room = min(tokens - sum(map(len, pages)), tokens // 2)
        if room > 0:
            pages.append(torch.tensor(tokenizer(text, verbose=False).input_ids[:room]))
    lengths = [len(page) for page in pages]
    positions = [torch.arange(length) for length in lengths]
    # A token's label is the next one, which may be on another rank. So shift before sharding.
    labels = [torch.cat([page[1:], torch.tensor([IGNORED])]) for page in pages]
    return lengths, torch.stack([torch.cat(x)[None] for x in (pages, positions, labels)])


def finetune(
    model: Any, batch: torch.Tensor, labelled: int, steps: int, **keywords: Any
) -> list[float]:
    """With a sharding among the keywords, `batch` is this rank's part."""
    # The model stays in eval mode: with dropout the two runs could not be compared.
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    ids, positions, labels = batch
    losses = []
    for _ in range(steps):
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=batch.is_cuda):
            logits = model(ids, position_ids=positions, use_cache=False, **keywords).logits
        loss = torch.nn.functional.cross_entropy(logits[0].float(), labels[0], reduction="sum")
        (loss / labelled).backward()
        loss = loss.detach() / labelled
        if "sharding" in keywords:
            for share in loss, *(p.grad for p in model.parameters()):
                dist.all_reduce(share)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def choose_device(kind: str) -> tuple[torch.device, str]:
    """Also return the back end. NCCL refuses two ranks on one GPU, so those go through gloo."""
    if kind == "cpu":
        return torch.device("cpu"), "gloo"
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    return torch.device("cuda"), "nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo"


def run(name: str, tokens: int, steps: int, device: torch.device) -> None:
    def load(implementation: str) -> Any:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation=implementation, dtype=torch.float32
        )
        return model.to(device)

    transformers.AttentionInterface.register("fulmen_distributed", attention)
    lengths, batch = packed_documents(transformers.AutoTokenizer.from_pretrained(name), tokens)
    batch, labelled = batch.to(device), sum(lengths) - len(lengths)
    mask = masks.causal() & masks.documents(lengths)
    sharding = fulmen.distributed.Sharding(sum(lengths), balance=mask, device=device)

    part = sharding.shard(batch, dim=2)
    model = load("fulmen_distributed")
    together = finetune(model, part, labelled, steps, sharding=sharding, whole_mask=mask)
    if dist.get_rank() != 0:
        return
    # transformers finds the documents from the positions, which start again at each.
    model = load("sdpa")
    alone = finetune(model, batch, labelled, steps)
    print(f"{name}: {sum(lengths)} tokens in {len(lengths)} documents, on {device.type}")
    print(f"step  {dist.get_world_size():>2} ranks  one process")
    for step, (ours, stock) in enumerate(zip(together, alone, strict=True)):
        print(f"{step:>4}{ours:>10.5f}{stock:>13.5f}")
    print(f"largest gap: {max(abs(a - b) for a, b in zip(together, alone, strict=True)):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=512, help="of the whole sequence")
    parser.add_argument("--steps", type=int, default=3)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    if options.tokens < 16 or options.steps < 1:
        parser.error("--tokens must be at least 16, and --steps at least 1")

    device, backend = choose_device(options.device)
    dist.init_process_group(backend)
    run(options.model, options.tokens, options.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
