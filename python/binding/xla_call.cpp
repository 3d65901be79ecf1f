#include "xla_call.hpp"

#include <algorithm>
#include <cstring>
#include <string>

namespace fulmen::python {
namespace {

using xla::AttributeForm;
using xla::Type;

void expect(bool holds, std::string_view name) {
  if (holds) return;
  throw MalformedCall("attention: this release of Fulmen cannot read the program's \"" +
                      std::string(name) + "\". Trace the program again.");
}

std::string_view view_of(const xla::Text& text) { return {text.data, text.length}; }

const void* attribute(const xla::Frame& frame, std::string_view name, AttributeForm form) {
  const xla::Attributes& all = frame.attributes;
  int64_t n = 0;
  while (n < all.count && view_of(*all.names[n]) != name) ++n;
  expect(n < all.count && all.forms[n] == form, name);
  return all.items[n];
}

std::string_view text_of(const xla::Frame& frame, std::string_view name) {
  return view_of(*static_cast<const xla::Text*>(attribute(frame, name, AttributeForm::kText)));
}

int64_t bits_of(std::string_view name, const void* item, Type type) {
  const auto& scalar = *static_cast<const xla::Scalar*>(item);
  expect(scalar.type == type, name);
  int64_t bits = 0;
  std::memcpy(&bits, scalar.data, sizeof bits);
  return bits;
}

fulmen_pass pass_of(const xla::Frame& frame) {
  const void* item = attribute(frame, "backward", AttributeForm::kScalar);
  return bits_of("backward", item, Type::kInt64) != 0 ? FULMEN_BACKWARD : FULMEN_FORWARD;
}

int32_t element_type(Type type) {
  switch (type) {
    case Type::kBool:
      return FULMEN_BOOL;
    case Type::kInt32:
      return FULMEN_INT32;
    case Type::kUint8:
      return kBytes;
    case Type::kFloat16:
      return FULMEN_FLOAT16;
    case Type::kFloat32:
      return FULMEN_FLOAT32;
    case Type::kBfloat16:
      return FULMEN_BFLOAT16;
    case Type::kFloat8E5m2:
      return FULMEN_FLOAT8_E5M2;
    case Type::kFloat8E4m3:
      return FULMEN_FLOAT8_E4M3;
    default:
      return FULMEN_ABSENT;
  }
}

fulmen_layout layout_of(std::string_view name, const xla::Buffer& buffer) {
  // JAX has no int64 unless its user turns that on, so a seed comes as four halves.
  if (buffer.type == Type::kUint32 && buffer.rank == 1 && buffer.extents[0] == 4) {
    return {FULMEN_INT64, 1, 0, {2}, {1}};
  }
  fulmen_layout layout{element_type(buffer.type), static_cast<int16_t>(buffer.rank), 0, {}, {}};
  expect(layout.dtype != FULMEN_ABSENT && buffer.rank <= 4, name);
  int64_t stride = 1;
  for (int64_t axis = buffer.rank - 1; axis >= 0; --axis) {
    layout.shape[axis] = buffer.extents[axis];
    layout.strides[axis] = stride;
    stride *= std::max<int64_t>(buffer.extents[axis], 1);
  }
  return layout;
}

// XLA may give an empty buffer the address of any other.
void* data_of(const xla::Buffer& buffer) {
  return std::count(buffer.extents, buffer.extents + buffer.rank, 0) > 0 ? nullptr : buffer.data;
}

}  // namespace

XlaCall::XlaCall(const xla::Frame& frame, Device device, int32_t threads)
    : description_(pass_of(frame), threads) {
  description_.set_device(device);
  arguments_.size = sizeof arguments_;
  add_buffers(text_of(frame, "operands"), frame.operands);
  add_buffers(text_of(frame, "results"), frame.results);
  const xla::Attributes& attributes = frame.attributes;
  for (int64_t n = 0; n < attributes.count; ++n) {
    const std::string_view name = view_of(*attributes.names[n]);
    if (name == "operands" || name == "results" || name == "backward") continue;
    add_number(claim(name), attributes.forms[n], attributes.items[n]);
  }
}

const Field& XlaCall::claim(std::string_view name) {
  const Field* field = find_field(name);
  expect(field != nullptr && !claimed_[index_of(*field)], name);
  claimed_.set(index_of(*field));
  return *field;
}

void XlaCall::add_buffers(std::string_view names, const xla::Buffers& buffers) {
  for (int64_t n = 0; n < buffers.count; ++n) {
    const std::string_view name = names.substr(0, names.find(','));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    expect(buffers.forms[n] == xla::Form::kBuffer, name);
    add_buffer(name, *static_cast<const xla::Buffer*>(buffers.items[n]));
  }
  expect(names.empty(), names);
}

void XlaCall::add_buffer(std::string_view name, const xla::Buffer& buffer) {
  void* data = data_of(buffer);
  if (name == "workspace") {
    expect(buffer.type == Type::kUint8 && buffer.rank == 1, name);
    arguments_.workspace = data;
    arguments_.workspace_bytes = buffer.extents[0];
    return;
  }
  const Field& field = claim(name);
  expect(field.kind == Kind::kTensor || field.kind == Kind::kVectorised, name);
  fulmen_layout layout = layout_of(name, buffer);
  if (field.kind == Kind::kVectorised && reinterpret_cast<uintptr_t>(data) % 16 != 0) {
    layout.unaligned = 1;
  }
  description_.add(field, layout);
  store(arguments_, field, data);
}

void XlaCall::add_number(const Field& field, AttributeForm form, const void* item) {
  expect(form == (field.kind == Kind::kBand ? AttributeForm::kArray : AttributeForm::kScalar),
         field.name);
  switch (field.kind) {
    case Kind::kInt16:
    case Kind::kInt32:
    case Kind::kInt64:
    case Kind::kFormat:
    case Kind::kDoutFormat:
      description_.add(field, bits_of(field.name, item, Type::kInt64));
      break;
    case Kind::kFloat:
    case Kind::kDouble:
    case Kind::kScale:
      description_.add(field, bits_of(field.name, item, Type::kFloat64));
      break;
    case Kind::kSeed:
      store(arguments_, field, bits_of(field.name, item, Type::kInt64));
      break;
    case Kind::kBand: {
      const auto& array = *static_cast<const xla::Array*>(item);
      std::array<int64_t, 4> band{};
      expect(array.type == Type::kInt64 && array.count == band.size(), field.name);
      std::memcpy(band.data(), array.data, sizeof band);
      description_.add(field, band);
      break;
    }
    default:
      expect(false, field.name);
  }
}

}  // namespace fulmen::python
