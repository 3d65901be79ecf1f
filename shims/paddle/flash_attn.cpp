// Gathers the arguments of each export of libflashattn.so. No exception leaves this file.
#include "flash_attn.h"

#include "version2.hpp"

using fulmen::fail;
using fulmen::compat::paddle::attend;
using fulmen::compat::paddle::Call;
using fulmen::compat::paddle::Form;

namespace {

template <class Body>
bool succeeds(const Body& body) noexcept {
  return FULMEN_OK == fulmen::compat::guarded([&] {
           try {
             body();
           } catch (const fulmen::Failure& failure) {
             fail(failure.status(), fulmen::compat::paddle::kSignature, failure.what());
           }
         });
}

// The groups of arguments that several exports have, under the same names.
#define CALL_OF(kv_heads_)                                                           \
  Call {                                                                             \
    .stream = stream, .is_bf16 = is_bf16, .batch = batch_size, .queries = seqlen_q,  \
    .keys = seqlen_k, .heads = num_heads, .kv_heads = (kv_heads_), .dim = head_size, \
    .scale = softmax_scale, .lse = softmax_lse, .lse_pitch = seqlen_q                \
  }

#define TAKE_DROPOUT_AND_MASK(c) \
  (c).dropout = p_dropout;       \
  (c).seed = seed;               \
  (c).offset = offset;           \
  (c).mask = {attn_mask, mask_dims}

#define TAKE_FORWARD(c)                \
  TAKE_DROPOUT_AND_MASK(c);            \
  (c).is_causal = is_causal;           \
  (c).q = {q, q_batch, q_row, q_head}; \
  (c).k = {k, k_batch, k_row, k_head}; \
  (c).v = {v, v_batch, v_row, v_head}; \
  (c).out = {out, o_batch, o_row, o_head}

#define TAKE_BACKWARD(c)                        \
  TAKE_FORWARD(c);                              \
  (c).is_backward = true;                       \
  (c).is_deterministic = num_splits == 1;       \
  (c).dout = {dout, do_batch, do_row, do_head}; \
  (c).dq = {dq, dq_batch, dq_row, dq_head};     \
  (c).dk = {dk, dk_batch, dk_row, dk_head};     \
  (c).dv = {dv, dv_batch, dv_row, dv_head}

#ifdef FULMEN_BEFORE_TOTAL_Q
#define TAKE_TOTAL_Q(c)
#else
#define TAKE_TOTAL_Q(c)        \
  (c).has_lse_by_token = true; \
  (c).lse_pitch = total_q
#endif

#define TAKE_VARLEN(c)                                            \
  (c).form = varlen_padded_input ? Form::kPadded : Form::kPacked; \
  (c).q_offsets = cu_seqlens_q;                                   \
  (c).k_offsets = cu_seqlens_k;                                   \
  TAKE_TOTAL_Q(c)

#define TAKE_BIAS(c)                              \
  TAKE_DROPOUT_AND_MASK(c);                       \
  (c).q = compact(q, c);                          \
  (c).k = compact(k, c);                          \
  (c).v = compact(v, c);                          \
  (c).out = compact(out, c);                      \
  (c).lse_pitch = fulmen::round_up(seqlen_q, 16); \
  (c).form = Form::kPackedTotals;                 \
  (c).q_offsets = cu_seqlens_q;                   \
  (c).k_offsets = cu_seqlens_k;                   \
  (c).total_q = total_q;                          \
  (c).total_k = total_k;                          \
  (c).bias = {attn_bias, bias_dims};              \
  (c).adds_before_scale = true;                   \
  (c).is_deterministic = num_splits == 1

fulmen::compat::paddle::Operand compact(const void* data, const Call& c) {
  return {data, 0, int64_t{c.heads} * c.dim, c.dim};
}

void* softmax_if(bool return_softmax, void* softmax) {
  if (!return_softmax) return nullptr;
  if (softmax == nullptr)
    fail(FULMEN_INVALID_ARGUMENT, "return_softmax is set, but softmax is null.");
  return softmax;
}

// The library has a pool of its own for the other exports, so it asks for nothing.
void answer_or_attend(const Call& call, uint64_t* workspace_size) {
  if (call.out.data != nullptr) return attend(call);
  if (workspace_size == nullptr) fail(FULMEN_INVALID_ARGUMENT, "out and workspace_size are null.");
  *workspace_size = 0;
}

}  // namespace

bool flash_attn_fwd(PADDLE_FWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads_k);
    TAKE_FORWARD(call);
    call.flashmask = {downstart, downend, upstart, upend, flashmask_dims};
    call.softmax = softmax_if(return_softmax, softmax);
    attend(call);
  });
}

bool flash_attn_varlen_fwd(PADDLE_VARLEN_FWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads_k);
    TAKE_FORWARD(call);
    TAKE_VARLEN(call);
    call.softmax = softmax_if(return_softmax, softmax);
    attend(call);
  });
}

bool flash_attn_bwd(PADDLE_BWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads_k);
    TAKE_BACKWARD(call);
    call.flashmask = {downstart, downend, upstart, upend, flashmask_dims};
    attend(call);
  });
}

bool flash_attn_varlen_bwd(PADDLE_VARLEN_BWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads_k);
    TAKE_BACKWARD(call);
    TAKE_VARLEN(call);
    attend(call);
  });
}

bool calc_reduced_attn_scores(PADDLE_REDUCED) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads_k);
    call.q = {q, q_batch, q_row, q_head};
    call.k = {k, k_batch, k_row, k_head};
    sum_columns(call, reduced_scores, softmax_if(return_softmax, softmax));
  });
}

bool flash_attn_fwd_with_bias_and_mask(PADDLE_BIAS_FWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads);
    TAKE_BIAS(call);
    answer_or_attend(call, workspace_size);
  });
}

bool flash_attn_bwd_with_bias_and_mask(PADDLE_BIAS_BWD) {
  return succeeds([&] {
    Call call = CALL_OF(num_heads);
    TAKE_BIAS(call);
    call.is_backward = true;
    call.dout = compact(dout, call);
    call.dq = compact(dq, call);
    call.dk = compact(dk, call);
    call.dv = compact(dv, call);
    call.dbias = dbias;
    answer_or_attend(call, workspace_size);
  });
}

void flash_attn_set_error(const char* message) {
  fulmen::compat::remember(message == nullptr || *message == '\0' ? "unknown error" : message);
}

const char* flash_attn_error() { return fulmen::compat::last_message(); }
