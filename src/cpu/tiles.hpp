// What both passes need to find a tile in the caller's tensors and to hold it in scratch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "cpu/rotation.hpp"
#include "cpu/threads.hpp"
#include "cpu/work_list.hpp"

namespace fulmen::cpu {

// Rows or keys. Lists of this length lie on the stack, and inlining would add up those of all a
// task's steps, so some steps are FULMEN_NOINLINE.
constexpr int32_t kMaxTile = 512;
constexpr int32_t kLineFloats = 16;

// dp and delta nearly cancel, so both are summed in runs of this many terms: one long run of equal
// terms would round the same way at each.
constexpr int32_t kRun = 64;

// The shortest run that holds both.
inline Span join(Span a, Span b) {
  if (a.empty() || b.empty()) return a.empty() ? b : a;
  return {lesser(a.begin, b.begin), greater(a.end, b.end)};
}

// One layout's worth of q, k, v, out or a gradient.
struct Columns {
  Columns() = default;
  Columns(const fulmen_layout& layout, const void* data);

  std::byte* row(int32_t batch, int32_t token, int32_t head) const {
    return data + batch * batch_bytes + token * token_bytes + head * head_bytes;
  }

  std::byte* data = nullptr;
  int32_t dtype = FULMEN_ABSENT;
  int32_t dim = 0;
  int64_t batch_bytes = 0;
  int64_t token_bytes = 0;
  int64_t head_bytes = 0;
  int64_t stride = 0;
};

// Of an 8-bit tensor.
struct Scales {
  float at(int32_t sequence, int32_t head, int32_t position) const;

  const fulmen_layout* layout = nullptr;
  const float* data = nullptr;
  int32_t block = 0;
};

struct Tensor {
  Columns front;
  Columns tail{};  // Its dim is 0 if there is none.
  Scales scales{};
  Cache cache{};        // Of k and v. Its lengths are null if they are not a cache.
  Rotation rotation{};  // Of q.
  Rates rates{};        // Of q and k.
  SlotScales slot_scales{};
  float tail_scale = 1;
  Moved moved{};  // Of v and out.

  bool has_reading() const {
    return rates.data != nullptr || slot_scales.columns > 0 || tail_scale != 1;
  }
};

struct Inputs {
  Inputs(const Problem& problem, const fulmen_arguments& arguments);

  Tensor q;
  Tensor k;
  Tensor v;
  Tensor dout;
};

// What a row of q or k needs in scratch. A tail moves in vectors that start where the front ends.
inline int32_t qk_columns(const Problem& problem) {
  return problem.qk_dim + (problem.has_tails() ? kLineFloats : 0);
}

// Up to this many rows would leave so many lanes idle that it is quicker to transpose k.
inline int32_t few_rows(const Kernels& kernels) { return kernels.lanes * 3 / 4; }

inline bool may_pair(const Problem& problem, const Kernels& set) {
  return set.pairs != nullptr && problem.kv_dtype == FULMEN_BFLOAT16;
}

// The kernels for a sequence of this many queries. Whether it multiplies in bf16 depends on nothing
// else, so every pass gives a score the same bits. Paired kernels need the most scratch.
inline const Kernels& kernels_for(const Problem& problem, const Kernels& set, int64_t queries) {
  const bool pays = may_pair(problem, set) && queries * problem.group() > few_rows(set);
  return set.pairs == nullptr || pays ? set : *set.unpaired;
}

// In lanes. A set's unpaired kernels have the wider panels.
inline int32_t widest_panel(const Kernels& kernels) {
  return (kernels.pairs != nullptr ? *kernels.unpaired : kernels).panel_vectors * kernels.lanes;
}

// With paired kernels, moves the start of `terms` back to a whole run after `origin`.
inline Span from_run(const Kernels& kernels, Span terms, int32_t origin = 0) {
  if (kernels.pairs != nullptr && !terms.empty())
    terms.begin -= (terms.begin - origin) % kPairedRun;
  return terms;
}

// Lets a task multiply. Between tasks, its thread may run other users of the same registers.
class Multiplier {
 public:
  explicit Multiplier(const Kernels& kernels)
      : hold_(kernels.pairs != nullptr ? kernels.pairs->hold : nullptr) {
    if (hold_ != nullptr) hold_(true);
  }
  ~Multiplier() {
    if (hold_ != nullptr) hold_(false);
  }
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;

 private:
  void (*hold_)(bool);
};

// Rows that are to be multiplied with others by find_dots() take this many words, in whole vectors.
inline int32_t dot_words(const Kernels& kernels, int32_t dim) {
  return round_up(kernels.pairs != nullptr ? ceil_div(dim, 2) : dim, kernels.lanes);
}

// A product of such rows, b's transposed. Its depth is their dim, and fp32 sums go in runs of
// `run`.
void find_dots(const Kernels& kernels, Product product, int32_t run = kMaxHeadDim);

class Arena;
class QueryTile;

// Where some rows of a tensor start.
class RowList {
 public:
  static constexpr Span kAll{0, kMaxTile};

  // Of k, v or their gradients, for the given keys of the tile's segment.
  RowList(const Tensor& tensor, const Tile& tile, Span keys);
  // Of q, out or their gradients. With `skip_blind`, rows that see no key are left null.
  RowList(const Tensor& tensor, const QueryTile& queries, bool skip_blind);

  int32_t count() const { return count_; }
  // Without the tail.
  Rows front() const { return part(tensor_.front, starts_, kAll); }

  // For the queries of `tile`, whose keys these are.
  Stream stream(const Tile& tile) const {
    return {front(), tensor_.front.head_bytes, tile.kv_heads, tile.count};
  }

  // As in Kernels, with the tail and the rotation. The matrix starts at the first of `rows`, which
  // are cut short where the list ends.
  bool load(const Kernels& kernels, Matrix to, Span rows = kAll) const {
    bool finite = kernels.load(part(tensor_.front, starts_, rows), to);
    if (tensor_.tail.dim > 0 && !load_tail(kernels, to, rows)) finite = false;
    if (tensor_.rotation.is_on()) rotate(kernels, to, rows);
    if (tensor_.has_reading() && !finish_reading(kernels, to, rows)) finite = false;
    return finite;
  }
  // The matrix must have room for them in fp32.
  void load_for_dots(const Kernels& kernels, Matrix to, Span rows = kAll) const;
  void store(const Kernels& kernels, Matrix from, Span rows = kAll,
             const float* divisors = nullptr) const {
    kernels.store(from, divisors, part(tensor_.front, starts_, rows));
    if (tensor_.tail.dim == 0) return;
    kernels.store(from.from(0, tensor_.front.dim), divisors,
                  part(tensor_.tail, tail_starts_, rows));
  }

 private:
  using Starts = std::array<std::byte*, kMaxTile>;

  bool load_tail(const Kernels& kernels, Matrix to, Span rows) const;
  void rotate(const Kernels& kernels, Matrix to, Span rows) const;
  // These return whether the scales are finite.
  bool finish_reading(const Kernels& kernels, Matrix to, Span rows) const;
  bool scale_slots(Matrix to, Span rows) const;
  Rows part(const Columns& columns, const Starts& starts, Span rows) const {
    return {starts.data() + rows.begin,
            lesser(rows.end, count_) - rows.begin,
            columns.dtype,
            columns.dim,
            columns.stride,
            scales_.data() + rows.begin};
  }

  const Tensor& tensor_;
  const Tile& tile_;
  const QueryTile* queries_ = nullptr;
  int32_t first_key_ = 0;
  int32_t count_;
  Starts starts_;
  Starts tail_starts_;
  std::array<float, kMaxTile> scales_;
};

// The rows that a task's products should ask for.
class Wishes {
 public:
  // For this many rows between calls of clear().
  Wishes(Arena& arena, int32_t rows);

  void clear() { lookahead_ = {rows_, rows_}; }
  void add(const RowList& list);
  Lookahead* lookahead() { return &lookahead_; }

 private:
  Lookahead::Row* rows_;
  Lookahead lookahead_{rows_, rows_};
};

// A tile of rows, and the keys that each of them sees.
class QueryTile {
 public:
  QueryTile(const Problem& problem, const fulmen_arguments& arguments, const Tile& tile);
  // Of one head alone.
  QueryTile(const Problem& problem, const fulmen_arguments& arguments, const Segment& segment,
            int32_t head, Span queries);

  const Tile& tile() const { return tile_; }
  int32_t count() const { return tile_.count * tile_.kv_heads; }
  int32_t token(int32_t row) const { return tokens_[row]; }
  int32_t query(int32_t row) const { return tokens_[row] - tile_.segment.first_query; }
  // The rows from one query of a head to the next.
  int32_t step() const { return step_; }
  int32_t head(int32_t row) const { return heads_[row]; }
  Span keys_of(int32_t row) const { return {begin_[row], end_[row]}; }

  void set_keys(int32_t row, Span keys);

  // The shortest run that holds every key that one of `rows` sees.
  Span keys_of_any(Span rows) const;
  Span keys_of_all(Span rows) const;
  // The shortest run that holds every row that sees one of `keys`.
  Span rows_of_any(Span keys) const;

  Sight sight(int32_t first_row, int32_t first_key, Span clear) const {
    return {begin_.data() + first_row, end_.data() + first_row, first_key, clear};
  }

  // The row's place in a [B, H, Sq] tensor.
  int64_t statistic(const fulmen_layout& layout, int32_t row) const {
    return tile_.segment.batch * layout.strides[0] + heads_[row] * layout.strides[1] +
           tokens_[row] * layout.strides[2];
  }

 private:
  QueryTile(const Problem& problem, const fulmen_arguments& arguments, const Tile& tile,
            int32_t step);

  Tile tile_;
  int32_t step_;
  std::array<int32_t, kMaxTile> tokens_;
  std::array<int32_t, kMaxTile> heads_;
  // [0, 0) for a row that sees no key, and for the lanes past the last row.
  std::array<int32_t, kMaxTile> begin_;
  std::array<int32_t, kMaxTile> end_;
};

// Numbers the rows of the whole problem so that those of a tile are consecutive.
inline int64_t first_row_number(const Problem& problem, const Tile& tile) {
  const int64_t head = int64_t{tile.segment.batch} * problem.kv_heads + tile.kv_head;
  return (head * problem.queries + tile.segment.first_query) * problem.group() + tile.first;
}

// Divides a worker's scratch into buffers of whole cache lines. Without memory, it only measures.
class Arena {
 public:
  explicit Arena(float* memory = nullptr) : memory_(memory) {}

  float* floats(int64_t count) {
    float* start = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += whole_lines(count);
    return start;
  }
  Matrix matrix(int32_t rows, int32_t columns) {
    // With an odd number of cache lines to a row, a walk down a column uses every set of the cache.
    const int64_t pitch = whole_lines(columns) | kLineFloats;
    return {floats(whole_lines(rows) * pitch), pitch};
  }
  int64_t bytes() const { return used_ * int64_t{sizeof(float)}; }

 private:
  static int64_t whole_lines(int64_t count) { return (count + kLineFloats - 1) & -kLineFloats; }

  float* memory_;
  int64_t used_ = 0;
};

// Rows of a tensor, transposed so that each lies along one lane. They are cut into the panels that
// a product takes at once, and each panel is contiguous.
class Panels {
 public:
  Panels(const Kernels& kernels, Arena& arena, int32_t rows, int32_t dim);

  // Calls visit(panel) for each span of rows that is a panel of `rows` rows, padded to whole
  // vectors.
  template <class Visit>
  static void for_each(const Kernels& kernels, int32_t rows, const Visit& visit) {
    for (int32_t first = 0, remaining = ceil_div(rows, kernels.lanes); remaining > 0;) {
      const int32_t vectors = next_panel(remaining, kernels.panel_vectors);
      visit(Span{first, first + vectors * kernels.lanes});
      first += vectors * kernels.lanes;
      remaining -= vectors;
    }
  }

  Matrix operator[](Span panel) const {
    return {data_ + int64_t{panel.begin} * dim_, panel.size()};
  }

  void clear(int32_t rows) const;
  // For find_dots(). `staging` holds one panel's rows on their way.
  void load(const RowList& rows, Span panel, Matrix staging) const;
  void unpack(Span panel, Matrix to) const;

 private:
  const Kernels& kernels_;
  int32_t dim_;  // Padded to whole vectors.
  float* data_;
};

// Sets the first `columns` of these rows to zero.
void clear(Matrix matrix, Span rows, int32_t columns);

// Rounds one row to a type of 16 bits, in place or not, and pads it to whole vectors.
void round_to(int32_t dtype, const Kernels& kernels, float* from, int32_t dim, float* to);

// `most` rows, or as many as hold whole groups of heads, or all that a segment can have.
int32_t rows_per_tile(const Problem& problem, int32_t most);

// The tokens that a tile of this many rows spans.
int32_t tokens_in(const Problem& problem, int32_t rows);

int32_t thread_limit(const Problem& problem);

// As many workers as have tasks and enough arithmetic to repay their waking.
Crew choose_crew(const Problem& problem, int64_t tasks);

template <class T>
T* workspace_at(const fulmen_arguments& arguments, size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(arguments.workspace) + offset);
}

}  // namespace fulmen::cpu
