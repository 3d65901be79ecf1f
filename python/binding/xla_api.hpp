// The part of XLA's foreign function interface that the handlers use, as version 0.3 lays it out.
// Declaring it here lets the extension build without JAX. tests/python/xla/api_check.cpp holds
// it against jaxlib's header.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace fulmen::xla {

constexpr int32_t kMajorVersion = 0;
constexpr int32_t kMinorVersion = 3;

// NOLINTBEGIN(performance-enum-size): XLA sets their size.
enum class Type : int32_t {
  kBool = 1,
  kInt32 = 4,
  kInt64 = 5,
  kUint8 = 6,
  kUint32 = 8,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBfloat16 = 16,
  kFloat8E5m2 = 19,
  kFloat8E4m3 = 20
};
enum class Code : int32_t {
  kInvalidArgument = 3,
  kResourceExhausted = 8,
  kFailedPrecondition = 9,
  kUnimplemented = 12,
  kInternal = 13
};
enum class Stage : int32_t { kInitialize = 2, kExecute = 3 };
enum class Form : int32_t { kBuffer = 1 };
enum class AttributeForm : int32_t { kArray = 1, kScalar = 3, kText = 4 };
enum class Purpose : int32_t { kMetadata = 1 };
// NOLINTEND(performance-enum-size)

// Whoever receives one must return or destroy it. Null is success.
struct Error;
struct Context;

struct Extension {
  size_t size;
  Purpose purpose;
  Extension* next;
};

// Most structs start with this. `size` covers the whole struct.
struct Head {
  size_t size;
  Extension* extension;
};

struct Version {
  Head head;
  int32_t major;
  int32_t minor;
};

struct Metadata {
  size_t size;
  Version version;
  uint32_t traits;
  int64_t state_type;
};

// A frame with this extension is no call: it asks the handler to describe itself.
struct MetadataQuery {
  Extension extension;
  Metadata* answer;
};

// Compact, with the last axis innermost.
struct Buffer {
  Head head;
  Type type;
  void* data;
  int64_t rank;
  int64_t* extents;
};

struct Buffers {
  Head head;
  int64_t count;
  Form* forms;
  void** items;
};

struct Text {
  const char* data;
  size_t length;
};

struct Scalar {
  Type type;
  void* data;
};

struct Array {
  Type type;
  size_t count;
  void* data;
};

struct Attributes {
  Head head;
  int64_t count;
  AttributeForm* forms;
  Text** names;
  void** items;
};

struct CreateError {
  Head head;
  const char* message;
  Code code;
};

struct DestroyError {
  Head head;
  Error* error;
};

struct GetStream {
  Head head;
  Context* context;
  void* stream;
};

struct GetOrdinal {
  Head head;
  Context* context;
  int32_t ordinal;
};

struct Schedule {
  Head head;
  Context* context;
  void (*task)(void*);
  void* data;
};

struct CountThreads {
  Head head;
  Context* context;
  int64_t* count;
};

template <size_t kCount>
using Unused = std::array<void*, kCount>;

struct Api {
  Head head;
  Version version;
  Unused<1> internal;
  Error* (*create_error)(CreateError*);
  Unused<1> error_text;
  void (*destroy_error)(DestroyError*);
  Unused<1> registration;
  Error* (*get_stream)(GetStream*);
  Unused<6> state_and_memory;
  Error* (*schedule)(Schedule*);
  Error* (*count_threads)(CountThreads*);
  Unused<4> futures_and_runs;
  Error* (*get_ordinal)(GetOrdinal*);
};

struct Frame {
  Head head;
  const Api* api;
  Context* context;
  Stage stage;
  Buffers operands;
  Buffers results;
  Attributes attributes;
};

// The argument of one of the functions of `Api`.
template <class Request, class... Members>
Request request(Members... members) {
  return {{sizeof(Request), nullptr}, members...};
}

}  // namespace fulmen::xla
