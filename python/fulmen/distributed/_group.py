"""Everything that passes between the ranks of a process group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

GroupLike: TypeAlias = dist.ProcessGroup | DeviceMesh
Messages: TypeAlias = Sequence[tuple[int, Tensor]]
"""Contiguous tensors, each with its peer. Those of one pair of ranks arrive in their order."""

_HEAD_START_CYCLES = 30_000


@contextmanager
def _naming_failures() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RuntimeError(
            f"fulmen.distributed: rank {dist.get_rank()} could not exchange data. Another rank may "
            f"have died, or left out this call. The transport reports: {error}"
        ) from error


class Group:
    """Without a process group, it is this rank alone."""

    def __init__(self, name: str, given: GroupLike | None) -> None:
        if isinstance(given, DeviceMesh):
            if given.ndim != 1:
                raise ValueError(
                    f"Sharding: {name} is a mesh of {given.ndim} axes. Give one, as mesh['name']."
                )
            given = given.get_group()
        if given is not None and not isinstance(given, dist.ProcessGroup):
            raise TypeError(
                f"Sharding: {name} must be a process group that this rank is in, or one axis of a "
                f"DeviceMesh, not {given!r}."
            )
        self._group = given
        self.rank: int = 0 if given is None else given.rank()
        self.size: int = 1 if given is None else given.size()
        pairs = [] if given is None else dist.get_backend_config(given).split(",")
        self._backends = dict(pair.split(":") for pair in pairs)
        self._is_connected = given is None

    def _wire(self, x: Tensor) -> torch.device:
        """Where x must be to travel. gloo sends only from the host, and NCCL only from a GPU."""
        if self._backends.get(x.device.type, "gloo") != "gloo":
            return x.device
        return torch.device("cpu" if "cpu" in self._backends else "cuda")

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's x, along a new first axis."""
        if self._group is None:
            return x[None]
        sent = x.to(self._wire(x))
        stacked = sent.new_empty(self.size, *x.shape)
        with _naming_failures():
            dist.all_gather(list(stacked), sent, self._group)
        return stacked.to(x.device)

    def all_to_all(self, sent: list[int], received: list[int], *tensors: Tensor) -> list[Tensor]:
        """Of each tensor, rank r gets `sent[r]` rows and gives `received[r]`. Differentiable."""
        if self._group is None:
            return list(tensors)
        return list(_AllToAll.apply(self, sent, received, *tensors))

    def _trade(self, sent: list[int], received: list[int], x: Tensor) -> Tensor:
        rows = x.resolve_conj().resolve_neg().contiguous().to(self._wire(x))
        result = rows.new_empty(sum(received), *x.shape[1:])
        # As bytes, since each transport lacks some types.
        incoming, outgoing = (y[..., None].view(torch.uint8) for y in (result, rows))
        with _naming_failures():
            dist.all_to_all_single(incoming, outgoing, received, sent, self._group)
        return result.to(x.device)

    def inbox(self, like: Tensor, rows: int) -> Tensor:
        return like.new_empty(rows, *like.shape[1:])

    def start(self, like: Tensor, sends: Messages, receives: Messages) -> Callable[[], None]:
        """Start the transfers, and return what waits for them. Every rank must call it in turn."""
        wire = self._wire(like)
        if not self._is_connected:
            # NCCL's first operation on a group needs every rank, and some may have no messages.
            self.stack(like.new_zeros(1))
            self._is_connected = True
        outgoing = [(peer, x.to(wire)) for peer, x in sends]
        incoming = [
            (peer, x if x.device == wire else torch.empty_like(x, device=wire))
            for peer, x in receives
        ]
        operations = [
            dist.P2POp(operation, x, group=self._group, group_peer=peer)
            for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
            for peer, x in messages
        ]
        with _naming_failures():
            requests = dist.batch_isend_irecv(operations) if operations else []
        if operations and like.is_cuda and wire == like.device and hasattr(torch.cuda, "_sleep"):
            # NCCL's kernel must reach the multiprocessors before attention's, which keeps them all
            # until it ends. From its own stream, it usually comes a few microseconds too late.
            cuda: Any = torch.cuda
            with cuda.device(wire):
                cuda._sleep(_HEAD_START_CYCLES)

        def wait() -> None:
            with _naming_failures():
                for request in requests:
                    request.wait()
            for (_, target), (_, arrived) in zip(receives, incoming, strict=True):
                if arrived is not target:
                    target.copy_(arrived)
            outgoing.clear()

        return wait


class _AllToAll(torch.autograd.Function):
    """One node for all the tensors, so that ranks cannot differ in which gradients they trade."""

    @staticmethod
    def forward(
        ctx: Any, group: Group, sent: list[int], received: list[int], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.route = group, sent, received
        return tuple(group._trade(sent, received, x) for x in tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        group, sent, received = ctx.route
        return None, None, None, *(group._trade(received, sent, x) for x in gradients)
