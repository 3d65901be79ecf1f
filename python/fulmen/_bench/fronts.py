"""Fulmen behind other libraries' interfaces, on a plain causal workload."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.attention
import torch.nn.functional as F

from fulmen import compat, integrations
from fulmen._bench.case import Case
from fulmen._bench.contenders import Backward, Contender, FlashAttention, Forward, Fulmen


class FlashPrivate(Contender):
    """The pair of functions that ring attention calls. It also returns the LSE and softmax_d."""

    name = "fa2-private"

    def forward(self, case: Case, mask: Any) -> Forward:
        return lambda: self._run(case)[0]

    def backward(self, case: Case, forward: Forward) -> Backward:
        out, lse, _, _ = self._run(case)
        dq, dk, dv = (torch.empty_like(x) for x in case.inputs)

        def call() -> list[torch.Tensor]:
            compat.flash_attn.flash_attn_interface._flash_attn_backward(
                case.dout, case.q, case.k, case.v, out, lse, dq, dk, dv, 0.0, None, True, -1, -1,
                0.0, None, False,
            )  # fmt: skip
            return [dq, dk, dv]

        return call

    def _run(self, case: Case) -> tuple[torch.Tensor, ...]:
        return compat.flash_attn.flash_attn_interface._flash_attn_forward(
            case.q, case.k, case.v, 0.0, None, True, -1, -1, 0.0, None, False
        )


class FlashInfer(Contender):
    """The ragged prefill wrapper. Its plan is made outside the timing."""

    name = "flashinfer"

    def forward(self, case: Case, mask: Any) -> Forward:
        batch, tokens, heads, dim = case.q.shape
        q, k, v = (x.detach().flatten(0, 1) for x in case.inputs)
        offsets = torch.arange(batch + 1, dtype=torch.int32, device=case.device) * tokens
        workspace = torch.empty(128 << 20, dtype=torch.uint8, device=case.device)
        wrapper = compat.flashinfer.BatchPrefillWithRaggedKVCacheWrapper(workspace)
        wrapper.plan(offsets, offsets, heads, k.shape[1], dim, causal=True, q_data_type=case.dtype)
        return lambda: wrapper.run(q, k, v).view(case.q.shape)

    def backward(self, case: Case, forward: Forward) -> Backward:
        raise NotImplementedError("has no backward pass")


class TorchNpu(Contender):
    name = "torch_npu"

    def forward(self, case: Case, mask: Any) -> Forward:
        hidden = torch.ones(2048, 2048, dtype=torch.bool, device=case.device).triu(1)
        _, _, heads, dim = case.q.shape
        return lambda: compat.torch_npu.npu_fusion_attention(
            case.q, case.k, case.v, heads, "BSND", atten_mask=hidden, scale=dim**-0.5, sparse_mode=2
        )[0]


class CompatSdpa(Contender):
    name = "compat.sdpa"
    heads_first = True

    def forward(self, case: Case, mask: Any) -> Forward:
        attend = self._function()
        q, k, v = (x.transpose(1, 2) for x in case.inputs)
        return lambda: attend(q, k, v, is_causal=True, enable_gqa=True)

    def _function(self) -> Any:
        return compat.sdpa.scaled_dot_product_attention


class Activated(CompatSdpa):
    """PyTorch's own function, with Fulmen as its flash implementation."""

    name = "activated"

    @contextlib.contextmanager
    def settings(self, case: Case) -> Iterator[None]:
        integrations.pytorch.activate()
        try:
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
                yield
        finally:
            torch.nn.attention.restore_flash_attention_impl()

    def _function(self) -> Any:
        return F.scaled_dot_product_attention


def front_ends() -> list[Contender]:
    return [
        Fulmen(),
        FlashAttention("compat.fa2", "fulmen.compat.flash_attn"),
        FlashPrivate(),
        FlashAttention("compat.fa3", "fulmen.compat.flash_attn_3"),
        FlashInfer(),
        TorchNpu(),
        CompatSdpa(),
        Activated(),
    ]
