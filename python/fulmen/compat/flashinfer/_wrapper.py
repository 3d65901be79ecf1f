"""What the prefill and decode wrappers share."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fulmen.compat.flashinfer._arguments import (
    EIGHT_BIT,
    PagedCache,
    Scale,
    Scoring,
    check_layout,
    expect,
    pools_of,
    product,
    refuse,
    side_of,
    tensor,
)
from fulmen.compat.flashinfer._buffers import Buffers
from fulmen.compat.flashinfer._step import Scales, Step


class Wrapper:
    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        use_cuda_graph: bool,
        backend: str,
        buffers: dict[str, tuple[str, Tensor | None]],
        mask_buffer: Tensor | None = None,
    ) -> None:
        check_layout(kv_layout)
        self.device = tensor("float_workspace_buffer", workspace).device
        self._kv_layout = kv_layout
        self._backend = backend
        self._buffers = Buffers(self.device, use_cuda_graph, buffers, mask_buffer)
        self._step: Step | None = None

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._buffers.is_fixed

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """Scratch memory comes from PyTorch's allocator, so only the device is checked."""
        found = tensor("float_workspace_buffer", float_workspace_buffer).device
        if found != self.device:
            raise ValueError(
                f"flashinfer: float_workspace_buffer is on {found}, but the wrapper is on "
                f"{self.device}."
            )

    def end_forward(self) -> None:
        """There is nothing to release."""

    def _planned(self) -> Step:
        if self._step is None:
            raise RuntimeError("flashinfer: call plan() before run().")
        return self._step

    def _rescore(self, scoring: Scoring) -> None:
        """For the older calls, which restate the options. A planned encoding or softcap stays."""
        step = self._planned()
        if scoring.positions == "NONE":
            scoring = replace(scoring, positions=step.scoring.positions)
        scoring = replace(scoring, softcap=scoring.softcap or step.scoring.softcap)
        if scoring != step.scoring:
            self._step = replace(step, scoring=scoring)

    def _run_paged(
        self,
        step: Step,
        q: Tensor,
        cache: PagedCache,
        scales: Scales,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        window_left: int | None,
        sinks: Tensor | None,
    ) -> Any:
        left = step.scoring.left if window_left is None else side_of("window_left", window_left)
        if left != step.scoring.left:
            if self._backend != "trtllm-gen":
                raise ValueError(
                    f"flashinfer: window_left is {window_left}, but the plan has "
                    f"{-1 if step.scoring.left is None else step.scoring.left}."
                )
            step = replace(step, scoring=replace(step.scoring, left=left))
        out, lse = step.results(tensor("q", q), out, lse, return_lse)
        step.run(q, *pools_of(cache, self._kv_layout), scales, sinks, out, lse)
        return (out, lse) if return_lse else out


def scales_of(step: Step, by_head: tuple[Any, ...], **given: Scale) -> Scales:
    """`by_head` is the further positional arguments of a run, and `given` its four scales."""
    shapes = step.shapes
    tensors: list[Tensor | None] = [None] * 3
    if shapes.q_dtype in EIGHT_BIT and len(by_head) == 3:
        for n, heads in enumerate((shapes.heads, shapes.kv_heads, shapes.kv_heads)):
            if by_head[n] is not None:
                expect(f"the scales of {'qkv'[n]}", by_head[n], (heads,), torch.float32)
        tensors = list(by_head)
    else:
        refuse("user kernel code", **{"a further positional argument": by_head or None})

    # With 8 bits the kernels read a scale themselves, so nothing waits for the device.
    for name, scale in list(given.items()):
        if shapes.kv_dtype in EIGHT_BIT and isinstance(scale, Tensor) and scale.numel() == 1:
            n = 1 if name[0] in "qk" else 2
            scale = scale.reshape(1).to(step.batch.k_offsets.device)
            tensors[n] = scale if (earlier := tensors[n]) is None else scale * earlier
            given[name] = None
    return Scales(
        product(q_scale=given["q_scale"], k_scale=given["k_scale"]),
        product(v_scale=given["v_scale"], o_scale=given.get("o_scale")),
        q=tensors[0],
        k=tensors[1],
        v=tensors[2],
    )
