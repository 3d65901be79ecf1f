#include "conformance/array.hpp"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

namespace fulmen::conformance {
namespace {

constexpr uint8_t kPoison = 0xff;

template <class T>
void put(uint8_t* bytes, int64_t place, T value) {
  std::memcpy(bytes + place * sizeof value, &value, sizeof value);
}

template <class T>
T get(const uint8_t* bytes, int64_t place) {
  T value;
  std::memcpy(&value, bytes + place * sizeof value, sizeof value);
  return value;
}

void store(fulmen_dtype dtype, uint8_t* bytes, int64_t place, double x) {
  switch (dtype) {
    case FULMEN_FLOAT16:
    case FULMEN_BFLOAT16:
      return put(bytes, place, encode(dtype, x));
    case FULMEN_FLOAT32:
      return put(bytes, place, static_cast<float>(x));
    case FULMEN_INT32:
      return put(bytes, place, static_cast<int32_t>(x));
    case FULMEN_INT64:
      return put(bytes, place, static_cast<int64_t>(x));
    case FULMEN_BOOL:
      return put(bytes, place, static_cast<uint8_t>(x));
    case FULMEN_BIT:
      bytes[place / 8] = (bytes[place / 8] & ~(1 << place % 8)) | (x != 0 ? 1 << place % 8 : 0);
      return;
    default:
      return put(bytes, place, static_cast<uint8_t>(encode(dtype, x)));
  }
}

double load(fulmen_dtype dtype, const uint8_t* bytes, int64_t place) {
  switch (dtype) {
    case FULMEN_FLOAT16:
    case FULMEN_BFLOAT16:
      return decode(dtype, get<uint16_t>(bytes, place));
    case FULMEN_FLOAT32:
      return get<float>(bytes, place);
    case FULMEN_INT32:
      return get<int32_t>(bytes, place);
    case FULMEN_INT64:
      return static_cast<double>(get<int64_t>(bytes, place));
    case FULMEN_BOOL:
      return bytes[place];
    case FULMEN_BIT:
      return bytes[place / 8] >> place % 8 & 1;
    default:
      return decode(dtype, bytes[place]);
  }
}

}  // namespace

Storage draw_storage(Dice& dice) {
  Storage storage;
  if (dice.one_in(6)) return storage;
  const bool keeps_rows = dice.one_in(2);
  const int fixed = keeps_rows || dice.one_in(2) ? 1 : 0;
  for (int place = 3; place > fixed; --place) {
    std::swap(storage.inner_first.at(place), storage.inner_first.at(dice.between(fixed, place)));
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (dice.one_in(3)) storage.padding.at(axis) = keeps_rows ? 8 : dice.between(1, 3);
    storage.reversed.at(axis) = !keeps_rows && dice.one_in(6);
  }
  if (!keeps_rows && dice.one_in(5)) storage.step = 2;
  if (!keeps_rows && dice.one_in(2)) storage.offset = dice.between(1, 7);
  return storage;
}

Array::Array(fulmen_dtype dtype, Index shape, const Storage& storage)
    : dtype_(dtype), shape_(shape), origin_(storage.offset) {
  constexpr int kGuardElements = 16;
  const bool is_empty = std::ranges::count(shape, 0) > 0;
  int64_t size = storage.step;
  for (const int axis : storage.inner_first) {
    const bool reversed = storage.reversed.at(axis) && !is_empty;
    strides_.at(axis) = reversed ? -size : size;
    if (reversed) origin_ += size * (shape.at(axis) - 1);
    size = size * shape.at(axis) + storage.padding.at(axis);
  }
  // A pointer cannot lie inside a byte.
  const int64_t before = kGuardElements + (dtype == FULMEN_BIT ? -origin_ & 7 : 0);
  origin_ += before;
  bytes_.assign((before + storage.offset + size + kGuardElements) * bits_of_type(dtype) / 8,
                kPoison);
}

// Visits each element's index and its place in bytes_, counted in elements.
template <class Visit>
void Array::for_each(const Visit& visit) const {
  for (int64_t a = 0; a < shape_[0]; ++a) {
    for (int64_t b = 0; b < shape_[1]; ++b) {
      for (int64_t c = 0; c < shape_[2]; ++c) {
        const int64_t row = origin_ + a * strides_[0] + b * strides_[1] + c * strides_[2];
        for (int64_t d = 0; d < shape_[3]; ++d) {
          visit(Index{a, b, c, d}, row + d * strides_[3]);
        }
      }
    }
  }
}

void Array::fill(const std::function<double(Index)>& value) {
  for_each([&](Index index, int64_t place) { store(dtype_, bytes_.data(), place, value(index)); });
}

void Array::assign(const Values& values) {
  size_t next = 0;
  fill([&](Index /*index*/) { return values.at(next++); });
}

int64_t Array::place_of(Index index) const {
  return std::inner_product(index.begin(), index.end(), strides_.begin(), origin_);
}

void Array::narrow(int axis, int64_t first, int64_t count) {
  origin_ += first * strides_.at(axis);
  shape_.at(axis) = count;
  if (dtype_ != FULMEN_BIT || origin_ % 8 == 0) return;
  const Values kept = values();
  *this = Array(dtype_, shape_);
  assign(kept);
}

void Array::narrowed(Index index, const std::function<void()>& body) {
  const int64_t origin = std::exchange(origin_, place_of(index));
  const Index shape = std::exchange(shape_, {1, 1, shape_[2], shape_[3]});
  body();
  origin_ = origin;
  shape_ = shape;
}

double Array::at(Index index) const { return load(dtype_, bytes_.data(), place_of(index)); }

void Array::set(Index index, double value) { store(dtype_, bytes_.data(), place_of(index), value); }

void Array::copy_element(const Array& from, Index index) {
  const int64_t size = bits_of_type(dtype_) / 8;
  std::copy_n(&from.bytes_.at(place_of(index) * size), size, &bytes_.at(place_of(index) * size));
}

Values Array::values() const {
  Values all;
  all.reserve(shape_[0] * shape_[1] * shape_[2] * shape_[3]);
  for_each(
      [&](Index /*index*/, int64_t place) { all.push_back(load(dtype_, bytes_.data(), place)); });
  return all;
}

bool Array::padding_is_untouched() const {
  std::vector<uint8_t> rest = bytes_;
  const int size = bits_of_type(dtype_) / 8;
  for_each(
      [&](Index /*index*/, int64_t place) { std::fill_n(&rest.at(place * size), size, kPoison); });
  return std::all_of(rest.begin(), rest.end(), [](uint8_t byte) { return byte == kPoison; });
}

fulmen_layout Array::layout(int rank) const {
  fulmen_layout layout{};
  if (dtype_ == FULMEN_ABSENT) return layout;
  layout.dtype = dtype_;
  layout.rank = static_cast<int16_t>(rank);
  layout.unaligned = origin_ * bits_of_type(dtype_) % 128 != 0 ? 1 : 0;
  std::copy_n(shape_.begin(), rank, layout.shape);
  std::copy_n(strides_.begin(), rank, layout.strides);
  return layout;
}

}  // namespace fulmen::conformance
