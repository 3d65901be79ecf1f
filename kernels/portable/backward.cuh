// The main portable backward kernel, for the BackwardConfig named kConfig. docs/portable.md has its
// design.
//
// A block keeps one tile of K and V in shared memory, and streams tiles of Q and dO past them. Its
// warps work in pairs that share some bands of keys: one computes P and keeps dV, the other dS and
// dK. Scores are computed transposed, with keys as rows, so both are born as left operands.
#pragma once

#include "common/hooks.cuh"
#include "portable/backward_order.cuh"
#include "portable/backward_walk.cuh"
#include "portable/fma.cuh"

namespace fulmen::portable::backward {

constexpr int kThreads = kConfig.threads();
constexpr int kPairs = kConfig.pairs;
constexpr int kBands = kConfig.bands;
constexpr int kStages = kConfig.stages;
static_assert(kStages == 1 ? !kConfig.shared_dq : !kConfig.sliced);

struct Stage {
  Tile<kElement, kQueryTile, kConfig.qk_dim> q;
  Tile<kElement, kQueryTile, kConfig.v_dim> dout;
  Record::Front record;
};

struct Shared {
  Tile<kElement, kKeyTile, kConfig.qk_dim> k;
  Tile<kElement, kKeyTile, kConfig.v_dim> v;
  Stage stages[kStages];
  // This step's P, which its dS then replaces, and the dS of the step before.
  ScoreTile<kElement, kKeyTile, kQueryTile> scores[2];
  int32_t records[2];  // That the scores belong to, or -1 before there are any.
  Item item;           // Here it takes no registers from the main loop.
  Order order;
  Walk walk;
};
static_assert(sizeof(Shared) <= kConfig.shared_bytes());

// Fills shared memory. The dV warps do it, while the dK warps start on dQ.
class Loader {
 public:
  FULMEN_INLINE Loader(const BackwardParameters& p, Shared& shared) : p_(p), shared_(shared) {}

  FULMEN_INLINE void load_keys(int slice) const { load(shared_.k, p_.k, slice); }
  FULMEN_INLINE void load_values(int slice) const { load(shared_.v, p_.v, slice); }

  FULMEN_INLINE void load_queries(Stage& stage, uint32_t position, int slice) const {
    const Item& item = shared_.item;
    const auto group = static_cast<uint32_t>(p_.geometry.group);
    const int tile = item.tiles.begin + static_cast<int>(position / group);
    const int member = static_cast<int>(position % group);
    const int head = item.kv_head * p_.geometry.group + member;
    const int query = tile * kQueryTile;
    const auto q = Window<kElement>::of(p_.q, item.queries, head);
    const auto dout = Window<kElement>::of(p_.dout, item.queries, head);
    const int index = item.first_record + member * p_.query_slots + tile;
    start_load<kLoaders>(stage.q, q, query, slice * kConfig.qk_dim);
    start_load<kLoaders>(stage.dout, dout, query, slice * kConfig.v_dim);

    static_assert(sizeof(Record::Front) <= 16 * kLoaders);
    const uint32_t offset = 16 * threadIdx.x;
    if (offset < sizeof(Record::Front)) {
      ptx::start_copy(ptx::shared_address(&stage.record) + offset,
                      reinterpret_cast<const char*>(&record_at(p_, index)) + offset, true);
    }
  }

 private:
  static constexpr int kLoaders = kThreads / 2;

  template <int kColumns>
  FULMEN_INLINE void load(Tile<kElement, kKeyTile, kColumns>& tile, const Rows& rows,
                          int slice) const {
    const Item& item = shared_.item;
    const auto window = Window<kElement>::of(rows, item.keys, item.kv_head);
    start_load<kLoaders>(tile, window, item.first_key, slice * kColumns);
  }

  const BackwardParameters& p_;
  Shared& shared_;
};

// One warp of a pair.
template <bool kDv>
class Worker {
 public:
  FULMEN_INLINE Worker(const BackwardParameters& p, Shared& shared)
      : p_(p),
        shared_(shared),
        loader_(p, shared),
        step_(ptx::uniform(shared.item.tiles.size()) * p.geometry.group - 1) {}

  FULMEN_INLINE void run() {
    UNROLLED
    for (int band = 0; band < kBands; ++band) gradient_[band].clear();
    if (position() < 0) return finish();

    if constexpr (kDv && !kConfig.sliced) {
      loader_.load_keys(0);
      loader_.load_values(0);
      if constexpr (kStages == 2) loader_.load_queries(stage(step_), position(), 0);
    }

    // dQ needs the dS of every pair, so it lags by a step and adds no barrier. It also keeps the
    // tensor cores busy while the dV warps are at their exponentials. One more step is only for dQ.
    ROLLED
    for (; kFeatures.mapped ? position(1) >= 0 : step_ >= -1; --step_) {
      kStages == 2 ? finish_loads<kThreads>() : sync_block<kThreads>();
      if constexpr (kConfig.ordered && kDv) {
        const int passed = position_in_head(2);  // Its dQ was added before this barrier.
        if (opaque_thread() == 0) shared_.order.pass(passed);
      }
      if constexpr (kDv && !kConfig.sliced) {
        const int step = step_ - (kStages - 1);
        const int wanted = shared_.walk.position(step);
        if (wanted >= 0) loader_.load_queries(stage(step), wanted, 0);
      }
      if constexpr (!kDv) add_dq();
      if (position() >= 0) take_step();
      if constexpr (kDv && kConfig.shared_dq) add_dq();
    }
    finish();
  }

 private:
  static constexpr int kColumns = kDv ? kConfig.v_dim : kConfig.qk_dim;
  using Scores = Accumulator<kQueryTile>;
  using Operands = decltype(to_operand<kElement>(Scores{}));

  FULMEN_INLINE Stage& stage(int step) const { return shared_.stages[step & (kStages - 1)]; }
  FULMEN_INLINE int position(int steps_ago = 0) const {
    return shared_.walk.position(step_ + steps_ago);
  }
  FULMEN_INLINE int position_in_head(int steps_ago) const {
    return shared_.item.tiles.begin * p_.geometry.group + position(steps_ago);
  }
  FULMEN_INLINE int parity() const { return step_ & 1; }
  FULMEN_INLINE static int pair() { return static_cast<int>(threadIdx.x / 32 % kPairs); }
  FULMEN_INLINE int first_band() const { return pair() * kBands; }
  FULMEN_INLINE int slice() const { return kConfig.sliced ? shared_.item.slice : 0; }

  FULMEN_INLINE void take_step() {
    const Stage& now = stage(step_);
    Scores products[kBands];
    UNROLLED
    for (int band = 0; band < kBands; ++band) products[band].clear();
    if constexpr (kConfig.sliced) {
      add_sliced_products(products);
    } else {
      if constexpr (kStages == 1) finish_loads<kThreads>();
      add_products(products, now);
    }

    Operands operands[kBands];
    if constexpr (kDv) {
      if constexpr (kFeatures.has_hooks()) {
        to_weights_with_hooks(products, now.record, operands);
      } else {
        to_weights(products, now.record, operands);
      }
      if (threadIdx.x == 0) shared_.records[parity()] = now.record.header.index;
      ptx::arrive_named<64>(2 + pair());
      add_product(gradient_, operands, now.dout);
    } else {
      // Reading the map fills the wait for P. Without one, registers are what is scarce.
      if constexpr (kFeatures.mapped) look_ahead(now.record.header);
      to_score_gradients(products, now.record, operands);
      add_product(gradient_, operands, now.q);
      if constexpr (kConfig.ordered && !kFeatures.mapped) look_ahead(now.record.header);
    }
  }

  // S^T = K Q^T, or dP^T = V dO^T.
  FULMEN_INLINE void add_products(Scores (&products)[kBands], const Stage& now) const {
    if constexpr (kDv) {
      add_product_with_transpose(products, shared_.k, first_band() * kBandRows, now.q);
    } else {
      add_product_with_transpose(products, shared_.v, first_band() * kBandRows, now.dout);
    }
  }

  // Slices are summed in the forward kernel's order, so that the scores have the same bits. The
  // block's own slice comes once more at the end, unless it was the last.
  FULMEN_INLINE void add_sliced_products(Scores (&products)[kBands]) const {
    const int slices = greater(p_.qk_slices, p_.v_slices);
    const int rounds = slice() == slices - 1 ? slices : slices + 1;
    ROLLED
    for (int round = 0; round < rounds; ++round) {
      sync_block<kThreads>();
      if constexpr (kDv) {
        const int wanted = round < slices ? round : slice();
        loader_.load_keys(wanted);
        if (round < p_.v_slices) loader_.load_values(wanted);
        loader_.load_queries(stage(0), position(), wanted);
      }
      finish_loads<kThreads>();
      if (round < (kDv ? p_.qk_slices : p_.v_slices)) add_products(products, stage(0));
    }
  }

  FULMEN_INLINE void to_weights(Scores (&s)[kBands], const Record::Front& front,
                                Operands (&p)[kBands]) const {
    const RecordHeader& header = front.header;
    const int first_key = shared_.item.first_key + first_band() * kBandRows;
    const bool is_exact = header.is_exact != 0;
    if (is_exact || !header.all.covers({first_key, first_key + kBands * kBandRows})) {
      const Record& record = record_at(p_, header.index);
      UNROLLED
      for (int band = 0; band < kBands; ++band) {
        if (is_exact) record.subtract_max(s[band], p_.scale);
        record.mask(has_ranges(p_.geometry), s[band], header, first_key + row_in_warp(2 * band));
      }
    }
    UNROLLED
    for (int band = 0; band < kBands; ++band) {
      front.to_weights(s[band], is_exact ? kLog2E : p_.scale * kLog2E);
      p[band] = to_operand<kElement>(s[band]);
    }
    UNROLLED
    for (int band = 0; band < kBands; ++band) {
      shared_.scores[parity()].write(first_band() + band, p[band]);
    }
  }

  // The same, a band at a time. The dK warp gets P times softcap's derivative, with the sign bit
  // set where the weight is dropped.
  FULMEN_INLINE void to_weights_with_hooks(Scores (&products)[kBands], const Record::Front& front,
                                           Operands (&p)[kBands]) const {
    const RecordHeader& header = front.header;
    const Record& record = record_at(p_, header.index);
    const Head head = shared_.walk.head(shared_.item, header.head);
    const bool is_exact = header.is_exact != 0;
    const float scale = kFeatures.has_terms() ? 1.0F : p_.scale;
    UNROLLED
    for (int band = 0; band < kBands; ++band) {
      Scores& s = products[band];
      const int key = shared_.item.first_key + (first_band() + band) * kBandRows;
      const Hooks<kFeatures, kQueryTile, true> hooks(p_.features, head, header.first_query, key);
      Scores passed;
      if constexpr (kFeatures.has_terms()) {
        passed = hooks.scale_and_cap(s, p_.scale);
        hooks.add_terms(s);
      }
      if (is_exact) record.subtract_max(s, scale);
      const int queries = head.queries.length - header.first_query;
      if (queries < kQueryTile || !header.all.covers({key, key + kBandRows})) {
        record.mask(has_ranges(p_.geometry), s, header, key + row_in_warp(0));
        // A query past the end has the last one's bias, which may hold anything where that is
        // hidden.
        if constexpr (kFeatures.has_terms())
          hide_outside(s, 0, {0, queries}), hide_outside(s, 1, {0, queries});
      }
      if constexpr (kFeatures.mapped) {
        if (!shared_.walk.is_full(step_)) keep_only(s, hooks.shown(), -ptx::infinity());
      }
      front.to_weights(s, is_exact ? kLog2E : scale * kLog2E);
      passed.for_each([&](int row, int n, float& x) {
        x = kFeatures.softcap ? x * s.at(row, n) : s.at(row, n);
      });
      if constexpr (kFeatures.has_dropout()) {
        const auto kept = hooks.kept(p_.geometry.heads);
        passed.for_each([&](int row, int n, float& x) { x = kept.at(row, n) ? x : -x; });
        keep_only(s, kept, 0.0F);
      }
      p[band] = to_operand<kElement>(s);
      shared_.scores[parity()].write(first_band() + band, to_operand<kElement>(passed));
    }
  }

  // One dK warp prepares the block's later steps.
  FULMEN_INLINE void look_ahead(const RecordHeader& header) const {
    if (ptx::uniform(pair()) != 0) return;
    const Item& item = shared_.item;
    if constexpr (kFeatures.mapped) shared_.walk.look_up(p_, item, step_ - 2);
    if constexpr (kConfig.ordered) {
      const int gap = shared_.walk.gap(p_, item, position(), header.any);
      // Key ranges can leave a tile of queries in the middle of the walk without a key of this
      // block.
      const bool adds = !intersect(header.any, {item.first_key, item.first_key + kKeyTile}).empty();
      if (ptx::lane() == 0) shared_.order.plan(parity(), adds ? gap : Order::kNoTurn);
    }
  }

  // dS = P (dP - delta), from the rounded P.
  FULMEN_INLINE void to_score_gradients(Scores (&dp)[kBands], const Record::Front& front,
                                        Operands (&ds)[kBands]) const {
    UNROLLED
    for (int band = 0; band < kBands && !kFeatures.has_dropout(); ++band) {
      front.delta.for_each([&](int row, int n, float delta) { dp[band].at(row, n) -= delta; });
    }
    ptx::sync_named<64>(2 + pair());
    UNROLLED
    for (int band = 0; band < kBands; ++band) {
      Scores p = shared_.scores[parity()].read(first_band() + band);
      if constexpr (kFeatures.has_dropout()) {
        front.delta.for_each([&](int row, int n, float delta) {
          const bool is_kept = __float_as_uint(p.at(row, n)) >> 31 == 0;
          float& x = dp[band].at(row, n);
          x = is_kept ? fmaf(x, p_.features.dropout.scale, -delta) : delta;
        });
      }
      UNROLLED
      for (int i = 0; i < p.kSize; ++i) dp[band].x[i] *= p.x[i];
      ds[band] = to_operand<kElement>(dp[band]);
      shared_.scores[parity()].write(first_band() + band, ds[band]);
    }
  }

  // dQ += dS K for the step before, in pieces that the warps share out.
  FULMEN_INLINE void add_dq() const {
    constexpr int kDqBands = lesser(2, kQueryTile / kBandRows);
    constexpr int kAcross = kConfig.qk_dim / kConfig.dq_columns;
    constexpr int kPieces = kQueryTile / (kDqBands * kBandRows) * kAcross;
    const int record = shared_.records[parity() ^ 1];
    if (record < 0 || slice() >= qk_slices(p_)) return;
    if constexpr (kConfig.ordered) {
      if (!shared_.order.wait(parity() ^ 1, position_in_head(1))) return;
    }
    DqSums& sums = dq_sums_at(p_, record, slice());
    ROLLED
    for (int piece = ptx::uniform(pair()) + (kDv ? kPairs : 0); piece < kPieces;
         piece += kConfig.shared_dq ? 2 * kPairs : kPairs) {
      const int top = piece / kAcross * kDqBands;
      const int left = piece % kAcross * kConfig.dq_columns;
      Accumulator<kConfig.dq_columns> dq[kDqBands];
      UNROLLED
      for (int band = 0; band < kDqBands; ++band) dq[band].clear();
      add_transpose_product(dq, shared_.scores[parity() ^ 1], top * kBandRows, shared_.k, left);
      UNROLLED
      for (int band = 0; band < kDqBands; ++band) {
        UNROLLED
        for (int group = 0; group < kConfig.dq_columns / 8; ++group) {
          sums.groups[top + band][left / 8 + group].add(&dq[band].x[4 * group]);
        }
      }
    }
  }

  FULMEN_INLINE void finish() {
    if constexpr (kConfig.ordered) {
      sync_block<kThreads>();
      if (!kDv && threadIdx.x == kThreads - 1) shared_.order.end();
    }
    const Item& item = shared_.item;
    const auto to = Window<kResult>::of(kDv ? p_.dv : p_.dk, item.keys, item.kv_head);
    UNROLLED
    for (int band = 0; band < kBands; ++band) {
      if constexpr (!kDv) gradient_[band].scale_rows({p_.scale, p_.scale});
      if constexpr (kDv && kFeatures.has_dropout()) {
        gradient_[band].scale_rows({p_.features.dropout.scale, p_.features.dropout.scale});
      }
      const int key = item.first_key + (first_band() + band) * kBandRows;
      store_band(to.from(key, slice() * kColumns), gradient_[band]);
    }
  }

  const BackwardParameters& p_;
  Shared& shared_;
  Loader loader_;
  int step_;
  Accumulator<kColumns> gradient_[kBands];
};

FULMEN_INLINE void differentiate(const BackwardParameters& p, uint32_t number) {
  auto& shared = ptx::dynamic_shared<Shared>();
  Item item;
  int32_t sequence;
  const bool has_item =
      find_item(p, kConfig.ordered ? shared.order.draw_ticket(p) : number, item, sequence);
  if (kConfig.ordered && threadIdx.x == 0) {
    shared.order.begin(p);
    if (!has_item) shared.order.end();
  }
  if (!has_item) return;
  if (threadIdx.x == 0) shared.item = item, shared.records[0] = shared.records[1] = -1;
  if (kFeatures.has_hooks() && ptx::warp() == 0) shared.walk.begin(p, item, sequence);
  sync_block<kThreads>();

  // With four pairs, each of the SM's four schedulers gets one warp of either kind.
  if (ptx::warp() < kPairs) {
    Worker<true>(p, shared).run();
  } else {
    Worker<false>(p, shared).run();
  }
}

extern "C" __global__
__launch_bounds__(kThreads, kConfig.resident_blocks) void fulmen_portable_backward(
    const __grid_constant__ BackwardParameters p) {
  for_each_item<kConfig.looping, kThreads>(p.blocks,
                                           [&](uint32_t number) { differentiate(p, number); });
}

}  // namespace fulmen::portable::backward
