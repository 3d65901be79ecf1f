// The exports of libflashattnv3.so. It has no channel for errors: like the original, a run throws
// std::runtime_error, which Paddle catches.
#include <stdexcept>

#include "runtime.hpp"
#include "version3.hpp"

using fulmen::compat::paddle::BackwardFields;
using fulmen::compat::paddle::ForwardFields;

namespace {

template <class Body>
void signing_errors(const Body& body) {
  try {
    body();
  } catch (const fulmen::Failure& failure) {
    throw std::runtime_error(fulmen::concat(fulmen::compat::paddle::kSignature, failure.what()));
  }
}

}  // namespace

extern "C" {

#define EXPORT __attribute__((visibility("default")))

EXPORT ForwardFields* fa3_create_fwd_params_handle() { return new ForwardFields; }
EXPORT BackwardFields* fa3_create_bwd_params_handle() { return new BackwardFields; }
EXPORT void fa3_clear_fwd_params_handle(ForwardFields* fields) { *fields = {}; }
EXPORT void fa3_clear_bwd_params_handle(BackwardFields* fields) { *fields = {}; }
EXPORT void fa3_destroy_fwd_params_handle(ForwardFields* fields) { delete fields; }
EXPORT void fa3_destroy_bwd_params_handle(BackwardFields* fields) { delete fields; }
EXPORT ForwardFields* fa3_cast_to_fwd_params_handle(BackwardFields* fields) { return fields; }

// Fulmen makes these choices itself, and needs none of Paddle's memory for them.
EXPORT bool fa3_get_pagedkv_tma(ForwardFields* /*fields*/) { return false; }
EXPORT bool fa3_get_pack_gqa(ForwardFields* /*fields*/) { return false; }
EXPORT int fa3_get_num_splits(ForwardFields* /*fields*/) { return 1; }

EXPORT void fa3_run_mha_fwd(ForwardFields* fields, void* stream) {
  signing_errors([&] { run_forward(*fields, stream); });
}

// The run has written the final results, whatever num_splits is.
EXPORT void fa3_run_mha_fwd_combine(ForwardFields* /*fields*/, void* /*stream*/,
                                    bool /*enable_pdl*/) {}

EXPORT void fa3_run_mha_bwd(BackwardFields* fields, void* stream) {
  signing_errors([&] { run_backward(*fields, stream); });
}

#define ACCESSORS(pass, Fields, type, name)                                           \
  EXPORT type fa3_##pass##_params_get_##name(Fields* fields) { return fields->name; } \
  EXPORT void fa3_##pass##_params_set_##name(Fields* fields, type value) { fields->name = value; }
#define FORWARD_ACCESSORS(type, name) ACCESSORS(fwd, ForwardFields, type, name)
#define BACKWARD_ACCESSORS(type, name) ACCESSORS(bwd, BackwardFields, type, name)

PADDLE_SHARED_FIELDS(FORWARD_ACCESSORS)
PADDLE_SHARED_FIELDS(BACKWARD_ACCESSORS)
PADDLE_BACKWARD_FIELDS(BACKWARD_ACCESSORS)
}
