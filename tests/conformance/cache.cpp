#include "conformance/cache.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "conformance/rows.hpp"
#include "problem/error.hpp"

namespace fulmen::conformance {
namespace {

using Limits = std::numeric_limits<int32_t>;

// A sequence's slots.
struct Slots {
  Slots(const Case& c, int n)
      : start(c.cache.starts.empty() ? 0 : c.cache.starts.at(n)),
        end(start + c.cache.keys.at(n)),
        first_new(end - c.cache.appended(n)) {}

  int start;
  int end;
  int first_new;
};

int count_sequences(const Case& c) { return static_cast<int>(c.cache.keys.size()); }

int64_t integer_at(const Array& array, Index index) { return std::llround(array.at(index)); }

int64_t first_position(const Attention& a, int n) {
  return a.rotary_positions.is_present() ? integer_at(a.rotary_positions, {n})
                                         : Slots(a.c, n).first_new;
}

bool is_in_tables(const Attention& a, int64_t position) {
  return 0 <= position && position < a.rotary_cos.shape()[0];
}

bool is_in_cache(const Attention& a, Index place) {
  return 0 <= place[0] && place[0] < a.k.shape()[0];
}

// The tables' products with q and new_k are exact in fp32, so every back end rounds alike.
void rotate(const Attention& a, double* row, int64_t position) {
  const RotaryForm& form = a.c.rotary;
  const auto rounded = [&](double x) { return round_to(a.c.dtype, static_cast<float>(x)); };
  for (int r = 0; r < form.pairs; ++r) {
    double& x = row[form.column + (form.interleaved ? 2 * r : r)];
    double& y = row[form.column + (form.interleaved ? 2 * r + 1 : form.pairs + r)];
    const double cos = a.rotary_cos.at({position, r});
    const double sin = a.rotary_sin.at({position, r});
    std::tie(x, y) = std::pair(rounded(x * cos - y * sin), rounded(x * sin + y * cos));
  }
}

class Maker {
 public:
  Maker(Attention& a, uint32_t seed) : a_(a), dice_(seed) {}

  void make_cache() {
    page_size_ = form_.page_size;
    for (int n = 0; n < count_ && form_.page_size == 0; ++n) {
      page_size_ = std::max(page_size_, Slots(c_, n).end + c_.spare);
    }
    pages_ = count_ + dice_.between(0, 2);
    if (form_.paging != Paging::kNone) choose_pages();
    make_table();
    make_lengths();
    a_.k = pool(c_.qk_dim - c_.tail);
    a_.k_tail = pool(c_.tail);
    a_.v = pool(form_.v_in_k ? 0 : c_.v_dim);
    for (Array* array : {&a_.k, &a_.k_tail, &a_.v}) fill_old_keys(*array);
    if (form_.fault == Fault::kLength) spoil_length();
    if (form_.fault == Fault::kPage) spoil_page();
  }

  void make_new_tokens() {
    if (form_.new_tokens) {
      a_.new_k = added(c_.qk_dim - c_.tail);
      a_.new_k_tail = added(c_.tail);
      a_.new_v = added(form_.v_in_k ? 0 : c_.v_dim);
      a_.new_offsets = list(form_.new_offsets);
    }
    if (c_.score_shift) a_.new_k.fill([&](Index i) { return key_value(a_.k, i[3]); });
    if (form_.dtype != FULMEN_ABSENT && c_.dropout == 0 && dice_.one_in(8)) {
      a_.new_v.fill([&](Index /*index*/) {
        return dice_.one_in(50) ? dice_.pick({-60000.0, 60000.0, 1e-3, 1e-5}) : uniform();
      });
    }
    if (c_.rotary.pairs > 0) make_rotary();
  }

 private:
  double uniform() { return static_cast<int32_t>(dice_.bits()) * 0x1p-30; }
  int32_t garbage() { return dice_.pick({-1, pages_, 1 << 30, Limits::min(), Limits::max()}); }
  Storage storage() { return c_.mixed_storage ? draw_storage(dice_) : Storage{}; }

  double key_value(const Array& array, int64_t column) {
    if (!c_.score_shift || &array == &a_.v) return uniform();
    return &array == &a_.k && column == 0 ? *c_.score_shift / kShiftFactor : dice_.between(-2, 2);
  }

  Array list(const std::vector<int32_t>& values, bool is_present = false) {
    if (values.empty() && !is_present) return {};
    Array array(FULMEN_INT32, {std::ssize(values), 1, 1, 1}, storage());
    array.assign({values.begin(), values.end()});
    return array;
  }

  Array pool(int dim) {
    if (dim == 0) return {};
    Storage order = storage();
    if (form_.heads_first) std::swap(order.inner_first[1], order.inner_first[2]);
    Array array(c_.kv_dtype(), {pages_, page_size_, c_.kv_heads, dim}, order);
    if (array.dtype() == FULMEN_HIFLOAT8) array.fill([](Index /*index*/) { return kNaN; });
    return array;
  }

  Array added(int dim) {
    if (dim == 0) return {};
    const int batch = form_.new_offsets.empty() ? count_ : 1;
    Array array(c_.dtype, {batch, *form_.new_tokens, c_.kv_heads, dim}, storage());
    array.fill([&](Index /*index*/) { return c_.score_shift ? dice_.between(-2, 2) : uniform(); });
    return array;
  }

  // Each sequence's pages, with -1 where it has no key.
  void choose_pages() {
    int used = 0;
    own_.resize(count_);
    for (int n = 0; n < count_; ++n) {
      const Slots slots(c_, n);
      for (int first = 0; first < slots.end; first += page_size_) {
        const size_t column = own_[n].size();
        const int end = first + page_size_;
        const auto is_kept = [&](const Slots& s) { return s.first_new >= std::min(end, s.end); };
        const bool shares = form_.shares_pages && n > 0 && column < own_[0].size() &&
                            own_[0][column] >= 0 && is_kept(slots) && is_kept(Slots(c_, 0));
        const bool is_used = slots.start < std::min(end, slots.end);
        own_[n].push_back(!is_used ? -1 : shares ? own_[0][column] : used++);
      }
    }
    pages_ = used + dice_.between(0, 2);
    std::vector<int> order(pages_);
    std::iota(order.begin(), order.end(), 0);
    for (int i = pages_ - 1; i > 0; --i) std::swap(order[i], order[dice_.between(0, i)]);
    for (std::vector<int>& pages : own_) {
      for (int& page : pages) page = page < 0 ? page : order[page];
    }
    if (pages_ == 0 && std::ranges::any_of(form_.starts, std::identity{})) pages_ = 1;
  }

  void make_table() {
    a_.page_table = a_.page_offsets = {};
    if (form_.paging == Paging::kNone) return;
    if (form_.paging == Paging::kTable) {
      int64_t columns = 0;
      for (const auto& pages : own_) columns = std::max(columns, std::ssize(pages));
      columns += dice_.pick({0, 0, 1, 3, 70});
      a_.page_table = Array(FULMEN_INT32, {count_, columns, 1, 1}, storage());
      a_.page_table.fill([&](Index i) {
        const bool is_used = i[1] < std::ssize(own_[i[0]]) && own_[i[0]][i[1]] >= 0;
        return is_used ? own_[i[0]][i[1]] : garbage();
      });
      return;
    }
    std::vector<int32_t> entries(dice_.pick({0, 0, 3}), -1);
    std::vector<int32_t> offsets{static_cast<int32_t>(entries.size())};
    for (int n = 0; n < count_; ++n) {
      const bool is_full = page_size_ > 0 && Slots(c_, n).end % page_size_ == 0;
      if ((form_.counting != FULMEN_COUNT_LAST_PAGE || is_full) && dice_.one_in(4)) {
        own_[n].push_back(-1);
      }
      entries.insert(entries.end(), own_[n].begin(), own_[n].end());
      offsets.push_back(static_cast<int32_t>(entries.size()));
    }
    entries.resize(entries.size() + dice_.pick({0, 0, 5}), -1);
    a_.page_offsets = list(offsets);
    a_.page_table = Array(FULMEN_INT32, {1, std::ssize(entries), 1, 1}, storage());
    a_.page_table.fill([&](Index i) { return entries[i[1]] < 0 ? garbage() : entries[i[1]]; });
  }

  void make_lengths() {
    std::vector<int32_t> lengths;
    for (int n = 0; n < count_; ++n) {
      const Slots slots(c_, n);
      int length = form_.counting == FULMEN_COUNT_OLD ? slots.first_new : slots.end;
      if (form_.counting == FULMEN_COUNT_LAST_PAGE && !own_[n].empty()) {
        length -= static_cast<int>(own_[n].size() - 1) * page_size_;
      }
      lengths.push_back(length);
    }
    a_.cache_lengths = list(lengths, true);
    a_.cache_starts = list(form_.starts);
  }

  void fill_old_keys(Array& array) {
    for (int n = 0; n < count_ && array.is_present(); ++n) {
      for (int j = 0; j < form_.keys[n] - form_.appended(n); ++j) {
        array.narrowed(find_key(a_, n, j),
                       [&] { array.fill([&](Index i) { return key_value(array, i[3]); }); });
      }
    }
  }

  void spoil_length() {
    const int n = form_.spoilt;
    if (a_.cache_starts.is_present() && dice_.one_in(3)) {
      return a_.cache_starts.set({n}, dice_.pick({-1, Slots(c_, n).first_new + 1, Limits::max()}));
    }
    if (form_.paging == Paging::kList && n == count_ - 1 && dice_.one_in(3)) {
      const auto beyond = static_cast<int32_t>(a_.page_table.shape()[1] + 1);
      return a_.page_offsets.set({count_}, dice_.pick({-1, beyond, Limits::max()}));
    }
    int64_t pages = form_.paging == Paging::kTable ? a_.page_table.shape()[1] : 1;
    if (form_.paging == Paging::kList && form_.counting != FULMEN_COUNT_LAST_PAGE) {
      pages = std::ssize(own_[n]);
    }
    const int appended = form_.counting == FULMEN_COUNT_OLD ? form_.appended(n) : 0;
    const auto beyond = static_cast<int32_t>(pages * page_size_ - appended + 1);
    a_.cache_lengths.set({n}, dice_.pick({beyond, beyond, -1, Limits::min(), Limits::max()}));
  }

  void spoil_page() {
    const int n = form_.spoilt;
    const Slots slots(c_, n);
    const int slot = dice_.one_in(2) ? slots.end - 1 : dice_.between(slots.start, slots.end - 1);
    const bool is_list = form_.paging == Paging::kList;
    const int64_t first = is_list ? integer_at(a_.page_offsets, {n}) : 0;
    a_.page_table.set({is_list ? 0 : n, first + slot / page_size_}, garbage());
  }

  void make_rotary() {
    const RotaryForm& form = c_.rotary;
    a_.rotary_positions = list(form.positions);
    std::vector<int> tokens;
    int64_t length = 1;
    for (const Sequence& sequence : c_.sequences()) {
      const int queries = form.same_position ? std::min(sequence.queries, 1) : sequence.queries;
      tokens.push_back(std::max(queries, form_.appended(sequence.index)));
      length = std::max(length, first_position(a_, sequence.index) + tokens.back());
    }
    const Index shape{length + c_.spare, form.pairs, 1, 1};
    // With 13 digits here and 11 in q and new_k, their products fit fp32.
    const auto coarse = [](double x) { return std::round(x * 0x1p13) * 0x1p-13; };
    Values angles(shape[0] * shape[1]);
    for (double& angle : angles) angle = 2 * uniform();
    const auto table = [&](double (*function)(double)) {
      Storage order = c_.mixed_storage ? storage() : Storage{};
      Array array(form.dtype, shape, order);
      array.fill([&](Index i) { return coarse(function(angles[i[0] * form.pairs + i[1]])); });
      return array;
    };
    a_.rotary_cos = table(std::cos);
    a_.rotary_sin = table(std::sin);
    for (Array* array : {&a_.q, &a_.q_tail, &a_.new_k, &a_.new_k_tail}) {
      if (array->dtype() != FULMEN_FLOAT32) continue;
      array->fill([&](Index /*index*/) { return round_to(FULMEN_FLOAT16, uniform()); });
    }
    if (form_.fault != Fault::kPosition) return;
    const auto beyond = static_cast<int32_t>(shape[0] - tokens.at(form_.spoilt) + 1);
    a_.rotary_positions.set({form_.spoilt}, dice_.pick({beyond, -1, Limits::min(), Limits::max()}));
  }

  Attention& a_;
  const Case& c_ = a_.c;
  const CacheForm& form_ = c_.cache;
  const int count_ = count_sequences(c_);
  Dice dice_;
  int page_size_ = 0;
  int pages_ = 0;
  std::vector<std::vector<int>> own_;
};

// Checks the appended slots of k or v, and copies them to `expected`.
class Appended {
 public:
  Appended(const Attention& after, Attention& expected, bool of_v)
      : a_(after),
        expected_(expected),
        of_v_(of_v),
        dim_(of_v ? a_.c.v_dim : a_.c.qk_dim),
        values_(of_v ? a_.new_v.values() : joined(a_.new_k, a_.new_k_tail)) {}

  std::string check(int n, int t, int64_t head) {
    const Case& c = a_.c;
    Index place = find_key(a_, n, c.cache.keys[n] - c.cache.appended(n) + t);
    const int64_t position = first_position(a_, n) + t;
    if (!is_in_cache(a_, place) || (c.rotary.pairs > 0 && !is_in_tables(a_, position))) return "";
    const int64_t token =
        t + (c.cache.new_offsets.empty() ? n * a_.new_k.shape()[1] : c.cache.new_offsets[n]);
    double* row = &values_[(token * c.kv_heads + head) * dim_];
    if (!of_v_) rotate(a_, row, position);
    const double scale = c.kv_dtype() == c.dtype ? 1 : scale_of(n, head);
    place[2] = head;
    for (int d = 0; d < dim_; ++d) {
      const bool in_tail = !of_v_ && d >= dim_ - c.tail;
      const auto part = of_v_ ? &Attention::v : in_tail ? &Attention::k_tail : &Attention::k;
      place[3] = in_tail ? d - (dim_ - c.tail) : d;
      const double got = (a_.*part).at(place);
      const double want = row[d] / scale;
      // The quotient is rounded to fp32 first, and ties may go either way.
      const double slack = c.kv_dtype() == c.dtype ? 0 : 0x1p-20 * std::abs(want);
      const double allowed = std::abs(round_to(c.kv_dtype(), want) - want) + slack;
      if (std::isnan(got) || std::abs(got - want) > allowed) {
        return concat("appended token ", t, " of sequence ", n, " has ", got, ", not ", want,
                      ", in column ", d, " of head ", head, " of ", of_v_ ? "v" : "k");
      }
      (expected_.*part).copy_element(a_.*part, place);
    }
    return "";
  }

 private:
  double scale_of(int n, int64_t head) const {
    const Array& scales = of_v_ ? a_.v_scales : a_.k_scales;
    if (!scales.is_present()) return 1;
    return scales.at({scales.shape()[0] == 1 ? 0 : n, scales.shape()[1] == 1 ? 0 : head});
  }

  const Attention& a_;
  Attention& expected_;
  bool of_v_;
  int dim_;
  Values values_;
};

}  // namespace

void make_cache(Attention& a) { Maker(a, a.c.seed + 1).make_cache(); }

void make_new_tokens(Attention& a) { Maker(a, a.c.seed + 2).make_new_tokens(); }

Index find_key(const Attention& a, int sequence, int j) {
  const int64_t slot = Slots(a.c, sequence).start + j;
  if (!a.page_table.is_present()) return {sequence, slot};
  const int64_t size = a.k.shape()[1];
  const Index entry = a.page_offsets.is_present()
                          ? Index{0, integer_at(a.page_offsets, {sequence}) + slot / size}
                          : Index{sequence, slot / size};
  return {integer_at(a.page_table, entry), slot % size};
}

Values gather_keys(const Attention& a, bool of_v) {
  const Case& c = a.c;
  const bool reads_k = !of_v || c.cache.v_in_k;
  const Values pool = reads_k ? joined(a.k, a.k_tail) : a.v.values();
  const int64_t pitch = reads_k ? c.qk_dim : c.v_dim;
  const int64_t dim = of_v ? c.v_dim : c.qk_dim;
  Values keys(dim * count_sequences(c) * c.keys * c.kv_heads);
  for (int n = 0; n < count_sequences(c); ++n) {
    for (int j = 0; j < c.cache.keys[n] && !c.cache.is_spoilt(n); ++j) {
      const Index place = find_key(a, n, j);
      for (int head = 0; head < c.kv_heads; ++head) {
        std::copy_n(&pool[((place[0] * a.k.shape()[1] + place[1]) * c.kv_heads + head) * pitch],
                    dim, &keys[((int64_t{n} * c.keys + j) * c.kv_heads + head) * dim]);
      }
    }
  }
  return keys;
}

void rotate_queries(const Attention& a, Values& q) {
  const Case& c = a.c;
  for (const Sequence& sequence : c.sequences()) {
    for (int i = 0; i < sequence.queries && !c.cache.is_spoilt(sequence.index); ++i) {
      const int64_t token = int64_t{sequence.batch} * c.queries + sequence.first_query + i;
      for (int head = 0; head < c.heads; ++head) {
        rotate(a, &q[(token * c.heads + head) * c.qk_dim],
               first_position(a, sequence.index) + (c.rotary.same_position ? 0 : i));
      }
    }
  }
}

std::string compare_caches(const Attention& before, const Attention& after) {
  const Case& c = after.c;
  Attention expected = before;
  for (const bool of_v : {false, true}) {
    if (of_v && c.cache.v_in_k) break;
    Appended appended(after, expected, of_v);
    for (int n = 0; n < count_sequences(c); ++n) {
      if (c.cache.is_spoilt(n) && c.cache.fault == Fault::kLength) continue;
      for (int row = 0; row < c.cache.appended(n) * c.kv_heads; ++row) {
        std::string breach = appended.check(n, row / c.kv_heads, row % c.kv_heads);
        if (!breach.empty()) return breach;
      }
    }
  }
  const bool is_kept =
      expected.k == after.k && expected.k_tail == after.k_tail && expected.v == after.v;
  return is_kept ? "" : "the cache was written outside the appended slots";
}

int32_t required_status(const Attention& a) {
  const Case& c = a.c;
  if (c.cache.fault == Fault::kNone) return 0;
  if (c.cache.fault == Fault::kLength) return FULMEN_BAD_CACHE_LENGTHS;
  if (c.cache.fault == Fault::kPosition) return FULMEN_BAD_POSITIONS;
  const int n = c.cache.spoilt;
  bool is_needed = false;
  const auto visit = [&](int j) { is_needed = is_needed || !is_in_cache(a, find_key(a, n, j)); };
  for (int t = 1; t <= c.cache.appended(n); ++t) visit(c.cache.keys[n] - t);
  for_each_row(a, true, [&](const Row& row) {
    if (row.sequence != n) return;
    for (const size_t key : row.keys) visit(static_cast<int>(key / c.kv_heads % c.keys));
  });
  return is_needed ? FULMEN_BAD_PAGES : 0;
}

}  // namespace fulmen::conformance
