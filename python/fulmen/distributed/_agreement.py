"""Makes sure that all ranks ask for the same thing, before any of them waits for another's data."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fulmen.distributed._group import Group

_BYTES = 4096
_LONGEST_FACT = 200
_LONGEST_REFUSAL = 600  # JSON takes at most 6 bytes for a character of the basic plane.


def checksum(*arrays: Any) -> str:
    total = 0
    for array in arrays:
        host = array.numpy(force=True) if isinstance(array, torch.Tensor) else array
        total = zlib.crc32(np.ascontiguousarray(host).data, total)
    return f"#{total:08x}"


class Fingerprint:
    """Of rows of booleans, however they come in pieces. It stays on their device."""

    def __init__(self, columns: int, device: torch.device) -> None:
        weights = np.random.default_rng(0).integers(2**31, size=columns, dtype=np.int32)
        self._weights = torch.from_numpy(weights).to(device)
        self._rows = 0
        self.value = torch.zeros(1, dtype=torch.int64, device=device)

    def add(self, rows: torch.Tensor) -> None:
        numbers = torch.arange(self._rows, self._rows + len(rows), device=rows.device)
        self.value += ((rows * self._weights).sum(1, dtype=torch.int32) * (2 * numbers + 1)).sum()
        self._rows += len(rows)


@contextmanager
def agreed(function: str, ring: Group, heads: Group) -> Iterator[dict[str, Any]]:
    """The block, which must not communicate, records facts by name.

    If it raises on any rank, or the ranks' facts differ, every rank raises.
    """
    facts: dict[str, Any] = {"the function": function}
    try:
        yield facts
    except Exception as error:
        refusal = f"{type(error).__name__}: {error}"[:_LONGEST_REFUSAL]
        _exchange(ring, heads, {"refusal": refusal})
        raise
    reports = _exchange(ring, heads, {name: _short(fact) for name, fact in facts.items()})

    for rank, report in reports.items():
        if "refusal" in report:
            raise ValueError(f"{function}: rank {rank} refused its arguments. {report['refusal']}")
    differences = []
    for name in facts:
        holders: dict[str, list[int]] = {}
        for rank, report in reports.items():
            holders.setdefault(report.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            listed = ", but ".join(f"{fact} on {_named(ranks)}" for fact, ranks in holders.items())
            differences.append(f"{name} is {listed}")
    if differences:
        raise ValueError(f"{function}: the ranks disagree: {'; '.join(differences)}.")


def _short(fact: Any) -> str:
    """A checksum is at the end, which is kept."""
    text = str(fact)
    return text if len(text) <= _LONGEST_FACT else f"{text[: _LONGEST_FACT - 30]} ... {text[-25:]}"


def _named(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"rank {ranks[0]}"
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"ranks {', '.join(map(str, ranks[:4]))}{more}"


def _exchange(ring: Group, heads: Group, report: dict[str, str]) -> dict[int, dict[str, str]]:
    """Return every rank's report, by its rank in the world."""
    text = json.dumps([dist.get_rank(), ring.rank, heads.rank, report]).encode()
    own = torch.frombuffer(bytearray(text.ljust(_BYTES)[:_BYTES]), dtype=torch.uint8)
    reports = {}
    for row, texts in enumerate(ring.stack(heads.stack(own)).numpy()):
        for column, other in enumerate(texts):
            rank, *place, reports[rank] = json.loads(other.tobytes())
            if place != [row, column]:
                raise ValueError(
                    "Sharding: ring and heads must be the two axes of one mesh, but rank "
                    f"{rank} is at {place} by its own groups, and at {[row, column]} by another's."
                )
    return reports
