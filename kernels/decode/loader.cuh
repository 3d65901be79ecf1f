// The four warps that find the block's pieces and copy their rows to shared memory. They run ahead
// of the workers as far as the rings allow, from one piece into the next.
#pragma once

#include "decode/memory.cuh"
#include "ptx/tma.cuh"

namespace fulmen::decode {

// One row of a tensor that may come in two parts. Eight lanes copy it together, each the
// same chunk of every slab.
struct Source {
  uint64_t front;
  int32_t front_bytes;
  uint64_t tail = 0;
  int32_t tail_bytes = 0;

  template <int kBytes>
  FULMEN_INLINE static uint64_t start(const Rows& rows, uint32_t batch, uint32_t token,
                                      uint32_t head) {
    const int64_t offset =
        head * rows.head_stride + batch * rows.batch_stride + token * rows.token_stride;
    return reinterpret_cast<uint64_t>(rows.data) + offset * kBytes;
  }
  template <int kBytes>
  FULMEN_INLINE static Source of(const Rows& front, const Rows& tail, uint32_t batch,
                                 uint32_t token, uint32_t head) {
    return {start<kBytes>(front, batch, token, head), front.dim * kBytes,
            start<kBytes>(tail, batch, token, head), tail.dim * kBytes};
  }

  // That of another lane.
  template <bool kHasTail>
  FULMEN_INLINE Source from_lane(int lane) const {
    const auto fetch = [&](uint64_t x) {
      return uint64_t{ptx::from_lane(x >> 32, lane)} << 32 | ptx::from_lane(x, lane);
    };
    return {fetch(front), front_bytes, kHasTail ? fetch(tail) : 0, tail_bytes};
  }

  // What does not exist becomes zeros, so that NaN in an unused slot never meets a weight.
  template <int kSlabs, class Tile>
  FULMEN_INLINE void copy(const Tile& tile, int row, int chunk, int first_slab, bool exists) const {
    const int first_byte = chunk * 16;
    const uint32_t to = tile.address(row, chunk);
    const int end = (exists ? front_bytes + tail_bytes : 0) - first_byte;
    const uint64_t in_front = front + first_byte;
    const uint64_t in_tail = tail + (first_byte - front_bytes);
    UNROLLED
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int byte = slab * kSlabBytes;
      const uint64_t from = tail_bytes == 0 || first_byte + byte < front_bytes ? in_front : in_tail;
      ptx::start_copy(Tile::moved(to, 0, 8 * (first_slab + slab)),
                      reinterpret_cast<const void*>(from + byte), byte < end);
    }
  }
};

class Loader {
 public:
  template <class Handed>
  FULMEN_INLINE Loader(const Parameters& p, Shared<Handed>& shared)
      : p_(p),
        survey_(shared.survey),
        extras_(shared.extras),
        stages_(shared.stages, shared.stage_gates),
        late_(shared.stages, shared.late_gates),
        queries_(shared.queries, shared.query_gates),
        pieces_(shared.pieces, shared.piece_gates),
        warp_(ptx::warp()) {
    // Unless there are many sequences, the last warp has none to measure.
    if (threadIdx.x == kLoaderThreads - 1) {
      if (kConfig.tma && p_.has_maps) prefetch_maps();
      shared.initialize();
    }
    ptx::sync_warp();
    ptx::arrive_named<kConfig.threads()>(kStartBarrier);
  }

  FULMEN_INLINE void run() {
    Walk(p_, survey_).run([&](const Piece& piece, const CachedKeys& keys, const auto& place) {
      load(piece, keys, place);
    });
    if (warp_ == 0) announce({}, {});
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  static constexpr int kWarpKeys = kKeyTile / 4;
  static constexpr int kBytes = kConfig.code_bytes();
  // A look-up queues behind the copies in flight, so those of 512 keys go out together, a batch
  // ahead. The warp's n-th key of a batch is in word n / 32 of lane n % 32.
  static constexpr int kWords = 4;
  static constexpr int kWordTiles = 32 / kWarpKeys;
  static constexpr int kBatchTiles = kWords * kWordTiles;
  // The warp's keys of one tile, which the lanes from `first_lane` on have located.
  struct Keys {
    CacheSlot at;
    int first_lane;
    int32_t head;
  };
  struct Pages {
    int32_t words[kWords];
  };
  // Of the key that the lane has located.
  struct KeyScales {
    float slabs[Stage::kSlabs];
  };

  FULMEN_INLINE void prefetch_maps() const {
    ptx::prefetch_map(p_.k_map);
    if (p_.kv.k_tail.dim != 0) ptx::prefetch_map(p_.tail_map);
    if (!kConfig.latent) ptx::prefetch_map(p_.v_map);
  }

  FULMEN_INLINE void announce(Piece piece, const Place& place) {
    piece.place = place;
    Piece& slot = pieces_.claim();
    if (ptx::lane() == 0) slot = piece;
    pieces_.publish();
  }

  FULMEN_INLINE void load(const Piece& piece, const CachedKeys& keys, const auto& place) {
    const int32_t end = keys.slots.begin + piece.keys.end;
    int32_t slot = keys.slots.begin + piece.keys.begin;
    Pages ahead = look_up(keys, slot, end);
    if (warp_ == 0) announce(piece, place());
    if (kConfig.wgmma) load_queries(piece);
    Pages pages{};
    const int32_t tiles = ptx::uniform(tiles_of(piece.keys));
    const int32_t boxed_tiles = kConfig.tma ? ptx::uniform(piece.boxed_tiles) : 0;
    if constexpr (kConfig.moved) find_values(piece.sequence, keys);
    ROLLED
    for (int32_t tile = 0; tile < tiles; ++tile, slot += kKeyTile) {
      if (tile % kBatchTiles == 0) {
        pages = ahead;
        ahead = look_up(keys, slot + kBatchTiles * kKeyTile, end);
      } else if (tile % kWordTiles == 0) {
        pages = {{pages.words[1], pages.words[2], pages.words[3]}};
      }
      const int32_t own_slot = slot + warp_ * kWarpKeys + opaque_lane() % kWarpKeys;
      const Keys own{slot_of(pages.words[0], own_slot), tile % kWordTiles * kWarpKeys,
                     piece.kv_head};
      const KeyScales scales = kHasSlotScales ? read_scales(own, end - slot) : KeyScales{};
      if (tile >= boxed_tiles) {
        copy_rows(own, end - slot);
      } else if constexpr (kConfig.wgmma) {
        // A stage comes free too late for a trip to DRAM. Where several blocks read the same keys,
        // DRAM has time to spare, and the first of them fetches the next tile into L2.
        const bool fetches = p_.sharing.parts.value > 1 && piece.first_row == 0 &&
                             Span{1, boxed_tiles - 1}.contains(tile);
        const int32_t next = slot + kKeyTile + warp_ * kWarpKeys;
        const int32_t page = fetches ? page_of(keys, next, end) : 0;
        load_boxes<false>(own);
        if (fetches) fetch_boxes(slot_of(page, next), piece.kv_head);
        load_boxes<true>(own);
      } else {
        load_boxes<false>(own);
      }
      if (kHasSlotScales) publish_scales(own, scales);
      stages_.advance();
      late_.advance();
      // Few rows can follow the first tile, which gets the memory going sooner.
      if (!kConfig.wgmma && tile == 0) load_queries(piece);
    }
  }

  FULMEN_INLINE void find_values(int32_t sequence, const CachedKeys& keys) {
    const Moved& values = p_.moved.values;
    if (values.offsets) value_shift_ = values.start(sequence) - keys.slots.begin;
  }

  // The token that holds the value of the key in that one.
  FULMEN_INLINE int32_t value_token(int32_t token) const {
    const Moved& values = p_.moved.values;
    return values.offsets ? lesser(token + value_shift_, values.tokens - 1) : token;
  }

  // These two do what Cache::find() does, a step at a time.
  FULMEN_INLINE int32_t page_of(const CachedKeys& keys, int32_t slot, int32_t end) const {
    const Cache& cache = p_.cache;
    const int64_t entry = keys.table_row + p_.page_size.quotient(slot) * cache.column_stride;
    return cache.table && slot < end ? cache.table[entry] : static_cast<int32_t>(keys.table_row);
  }
  FULMEN_INLINE CacheSlot slot_of(int32_t page, int32_t slot) const {
    const bool is_valid = Span{0, p_.cache.pages}.contains(page);
    return {is_valid ? page : 0, p_.page_size.remainder(slot), is_valid};
  }

  FULMEN_INLINE Pages look_up(const CachedKeys& keys, int32_t first_slot, int32_t end) const {
    const int lane = opaque_lane();
    const int32_t slot =
        first_slot + lane / kWarpKeys * kKeyTile + warp_ * kWarpKeys + lane % kWarpKeys;
    Pages pages;
    UNROLLED
    for (int word = 0; word < kWords; ++word) {
      pages.words[word] = page_of(keys, slot + word * kWordTiles * kKeyTile, end);
    }
    return pages;
  }

  FULMEN_INLINE void load_queries(const Piece& piece) {
    const QueryTile& tile = queries_.claim();
    const auto thread = static_cast<int>(opaque_thread() % kLoaderThreads);
    ROLLED
    for (int row = thread / 8; row < kRows; row += kLoaderThreads / 8) {
      const auto [query, head] = piece.row(p_, row);
      Source::of<2>(p_.q.front, p_.q.tail, piece.queries.batch, piece.queries.start + query, head)
          .copy<QueryTile::kSlabs>(tile, row, thread % 8, 0, row < piece.rows);
    }
    ptx::arrive_after_copies(queries_.full());
    queries_.advance();
  }

  // Only the first `rows` of the tile exist, here and in copy_rows().
  FULMEN_INLINE KeyScales read_scales(const Keys& own, int32_t rows) const {
    const int key = opaque_lane() - own.first_lane;
    KeyScales scales{};
    if (!Span{0, lesser(kWarpKeys, rows - warp_ * kWarpKeys)}.contains(key)) return scales;
    UNROLLED
    for (int slab = 0; slab < Stage::kSlabs; ++slab) {
      const bool of_k = slab < kKeySlabs;
      scales.slabs[slab] = (of_k ? p_.reading.k_scales : p_.reading.v_scales)
                               .at(own.at.page, own.at.token, own.head,
                                   (of_k ? slab : slab - kKeySlabs) * kSlabBytes);
    }
    return scales;
  }

  // The stage has been claimed.
  FULMEN_INLINE void publish_scales(const Keys& own, const KeyScales& scales) {
    if (const int key = opaque_lane() - own.first_lane; Span{0, kWarpKeys}.contains(key)) {
      float* to = extras_.scales[stages_.stage()] + warp_ * kWarpKeys + key;
      UNROLLED
      for (int slab = 0; slab < Stage::kSlabs; ++slab) to[slab * kKeyTile] = scales.slabs[slab];
    }
    ptx::arrive(late_.full());
  }

  FULMEN_INLINE void copy_rows(const Keys& own, int32_t rows) {
    const int lane = opaque_lane();
    const auto [page, token, is_valid] = own.at;
    const auto k = Source::of<kBytes>(p_.kv.k, p_.kv.k_tail, page, token, own.head);
    const int32_t value = kConfig.moved ? value_token(token) : token;
    [[maybe_unused]] const Source v{Source::start<kBytes>(p_.kv.v, page, value, own.head),
                                    p_.kv.v.dim * kBytes};
    const Stage& stage = stages_.claim();
    if (kConfig.wgmma) late_.claim();
    UNROLLED
    for (int first = 0; first < kWarpKeys; first += 4) {
      const int key = first + lane / 8;
      const int row = warp_ * kWarpKeys + key;
      k.from_lane<true>(own.first_lane + key).copy<kKeySlabs>(stage, row, lane % 8, 0, row < rows);
      if constexpr (!kConfig.latent) {
        v.from_lane<false>(own.first_lane + key)
            .copy<kConfig.value_slabs()>(stage, row, lane % 8, kFirstValueSlab, row < rows);
      }
    }
    ptx::arrive_after_copies(stages_.full());
    if (kConfig.wgmma) ptx::arrive_after_copies(late_.full());
  }

  // Calls use(slab, map, column) for each slab of a stage.
  FULMEN_INLINE void for_each_slab(const auto& use) const {
    const int front_slabs = p_.kv.k_tail.dim == 0 ? kKeySlabs : p_.kv.k.dim * kBytes / kSlabBytes;
    UNROLLED
    for (int slab = 0; slab < Stage::kSlabs; ++slab) {
      if (slab >= kKeySlabs) {
        use(slab, p_.v_map, (slab - kKeySlabs) * 64);
      } else {
        use(slab, slab < front_slabs ? p_.k_map : p_.tail_map,
            (slab < front_slabs ? slab : slab - front_slabs) * 64);
      }
    }
  }

  // Of kLateSlabs, or of the others.
  template <bool kLate>
  FULMEN_INLINE void load_boxes(const Keys& own) {
    if constexpr (kConfig.tma) {
      constexpr int kSlabs = kLate ? kLateSlabs.size() : Stage::kSlabs - kLateSlabs.size();
      const auto& ring = kLate ? late_ : stages_;
      Stage& stage = ring.claim();
      ptx::Barrier& full = ring.full();
      const bool leads = ptx::elect();
      if (leads) ptx::arrive_expecting(full, kSlabs * kWarpKeys * kSlabBytes);
      UNROLLED
      for (int key = 0; key < kWarpKeys; key += kBoxRows) {
        const auto page = static_cast<int32_t>(ptx::from_lane(own.at.page, own.first_lane + key));
        const auto token = static_cast<int32_t>(ptx::from_lane(own.at.token, own.first_lane + key));
        if (!ptx::elect()) continue;
        for_each_slab([&](int slab, const TensorMap& map, int column) {
          if (Span{kLateSlabs}.contains(slab) != kLate) return;
          const int32_t row = kConfig.moved && slab >= kKeySlabs ? value_token(token) : token;
          ptx::load_box(stage.slabs[slab][warp_ * kWarpKeys + key], map,
                        ptx::Coordinates<4>{{column, row, own.head, page}}, full,
                        p_.sharing.parts.value == 1);
        });
      }
      ptx::arrive(full, !leads);
    }
  }

  FULMEN_INLINE void fetch_boxes(const CacheSlot& at, int32_t head) const {
    const int32_t page = ptx::uniform(at.page);
    const int32_t token = ptx::uniform(at.token);
    if (!ptx::elect()) return;
    for_each_slab([&](int /*slab*/, const TensorMap& map, int column) {
      ptx::prefetch_box(map, {{column, token, head, page}});
    });
  }

  const Parameters& p_;
  Survey& survey_;
  Extras& extras_;
  Ring<Stage, kConfig.stages> stages_;
  Ring<Stage, kConfig.stages> late_;
  Ring<QueryTile, kConfig.query_stages> queries_;
  Ring<Piece, kPieceStages> pieces_;
  int warp_;
  int32_t value_shift_ = 0;
};

}  // namespace fulmen::decode
