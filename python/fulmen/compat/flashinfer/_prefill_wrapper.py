"""What the two prefill wrappers share."""

from torch import Tensor

from fulmen.compat.flashinfer._arguments import Scoring, Shapes
from fulmen.compat.flashinfer._batch import Batch
from fulmen.compat.flashinfer._custom_mask import Bits
from fulmen.compat.flashinfer._lengths import Side, check_longest, packed
from fulmen.compat.flashinfer._step import Step
from fulmen.compat.flashinfer._wrapper import Wrapper


class PrefillWrapper(Wrapper):
    def _unit(self, heads: int, dim: int) -> int:
        """What offsets count for one token."""
        return heads * dim if self._backend == "cudnn" else 1

    def _queries(
        self, shapes: Shapes, offsets: Tensor, lengths: Tensor | None, longest: int | None
    ) -> Side:
        unit = self._unit(shapes.heads, shapes.qk_dim)
        queries = packed("qo_indptr", offsets, None, unit, "seq_lens_q", lengths)
        check_longest("max_token_per_sequence", longest, queries)
        return queries

    def _plan(
        self,
        shapes: Shapes,
        scoring: Scoring,
        queries: Side,
        keys: Side,
        *,
        masks: tuple[Tensor | None, Tensor | None],
        longest_keys: int | None,
        batch_invariant: bool,
        non_blocking: bool,
        page_size: int = 1,
        **others: Tensor | None,
    ) -> None:
        check_longest("max_sequence_kv", longest_keys, keys)
        self._buffers.check(len(keys.counts), keys.pages)
        blocks = None
        if masks[0] is not None or masks[1] is not None:
            bits = Bits(*masks, queries.counts, keys.counts)
            blocks = self._buffers.room_for(bits, queries, longest_keys, page_size)
            blocks.fill(bits)
        held = self._buffers.keep(queries, keys, non_blocking, **others)
        batch = Batch(
            held["k_offsets"],
            held.get("k_lengths"),
            held.get("pages"),
            page_size,
            q_offsets=held["q_offsets"],
            q_lengths=held.get("q_lengths"),
            v_offsets=held.get("v_offsets"),
            out_offsets=held.get("out_offsets"),
        )
        self._step = Step(shapes, scoring, batch, queries.end, batch_invariant, blocks)
