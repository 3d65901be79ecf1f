"""Fulmen and its peers, each called as its users would call it."""

import contextlib
import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulmen
from fulmen import _core, _request, masks
from fulmen._bench.case import Case
from fulmen._bench.check import Pattern

Forward = Callable[[], torch.Tensor]
Backward = Callable[[], Sequence[torch.Tensor]]

LARGEST_DENSE_MASK = 1 << 30


class Contender:
    """An implementation under test. Any method may raise to refuse a case.

    Only the calls that forward() and backward() return are timed.
    """

    name: str
    heads_first = False  # Whether the output is (batch, heads, tokens, dim).

    def is_installed(self) -> bool:
        return True

    @contextlib.contextmanager
    def settings(self, case: Case) -> Iterator[None]:
        """Global switches that hold whenever this contender runs."""
        yield

    def mask(self, case: Case) -> Any:
        """What a model would build once for all its layers, or None."""
        return None

    def forward(self, case: Case, mask: Any) -> Forward:
        raise NotImplementedError

    def backward(self, case: Case, forward: Forward) -> Backward:
        """A call that returns dq, dk and dv, and the bias's gradient if there is one."""
        out = forward()
        dout = case.dout.transpose(1, 2) if self.heads_first else case.dout
        return lambda: torch.autograd.grad(out, case.inputs, dout, retain_graph=True)

    def dropout_pattern(self, case: Case) -> Pattern | None:
        """That of the last forward call, if the contender can tell."""
        return None


def refuse(case: Case, *features: str) -> None:
    for feature in features:
        if getattr(case.workload, feature):
            raise NotImplementedError(f"has no form of the workload's {feature!r}")


class Fulmen(Contender):
    name = "fulmen"
    _seed: torch.Tensor | None = None

    def mask(self, case: Case) -> Any:
        w = case.workload
        if w.padded:
            mask = masks.dense(case.dense_mask)
        elif w.prefix:
            documents = masks.documents(list(w.docs))
            mask = documents & masks.causal() | masks.prefix(w.prefix, documents=documents)
        elif w.window is not None:
            return masks.window(w.window, 0)
        else:
            return masks.causal() if w.causal else None
        # The mask keeps the ranges and the tile map that its first call would build.
        unset = dict.fromkeys(
            ("sequences", "scale", "bias", "softcap", "alibi", "sinks", "dropout")
        )
        _request.translate("forward", case.q, case.k, case.v, mask, deterministic=False, **unset)
        return mask

    def forward(self, case: Case, mask: Any) -> Forward:
        w = case.workload
        if w.page:
            k_pages, v_pages, table = case.paged
            plan = fulmen.plan(cache=fulmen.Cache(case.lengths, table))
            return lambda: plan.run(case.q, k_pages, v_pages)
        options: dict[str, Any] = {"mask": mask}
        if w.bias:
            options["bias"] = case.bias
        if w.deterministic:
            options["deterministic"] = True
        if w.docs and not w.prefix:
            options["sequences"] = fulmen.Sequences(case.doc_offsets)
        q, k, v = case.q, case.k, case.v
        if not w.dropout:
            return lambda: fulmen.attention(q, k, v, **options)

        def with_dropout() -> torch.Tensor:
            results: tuple[torch.Tensor, torch.Tensor] = fulmen.attention(
                q, k, v, dropout=w.dropout, extras="dropout_seed", **options
            )
            out, self._seed = results
            return out

        return with_dropout

    def dropout_pattern(self, case: Case) -> Pattern | None:
        w = case.workload
        if not w.dropout or self._seed is None:
            return None
        seed, offset = self._seed.tolist()

        def kept(batch: int, head: int) -> torch.Tensor:
            pattern = np.empty((w.query_length, w.seq), np.uint8)
            _core.dropout_pattern(pattern, w.dropout, seed, offset, batch * w.heads[0] + head, 0, 0)
            return torch.from_numpy(pattern).to(case.device)

        return kept


class FulmenPortable(Fulmen):
    """Fulmen's portable kernels, on a GPU where it would choose others."""

    name = "portable"

    def is_installed(self) -> bool:
        return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)

    @contextlib.contextmanager
    def settings(self, case: Case) -> Iterator[None]:
        before = os.environ.get("FULMEN_GPU_KERNELS", "")
        os.environ["FULMEN_GPU_KERNELS"] = "portable"
        try:
            yield
        finally:
            os.environ["FULMEN_GPU_KERNELS"] = before


class Sdpa(Contender):
    """PyTorch's scaled_dot_product_attention, held to one back end."""

    heads_first = True

    def __init__(self, name: str, backends: list[SDPBackend]) -> None:
        self.name = name
        self._backends = backends

    @contextlib.contextmanager
    def settings(self, case: Case) -> Iterator[None]:
        with sdpa_kernel(self._backends), _determinism(case.workload.deterministic):
            yield

    def mask(self, case: Case) -> Any:
        w = case.workload
        if not w.needs_mask:
            return None
        if w.query_length * w.seq > LARGEST_DENSE_MASK:
            raise NotImplementedError(f"needs a dense {w.query_length} x {w.seq} mask")
        # SDPA would turn a boolean mask into this one in every call.
        mask = case.dense_mask
        return torch.zeros_like(mask, dtype=case.dtype).masked_fill_(~mask, -torch.inf)

    def forward(self, case: Case, mask: Any) -> Forward:
        w = case.workload
        q, k, v = (x.transpose(1, 2) for x in (case.q, case.k, case.v))
        added = case.bias if w.bias else mask
        causal, grouped = w.causal and mask is None, w.heads[0] != w.heads[1]
        return lambda: F.scaled_dot_product_attention(
            q, k, v, added, w.dropout, causal, enable_gqa=grouped
        )


@contextlib.contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    if not wanted:
        yield
        return
    switches: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), switches.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    switches.fill_uninitialized_memory = False  # A debugging aid, which the peer need not pay for.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        switches.fill_uninitialized_memory = before[1]


class TorchFlash(Sdpa):
    """PyTorch's FlashAttention-2. Only the operator under SDPA takes windows and documents."""

    def __init__(self) -> None:
        super().__init__("fa2", [SDPBackend.FLASH_ATTENTION])

    def mask(self, case: Case) -> Any:
        refuse(case, "padded", "prefix", "spread", "bias")

    def forward(self, case: Case, mask: Any) -> Forward:
        w = case.workload
        if not w.needs_mask:
            return super().forward(case, mask)
        tensors = [x.squeeze(0) if w.docs else x for x in (case.q, case.k, case.v)]
        offsets = case.doc_offsets if w.docs else None
        longest = max(w.docs, default=w.seq)
        window = {} if w.window is None else {"window_size_left": w.window, "window_size_right": 0}

        def call() -> torch.Tensor:
            out: torch.Tensor = torch.ops.aten._flash_attention_forward(
                *tensors, offsets, offsets, longest, longest, w.dropout, w.causal, False, **window
            )[0]
            return (out.unsqueeze(0) if w.docs else out).transpose(1, 2)

        return call


class Flex(Contender):
    """PyTorch's FlexAttention, compiled for each row's shapes."""

    name = "flex"
    heads_first = True

    def is_installed(self) -> bool:
        return importlib.util.find_spec("triton") is not None

    @contextlib.contextmanager
    def settings(self, case: Case) -> Iterator[None]:
        # A backward pass that reuses its saved buffers cannot run twice on one graph.
        config: Any = importlib.import_module("torch._functorch.config")
        with config.patch(donated_buffer=False):
            yield

    def mask(self, case: Case) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        refuse(case, "dropout", "mla")
        w = case.workload
        if not (w.causal or w.needs_mask):
            return None
        if w.query_length * w.seq > LARGEST_DENSE_MASK:
            raise NotImplementedError(f"builds its block mask from {w.query_length} x {w.seq} bits")
        begin, end, left = case.begin.int(), case.end.int(), w.window

        def seen(b: Any, _: Any, i: Any, j: Any) -> Any:
            if left is not None:
                return (j <= i) & (j >= i - left)
            return (begin[b, i] <= j) & (j < end[b, i]) if w.needs_mask else j <= i

        batch = w.batch if w.padded or w.spread or w.docs else None
        return create_block_mask(seen, batch, None, w.query_length, w.seq, device=case.device)

    def forward(self, case: Case, mask: Any) -> Forward:
        from torch.nn.attention.flex_attention import flex_attention

        # Past its limit of recompilations, torch.compile would run the unfused function.
        torch.compiler.reset()
        attend: Any = torch.compile(flex_attention, dynamic=False, fullgraph=True)
        q, k, v = (x.transpose(1, 2) for x in (case.q, case.k, case.v))
        bias = None if case.bias is None else case.bias.squeeze(0)
        add_bias = None if bias is None else lambda s, _, h, i, j: s + bias[h, i, j]
        grouped = q.shape[1] != k.shape[1]
        return lambda: attend(q, k, v, score_mod=add_bias, block_mask=mask, enable_gqa=grouped)


class FlashAttention(Contender):
    """The flash_attn (2) and flash_attn_interface (3) packages, which share these arguments."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self._module = module

    def is_installed(self) -> bool:
        """Fulmen's own shims carry the same names, and do not count."""
        spec = importlib.util.find_spec(self._module)
        if spec is None or spec.origin is None:
            return False
        return b"fulmen.compat" not in Path(spec.origin).read_bytes()

    def forward(self, case: Case, mask: Any) -> Forward:
        refuse(case, "padded", "prefix", "bias")
        package = importlib.import_module(self._module)
        w, q, k, v = case.workload, case.q, case.k, case.v
        if w.page:
            return self._decode(package, case)

        options: dict[str, Any] = {"causal": w.causal, "deterministic": w.deterministic}
        if w.window is not None:
            options["window_size"] = (w.window, 0)
        if w.dropout:
            options["dropout_p"] = w.dropout
        if not w.docs:
            return lambda: package.flash_attn_func(q, k, v, **options)
        packed = (*(x.squeeze(0) for x in (q, k, v)), *[case.doc_offsets] * 2, *[max(w.docs)] * 2)
        return lambda: package.flash_attn_varlen_func(*packed, **options).unsqueeze(0)

    def _decode(self, package: Any, case: Case) -> Forward:
        """Only FlashAttention-3 takes pages this small, and latent attention, in its qv form."""
        q, k, v = case.q, case.k, case.v
        options = {"cache_seqlens": case.lengths}
        if self._module != "flash_attn":
            k, v, options["page_table"] = case.paged
            if case.workload.mla:
                latent = v.shape[3]
                options["qv"], q, k = q[..., :latent], q[..., latent:], k[..., latent:]
        return lambda: package.flash_attn_with_kvcache(q, k, v, **options)


def peers(device: str) -> list[Contender]:
    """Every peer that the benchmark knows for this kind of device, installed or not."""
    if device == "cpu":
        return [Sdpa("sdpa", [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])]
    return [
        FulmenPortable(),
        Sdpa("cudnn", [SDPBackend.CUDNN_ATTENTION]),
        TorchFlash(),
        Flex(),
        FlashAttention("flash_attn", "flash_attn"),
        FlashAttention("fa3", "flash_attn_interface"),
    ]
