// The fields of libflashattnv3.so's handles, as X(type, name). Its accessors come from here.
#pragma once

#include <cstdint>

// clang-format off
#define PADDLE_STRIDES_OF(X, name)                                                                 \
  X(int64_t, name##_batch_stride) X(int64_t, name##_row_stride) X(int64_t, name##_head_stride)
#define PADDLE_TENSOR(X, name) X(void*, name##_ptr) PADDLE_STRIDES_OF(X, name)
#define PADDLE_DESCALE(X, name)                                                                    \
  X(float*, name##_descale_ptr) X(int64_t, name##_descale_batch_stride)                            \
  X(int64_t, name##_descale_head_stride)

#define PADDLE_SHARED_FIELDS(X)                                                                    \
  PADDLE_TENSOR(X, q) PADDLE_TENSOR(X, k) PADDLE_TENSOR(X, v) X(int64_t, v_dim_stride)             \
  PADDLE_TENSOR(X, o) PADDLE_TENSOR(X, knew) PADDLE_TENSOR(X, vnew) PADDLE_TENSOR(X, qv)           \
  PADDLE_DESCALE(X, q) PADDLE_DESCALE(X, k) PADDLE_DESCALE(X, v) X(void*, softmax_lse_ptr)         \
  X(bool, is_bf16) X(bool, is_fp32) X(bool, is_e4m3)                                               \
  X(int, b) X(int, b_k) X(int, h) X(int, h_k) X(int, d) X(int, dv)                                 \
  X(int, seqlen_q) X(int, seqlen_k) X(int, seqlen_knew)                                            \
  X(int, total_q) X(int, total_k) X(int, total_knew)                                               \
  X(int*, cu_seqlens_q) X(int*, cu_seqlens_k) X(int*, cu_seqlens_knew)                             \
  X(int*, seqused_q) X(int*, seqused_k) X(int*, leftpad_k) X(int*, kv_batch_idx)                   \
  X(int*, page_table) X(int64_t, page_table_batch_stride) X(int, page_size) X(int, num_pages)      \
  X(void*, rotary_cos_ptr) X(void*, rotary_sin_ptr) X(int, rotary_dim)                             \
  X(bool, is_rotary_interleaved) X(float, scale_softmax) X(float, softcap)                         \
  X(bool, is_causal) X(bool, is_local) X(int, window_size_left) X(int, window_size_right)          \
  X(float, p_dropout) X(int, num_sm)                                                               \
  /* The rest serve the original's kernels. */                                                     \
  X(int, d_rounded) X(int, dv_rounded) X(int, seqlen_q_rounded) X(int, seqlen_k_rounded)           \
  PADDLE_TENSOR(X, oaccum) X(int64_t, oaccum_split_stride) X(void*, softmax_lseaccum_ptr)          \
  X(int64_t, lseaccum_split_stride) X(int64_t, lseaccum_batch_stride)                              \
  X(int64_t, lseaccum_head_stride) X(float, rp_dropout) X(uint8_t, p_dropout_in_uint8_t)           \
  X(uint64_t*, rng_state) X(int, num_splits) X(int, arch) X(bool, pagedkv_tma) X(bool, pack_gqa)   \
  X(int*, tile_count_semaphore) X(int*, num_splits_dynamic_ptr)                                    \
  X(bool, skip_scheduler_metadata_computation)

#define PADDLE_BACKWARD_FIELDS(X)                                                                  \
  PADDLE_TENSOR(X, do) PADDLE_TENSOR(X, dq) PADDLE_TENSOR(X, dk) PADDLE_TENSOR(X, dv)              \
  X(bool, deterministic)                                                                           \
  /* The rest serve the original's kernels. */                                                     \
  X(void*, dq_accum_ptr) X(void*, dk_accum_ptr) X(void*, dv_accum_ptr)                             \
  X(int64_t, dq_accum_split_stride) X(void*, dsoftmax_sum) X(void*, softmax_lse_log2_ptr)          \
  X(int*, dq_semaphore) X(int*, dk_semaphore) X(int*, dv_semaphore)
// clang-format on
