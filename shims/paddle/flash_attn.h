// The exports of libflashattn.so. Strides count elements, and `dims` are on the host. With
// FULMEN_BEFORE_TOTAL_Q, they are those of a Paddle from before December 2025.
#pragma once

#include <cstdint>

// clang-format off
#define PADDLE_SIZES                                                                               \
  int batch_size, int seqlen_q, int seqlen_k, int /*seqlen_q_rounded*/, int /*seqlen_k_rounded*/,  \
  int num_heads, int num_heads_k, int head_size, int /*head_size_rounded*/, float p_dropout,       \
  float softmax_scale, float /*softmax_unscale*/
#define PADDLE_RNG void* stream, uint64_t seed, uint64_t offset
#define PADDLE_MASK const void* attn_mask, const int64_t* mask_dims
#define PADDLE_FLASHMASK                                                                           \
  const void* downstart, const int64_t* flashmask_dims, const void* upend, const void* downend,    \
  const void* upstart, void* /*maxmin*/
#define PADDLE_STRIDES                                                                             \
  int q_row, int k_row, int v_row, int q_head, int k_head, int v_head, int o_row, int o_head,      \
  int q_batch, int k_batch, int v_batch, int o_batch
#define PADDLE_GRADIENT_STRIDES                                                                    \
  int dq_row, int dk_row, int dv_row, int dq_head, int dk_head, int dv_head, int do_row,           \
  int do_head, int dq_batch, int dk_batch, int dv_batch, int do_batch
#define PADDLE_OFFSETS const int32_t* cu_seqlens_q, const int32_t* cu_seqlens_k
#ifdef FULMEN_BEFORE_TOTAL_Q
#define PADDLE_VARLEN bool varlen_padded_input
#else
#define PADDLE_VARLEN bool varlen_padded_input, int total_q
#endif
#define PADDLE_BIAS_SIZES                                                                          \
  PADDLE_OFFSETS, int total_q, int total_k, int batch_size, int num_heads, int head_size,          \
  int seqlen_q, int seqlen_k, float p_dropout, float softmax_scale, bool /*zero_tensors*/,         \
  bool is_bf16, int num_splits
#define PADDLE_BIAS_TAIL                                                                           \
  void* /*workspace*/, uint64_t* workspace_size, PADDLE_RNG, const void* attn_mask,                \
  const void* attn_bias, const int64_t* mask_dims, const int64_t* bias_dims

#define PADDLE_FWD                                                                                 \
  const void* q, const void* k, const void* v, void* /*rng_state*/, void* out, void* softmax,      \
  void* softmax_lse, PADDLE_SIZES, bool is_causal, bool return_softmax, bool is_bf16, PADDLE_RNG,  \
  PADDLE_MASK, PADDLE_FLASHMASK, PADDLE_STRIDES
#define PADDLE_VARLEN_FWD                                                                          \
  const void* q, const void* k, const void* v, PADDLE_OFFSETS, void* /*rng_state*/, void* out,     \
  void* softmax, void* softmax_lse, PADDLE_SIZES, bool is_causal, bool return_softmax,             \
  bool is_bf16, PADDLE_RNG, PADDLE_MASK, PADDLE_STRIDES, PADDLE_VARLEN
#define PADDLE_BWD                                                                                 \
  const void* dout, const void* q, const void* k, const void* v, const void* out,                  \
  void* /*softmax_d*/, const void* softmax_lse, void* /*rng_state*/, void* dq, void* dk, void* dv, \
  void* /*dq_accum*/, PADDLE_SIZES, bool is_causal, bool is_bf16, int num_splits, PADDLE_RNG,      \
  PADDLE_MASK, PADDLE_FLASHMASK, PADDLE_STRIDES, PADDLE_GRADIENT_STRIDES
#define PADDLE_VARLEN_BWD                                                                          \
  const void* dout, const void* q, const void* k, const void* v, const void* out,                  \
  void* /*softmax_d*/, const void* softmax_lse, PADDLE_OFFSETS, void* /*rng_state*/, void* dq,     \
  void* dk, void* dv, void* /*dq_accum*/, PADDLE_SIZES, bool is_causal, bool is_bf16,              \
  int num_splits, PADDLE_RNG, PADDLE_MASK, PADDLE_STRIDES, PADDLE_GRADIENT_STRIDES, PADDLE_VARLEN
#define PADDLE_REDUCED                                                                             \
  const void* q, const void* k, const void* softmax_lse, void* reduced_scores, void* softmax,      \
  int batch_size, int seqlen_q, int seqlen_k, int num_heads, int num_heads_k, int head_size,       \
  float softmax_scale, bool return_softmax, bool is_bf16, int /*num_splits*/, void* stream,        \
  int q_row, int k_row, int /*o_row*/, int q_head, int k_head, int /*o_head*/, int q_batch,        \
  int k_batch, int /*o_batch*/
#define PADDLE_BIAS_FWD                                                                            \
  const void* q, const void* k, const void* v, void* out, PADDLE_BIAS_SIZES, void* softmax_lse,    \
  PADDLE_BIAS_TAIL
#define PADDLE_BIAS_BWD                                                                            \
  const void* q, const void* k, const void* v, void* dq, void* dk, void* dv, const void* out,      \
  const void* dout, PADDLE_BIAS_SIZES, const void* softmax_lse, void* /*dsoftmax*/, void* dbias,   \
  PADDLE_BIAS_TAIL
// clang-format on

#pragma GCC visibility push(default)
extern "C" {

bool flash_attn_fwd(PADDLE_FWD);
bool flash_attn_varlen_fwd(PADDLE_VARLEN_FWD);
bool flash_attn_bwd(PADDLE_BWD);
bool flash_attn_varlen_bwd(PADDLE_VARLEN_BWD);
bool calc_reduced_attn_scores(PADDLE_REDUCED);
// With a null `out`, these two only give the workspace's size.
bool flash_attn_fwd_with_bias_and_mask(PADDLE_BIAS_FWD);
bool flash_attn_bwd_with_bias_and_mask(PADDLE_BIAS_BWD);
void flash_attn_set_error(const char* message);
const char* flash_attn_error();
}
#pragma GCC visibility pop
