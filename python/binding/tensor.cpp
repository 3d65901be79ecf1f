#include "tensor.hpp"

#include <algorithm>
#include <string>
#include <utility>

namespace fulmen::python {
namespace {

using TypeCode = nb::dlpack::dtype_code;

// DLPackExchangeAPI, as DLPack 1.3 lays it out. Its functions set a Python error when they fail.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*export_borrowed)(void* object, nb::dlpack::dltensor* tensor);  // May be null.
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

const ExchangeTable* look_up_table(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table =
      static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (table != nullptr && table->major_version != 1) table = table->older;
  return table != nullptr && table->export_borrowed != nullptr ? table : nullptr;
}

// Remembers the last type, and holds a reference to it so that no other can take its address.
const ExchangeTable* table_of(nb::handle object) {
  static nb::handle last_type;
  static const ExchangeTable* last_table = nullptr;
  const nb::handle type = object.type();
  if (type.is(last_type)) return last_table;
  const ExchangeTable* table = look_up_table(type);
  last_table = table;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return table;
}

std::string type_name(nb::dlpack::dtype dtype) {
  const std::string bits = std::to_string(dtype.bits);
  switch (static_cast<TypeCode>(dtype.code)) {
    case TypeCode::Int:
      return "int" + bits;
    case TypeCode::UInt:
      return "uint" + bits;
    case TypeCode::Complex:
      return "complex" + bits;
    case TypeCode::Bool:
      return "bool";
    default:
      return "float" + bits;
  }
}

int32_t element_type(nb::dlpack::dtype dtype, const char* name) {
  // As DLPack 1.1 numbers them.
  constexpr uint8_t kFloat8E4m3fn = 10;
  constexpr uint8_t kFloat8E5m2 = 12;
  const auto is = [&](auto code, int bits) {
    return dtype.code == static_cast<uint8_t>(code) && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(TypeCode::Bfloat, 16)) return FULMEN_BFLOAT16;
  if (is(TypeCode::Float, 16)) return FULMEN_FLOAT16;
  if (is(TypeCode::Float, 32)) return FULMEN_FLOAT32;
  if (is(TypeCode::Int, 32)) return FULMEN_INT32;
  if (is(TypeCode::Int, 64)) return FULMEN_INT64;
  if (is(TypeCode::Bool, 8)) return FULMEN_BOOL;
  if (is(TypeCode::UInt, 8)) return kBytes;
  if (is(kFloat8E4m3fn, 8)) return FULMEN_FLOAT8_E4M3;
  if (is(kFloat8E5m2, 8)) return FULMEN_FLOAT8_E5M2;
  nb::raise_type_error("attention: %s is %s, which no kernel takes.", name,
                       type_name(dtype).c_str());
}

Device device_of(nb::dlpack::device device, const char* name) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {FULMEN_CPU, 0};
    case nb::device::cuda::value:
      return {FULMEN_CUDA, device.device_id};
    default:
      PyErr_Format(PyExc_NotImplementedError,
                   "attention: %s is on a device of DLPack type %d; only CPUs and CUDA GPUs are "
                   "supported.",
                   name, device.device_type);
      throw nb::python_error();
  }
}

Tensor convert(const nb::dlpack::dltensor& source, const char* name) {
  Tensor tensor{
      static_cast<char*>(source.data) + source.byte_offset, device_of(source.device, name), {}};
  fulmen_layout& layout = tensor.layout;
  if (std::cmp_greater(source.ndim, std::size(layout.shape))) {
    PyErr_Format(PyExc_ValueError, "attention: %s has %d axes; at most 4 are allowed.", name,
                 source.ndim);
    throw nb::python_error();
  }
  layout.dtype = element_type(source.dtype, name);
  layout.rank = static_cast<int16_t>(source.ndim);
  std::copy_n(source.shape, source.ndim, layout.shape);
  std::copy_n(source.strides, source.ndim, layout.strides);
  return tensor;
}

Tensor view_by_export(nb::handle object, const char* name, Exports& exports) {
  nb::ndarray<nb::ro>& array = exports.emplace_back();
  if (!nb::try_cast(object, array, /*convert=*/false)) {
    nb::raise_type_error("attention: %s, of type %s, cannot be read through DLPack.", name,
                         nb::inst_name(object).c_str());
  }
  nb::dlpack::dltensor source;
  source.data = const_cast<void*>(array.data());
  source.device = {array.device_type(), array.device_id()};
  source.ndim = static_cast<int32_t>(array.ndim());
  source.dtype = array.dtype();
  source.shape = const_cast<int64_t*>(array.shape_ptr());
  source.strides = const_cast<int64_t*>(array.stride_ptr());
  // NumPy cannot export bfloat16, so fulmen._numpy passes its bits as uint16.
  if (source.dtype == nb::dtype<uint16_t>()) {
    source.dtype.code = static_cast<uint8_t>(TypeCode::Bfloat);
  }
  return convert(source, name);
}

}  // namespace

Tensor view_tensor(nb::handle object, const char* name, Exports& exports) {
  const ExchangeTable* table = table_of(object);
  if (table == nullptr) return view_by_export(object, name, exports);
  nb::dlpack::dltensor source;
  if (table->export_borrowed(object.ptr(), &source) != 0) throw nb::python_error();
  return convert(source, name);
}

void* current_stream(nb::handle object, Device device) {
  const ExchangeTable* table = table_of(object);
  if (table == nullptr) {
    nb::raise_type_error("attention: %s does not offer its CUDA stream through DLPack.",
                         nb::inst_name(object).c_str());
  }
  void* stream = nullptr;
  if (table->current_stream(nb::device::cuda::value, device.index, &stream) != 0) {
    throw nb::python_error();
  }
  return stream;
}

}  // namespace fulmen::python
