"""Builds a mask's tile map ahead of the passes, so that they and later calls share it."""

from collections.abc import Hashable
from typing import Any

from fulmen._framework import Framework
from fulmen._sequences import Sequences
from fulmen._types import MASKS, SEQUENCES, Array, Fields, Visibility

_MAPPED = (*SEQUENCES, *MASKS, "block_queries", "block_keys")


def is_mapped(seen: Visibility) -> bool:
    """As fulmen_plan_tile_map_bytes has it."""
    if seen.hidden_queries is not None or seen.mask is not None or seen.blocks is not None:
        return True
    if seen.recent_mask is not None:
        return True
    ranges = seen.key_ranges
    return ranges is not None and (ranges.shape[1] != 1 or ranges.shape[3] != 2)


def add_tile_map(
    framework: Framework,
    fields: Fields,
    maps: dict[Hashable, Any] | None,
    sequences: Sequences | None,
    is_real: bool,
) -> None:
    """Unless `is_real`, only say whether the passes would be given a map."""
    q, k, v = fields["q"], fields["k"], fields["v"]
    if sequences is not None and not sequences._is_fixed:
        maps = None
    # A pass that has nobody to share a map with builds its own.
    if maps is None and not framework.needs_gradient(*fields.values()):
        return
    if not is_real:
        fields["has_tile_map"] = 1
        return

    def build() -> Array:
        masks = {name: fields[name] for name in _MAPPED if name in fields}
        return framework.build_tile_map(masks, q, k, v)

    if maps is None or framework.is_traced(q):
        fields["tile_map"] = build()
    else:
        # The key holds on to `sequences`, so that no other object can take its identity.
        key = (q.shape[:3], k.shape[:3], sequences)
        fields["tile_map"] = framework.remember(maps, key, q, build)
