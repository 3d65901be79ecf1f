// Our declarations of XLA's FFI, against jaxlib's. It passes if it compiles.
#if __has_include("xla/ffi/api/c_api.h")

#include "../../../python/binding/xla_api.hpp"
#include "xla/ffi/api/c_api.h"

namespace fulmen::xla {

#define MEMBER(Ours, ours, Theirs, theirs)                                    \
  static_assert(offsetof(Ours, ours) == offsetof(XLA_FFI_##Theirs, theirs) && \
                sizeof(decltype(Ours::ours)) == sizeof(decltype(XLA_FFI_##Theirs::theirs)))
// XLA refuses an argument that is shorter than its own.
#define WHOLE(Ours, Theirs) static_assert(sizeof(Ours) == sizeof(XLA_FFI_##Theirs))
#define VALUE(ours, theirs) static_assert(static_cast<int>(ours) == XLA_FFI_##theirs)

static_assert(kMajorVersion == XLA_FFI_API_MAJOR && kMinorVersion <= XLA_FFI_API_MINOR);

VALUE(Type::kBool, DataType_PRED);
VALUE(Type::kInt32, DataType_S32);
VALUE(Type::kInt64, DataType_S64);
VALUE(Type::kUint8, DataType_U8);
VALUE(Type::kUint32, DataType_U32);
VALUE(Type::kFloat16, DataType_F16);
VALUE(Type::kFloat32, DataType_F32);
VALUE(Type::kFloat64, DataType_F64);
VALUE(Type::kBfloat16, DataType_BF16);
VALUE(Type::kFloat8E5m2, DataType_F8E5M2);
VALUE(Type::kFloat8E4m3, DataType_F8E4M3FN);
VALUE(Code::kInvalidArgument, Error_Code_INVALID_ARGUMENT);
VALUE(Code::kResourceExhausted, Error_Code_RESOURCE_EXHAUSTED);
VALUE(Code::kFailedPrecondition, Error_Code_FAILED_PRECONDITION);
VALUE(Code::kUnimplemented, Error_Code_UNIMPLEMENTED);
VALUE(Code::kInternal, Error_Code_INTERNAL);
VALUE(Stage::kInitialize, ExecutionStage_INITIALIZE);
VALUE(Stage::kExecute, ExecutionStage_EXECUTE);
VALUE(Form::kBuffer, ArgType_BUFFER);
VALUE(Form::kBuffer, RetType_BUFFER);
VALUE(AttributeForm::kArray, AttrType_ARRAY);
VALUE(AttributeForm::kScalar, AttrType_SCALAR);
VALUE(AttributeForm::kText, AttrType_STRING);
VALUE(Purpose::kMetadata, Extension_Metadata);

WHOLE(Version, Api_Version);
MEMBER(Version, major, Api_Version, major_version);
MEMBER(Version, minor, Api_Version, minor_version);
WHOLE(Metadata, Metadata);
MEMBER(Metadata, version, Metadata, api_version);
MEMBER(Metadata, traits, Metadata, traits);
MEMBER(Metadata, state_type, Metadata, state_type_id);
MEMBER(MetadataQuery, extension, Metadata_Extension, extension_base);
MEMBER(MetadataQuery, answer, Metadata_Extension, metadata);
MEMBER(Buffer, type, Buffer, dtype);
MEMBER(Buffer, data, Buffer, data);
MEMBER(Buffer, rank, Buffer, rank);
MEMBER(Buffer, extents, Buffer, dims);
WHOLE(Buffers, Args);
MEMBER(Buffers, count, Args, size);
MEMBER(Buffers, forms, Args, types);
MEMBER(Buffers, items, Args, args);
WHOLE(Buffers, Rets);
MEMBER(Buffers, count, Rets, size);
MEMBER(Buffers, forms, Rets, types);
MEMBER(Buffers, items, Rets, rets);
MEMBER(Text, data, ByteSpan, ptr);
MEMBER(Text, length, ByteSpan, len);
MEMBER(Scalar, type, Scalar, dtype);
MEMBER(Scalar, data, Scalar, value);
MEMBER(Array, type, Array, dtype);
MEMBER(Array, count, Array, size);
MEMBER(Array, data, Array, data);
MEMBER(Attributes, count, Attrs, size);
MEMBER(Attributes, forms, Attrs, types);
MEMBER(Attributes, names, Attrs, names);
MEMBER(Attributes, items, Attrs, attrs);
WHOLE(CreateError, Error_Create_Args);
MEMBER(CreateError, message, Error_Create_Args, message);
MEMBER(CreateError, code, Error_Create_Args, errc);
WHOLE(DestroyError, Error_Destroy_Args);
MEMBER(DestroyError, error, Error_Destroy_Args, error);
WHOLE(GetStream, Stream_Get_Args);
MEMBER(GetStream, context, Stream_Get_Args, ctx);
MEMBER(GetStream, stream, Stream_Get_Args, stream);
WHOLE(GetOrdinal, DeviceOrdinal_Get_Args);
MEMBER(GetOrdinal, context, DeviceOrdinal_Get_Args, ctx);
MEMBER(GetOrdinal, ordinal, DeviceOrdinal_Get_Args, device_ordinal);
WHOLE(Schedule, ThreadPool_Schedule_Args);
MEMBER(Schedule, context, ThreadPool_Schedule_Args, ctx);
MEMBER(Schedule, task, ThreadPool_Schedule_Args, task);
MEMBER(Schedule, data, ThreadPool_Schedule_Args, data);
WHOLE(CountThreads, ThreadPool_NumThreads_Args);
MEMBER(CountThreads, context, ThreadPool_NumThreads_Args, ctx);
MEMBER(CountThreads, count, ThreadPool_NumThreads_Args, num_threads);
MEMBER(Api, create_error, Api, XLA_FFI_Error_Create);
MEMBER(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
MEMBER(Api, get_stream, Api, XLA_FFI_Stream_Get);
MEMBER(Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
MEMBER(Api, count_threads, Api, XLA_FFI_ThreadPool_NumThreads);
MEMBER(Api, get_ordinal, Api, XLA_FFI_DeviceOrdinal_Get);
MEMBER(Frame, api, CallFrame, api);
MEMBER(Frame, context, CallFrame, ctx);
MEMBER(Frame, stage, CallFrame, stage);
MEMBER(Frame, operands, CallFrame, args);
MEMBER(Frame, results, CallFrame, rets);
MEMBER(Frame, attributes, CallFrame, attrs);
static_assert(offsetof(Frame, head.extension) == offsetof(XLA_FFI_CallFrame, extension_start));
static_assert(offsetof(MetadataQuery, extension.purpose) ==
              offsetof(XLA_FFI_Metadata_Extension, extension_base.type));

}  // namespace fulmen::xla

#endif
