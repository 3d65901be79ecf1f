// A block's shared memory: the rings through which its loader feeds its workers.
#pragma once

#include "decode/schedule.cuh"
#include "hopper/ring.cuh"
#include "portable/tile.cuh"

namespace fulmen::decode {

using hopper::Gates;
using hopper::Ring;

constexpr Element kElement = kConfig.element;
constexpr int kWorkerThreads = kConfig.worker_threads();
constexpr int kPieceStages = 4;
constexpr int kKeySlabs = kConfig.key_slabs();
constexpr int kFirstValueSlab = kConfig.latent ? 0 : kKeySlabs;
constexpr bool kHasSlotScales = kConfig.extra == Extra::kSlotScales;
constexpr bool kRotates = kConfig.extra == Extra::kRotation;

// The wgmma kernel needs these slabs of a tile later than the others, and for longer, so they have
// gates of their own.
constexpr Span kLateSlabs = kConfig.wgmma ? Span{kConfig.v_dim / 128, kConfig.v_dim / 64} : Span{};

// A tile of K and then one of V. Two 8-bit codes take the place of one element.
using Stage = portable::Tile<kElement, kKeyTile, (kKeySlabs + kConfig.value_slabs()) * 64>;
using QueryTile = portable::Tile<kElement, kRows, kConfig.qk_dim>;
using StageScales = float[greater(kConfig.scales(), 1)];  // [slab][key]

// What a kernel with an Extra needs. A stage's scales come through the late gates.
struct Extras {
  uint64_t rates[greater(kConfig.rates(), 1)];
  StageScales scales[kConfig.stages];
};

template <class Handed>
struct Shared {
  Stage stages[kConfig.stages];
  QueryTile queries[kConfig.query_stages];
  Handed handed;  // From one worker to another.
  Piece pieces[kPieceStages];
  Gates<kConfig.stages> stage_gates;
  Gates<kConfig.stages> late_gates;
  Gates<kConfig.query_stages> query_gates;
  Gates<kPieceStages> piece_gates;
  Survey survey;
  bool is_last;
  Extras extras;

  // One thread calls it. Four warps of workers free each buffer of rows.
  FULMEN_INLINE void initialize() {
    static_assert(sizeof(Shared) <= kConfig.shared_bytes());
    stage_gates.initialize(kLoaderThreads, 4);
    query_gates.initialize(kLoaderThreads, 4);
    piece_gates.initialize(1, kWorkerThreads / 32);
    if constexpr (kConfig.wgmma || kHasSlotScales) late_gates.initialize(kLoaderThreads, 4);
    if constexpr (kConfig.wgmma) handed.initialize();
  }

  // A worker calls it, to have work(piece) called for each piece.
  FULMEN_INLINE void for_each_piece(const auto& work) {
    ptx::sync_named<kConfig.threads()>(kStartBarrier);
    ROLLED
    for (Ring ring(pieces, piece_gates); ptx::uniform(ring.acquire().rows) != 0; ring.release()) {
      work(ring.slot());
      ptx::sync_warp();
    }
  }
};

}  // namespace fulmen::decode
