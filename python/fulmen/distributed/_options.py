"""The options of a call, as they apply to some heads and to one piece of the scores."""

from dataclasses import dataclass, replace
from typing import Any

from fulmen._dropout import DropoutPart
from fulmen._terms import Alibi


@dataclass(frozen=True)
class Options:
    scale: float | None = None
    softcap: float | None = None
    alibi: Alibi | None = None  # Aligned top-left.
    dropout: DropoutPart | None = None
    deterministic: bool = False

    @property
    def go_by_position(self) -> bool:
        return self.alibi is not None or self.dropout is not None

    def of_heads(self, heads: slice, total: int) -> "Options":
        alibi, dropout = self.alibi, self.dropout
        if alibi is not None and alibi.slopes.shape[-1] != 1:
            alibi = replace(alibi, slopes=alibi.slopes[..., heads])
        if dropout is not None:
            dropout = replace(dropout, heads_before=heads.start, heads_after=total - heads.stop)
        return replace(self, alibi=alibi, dropout=dropout)

    def at(self, first_query: int, first_key: int) -> dict[str, Any]:
        """The keywords of `fulmen.attention`, for arrays that start at these positions."""
        alibi, dropout = self.alibi, self.dropout
        if alibi is not None:
            alibi = replace(alibi, offset=alibi.offset + (first_query - first_key))
        if dropout is not None:
            dropout = replace(dropout, first_query=first_query, first_key=first_key)
        return vars(self) | {"alibi": alibi, "dropout": dropout}
