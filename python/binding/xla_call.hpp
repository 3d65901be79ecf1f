// One of XLA's custom calls, put into the C ABI's terms. Nothing here needs the GIL.
//
// The attributes `operands` and `results` name the buffers, with commas between. `backward` is 0 or
// 1. The other attributes are the fields that are numbers. The names are those of _core.pyi, and a
// result may also be the "workspace".
#pragma once

#include <bitset>
#include <stdexcept>
#include <string_view>

#include "description.hpp"
#include "xla_api.hpp"

namespace fulmen::python {

// The call is not one that this release's fulmen._jax makes.
struct MalformedCall : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class XlaCall {
 public:
  XlaCall(const xla::Frame& frame, Device device, int32_t threads);

  const Description& description() const { return description_; }
  fulmen_arguments& arguments() { return arguments_; }

 private:
  const Field& claim(std::string_view name);
  void add_buffers(std::string_view names, const xla::Buffers& buffers);
  void add_buffer(std::string_view name, const xla::Buffer& buffer);
  void add_number(const Field& field, xla::AttributeForm form, const void* item);

  Description description_;
  fulmen_arguments arguments_{};
  std::bitset<kMostFields> claimed_;
};

}  // namespace fulmen::python
