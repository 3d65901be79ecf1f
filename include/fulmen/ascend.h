/* Ascend's FlashAttentionScore and FlashAttentionScoreGrad, on CPUs and NVIDIA GPUs.
 *
 * As in CANN, one function validates a call and gives its workspace size and an executor, and a
 * second runs the executor, once. The fields are the arguments of aclnnFlashAttentionScoreV4 and
 * aclnnFlashAttentionScoreGradV4, of which the other versions and the packed forms take subsets.
 * Left out are paddingMask, softmaxIn and softmaxOut, which CANN does not use, and outDtype, which
 * the results' descriptors give.
 */
#ifndef FULMEN_ASCEND_H_
#define FULMEN_ASCEND_H_

#include "fulmen/tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* CANN's own codes. */
typedef enum fulmen_ascend_status {
  FULMEN_ASCEND_SUCCESS = 0,
  FULMEN_ASCEND_NULL_ARGUMENT = 161001,
  FULMEN_ASCEND_INVALID_ARGUMENT = 161002,
  FULMEN_ASCEND_RUNTIME_ERROR = 361001
} fulmen_ascend_status;

/* On the host. Absent if zeroed. */
typedef struct fulmen_integers {
  const int64_t* values;
  int64_t count;
} fulmen_integers;

/* B: batch or sequences. N, Nkv: heads. Sq, Skv: tokens, of the longest sequence if packed. Zero
 * the struct and set `size`. A number that is left 0 means 0, not CANN's default. */
typedef struct fulmen_ascend_call {
  size_t size;
  int32_t device; /* A fulmen_device. Every tensor lives there. */
  int32_t device_index;

  const char* input_layout; /* "BSH", "SBH", "BSND", "BNSD" or "TND", in either case. */
  int64_t head_num;
  double scale;
  fulmen_tensor query;
  fulmen_tensor key;
  fulmen_tensor value;
  fulmen_tensor query_rope; /* Optional: more columns of query and key. */
  fulmen_tensor key_rope;

  /* Written by the forward operator, and read by the gradient's. The statistics are fp32
   * [B, N, Sq, 8 or 1], or [T, N, 8 or 1] for TND. There they are compact and hold a block of
   * [N, Sq, 8 or 1] for each sequence, unless softmax_layout is "same_as_input". */
  fulmen_tensor attention_out;
  fulmen_tensor softmax_max;
  fulmen_tensor softmax_sum;
  const char* softmax_layout; /* May be null. */

  /* TND only: where each sequence ends. Trailing zeros are empty sequences. */
  fulmen_integers actual_seq_qlen;
  fulmen_integers actual_seq_kvlen;
  /* TND only, optional: no sequence is longer. They bound the largest workspace. */
  int64_t max_seq_qlen;
  int64_t max_seq_kvlen;

  /* FULMEN_BOOL, true where hidden. Without it, the next four fields have no effect. */
  fulmen_tensor atten_mask;
  int64_t sparse_mode;
  int64_t pre_tokens;
  int64_t next_tokens;
  fulmen_integers prefix;
  int64_t inner_precise; /* 0, 1 or 2. All act as 2. */

  /* Types 0 and 1: [B or 1, N, Sq or 1, Skv]; compressed [B or 1, N, 1024, Skv]; or for TND one
   * axis, with a block of [N, Sq or 1, Skv] for each sequence. Types 2 and 3: [N] or [B, N]. */
  fulmen_tensor pse;
  int64_t pse_type;
  int64_t q_start_idx;
  int64_t kv_start_idx;
  fulmen_tensor sink; /* fp32 [N] */

  double keep_prob;        /* Above 0. 1 is no dropout. */
  fulmen_tensor drop_mask; /* FULMEN_BIT, with one axis of stride 1. It wins over the seed. */
  int64_t seed;
  int64_t offset;

  /* For 8-bit tensors: fp32 [B, heads, blocks, 1], with blocks of 128, 256 or 512 tokens. */
  fulmen_tensor d_scale_q;
  fulmen_tensor d_scale_k;
  fulmen_tensor d_scale_v;
  fulmen_tensor p_scale; /* fp32 [1]. It cancels out, and so does ds_scale. */

  /* The gradient's operator only. dpse and dsink are optional. */
  fulmen_tensor dy;
  fulmen_tensor d_scale_dy;
  fulmen_tensor d_scale_o; /* Of attention_out, which may have 8 bits here. */
  fulmen_tensor ds_scale;
  fulmen_tensor dq;
  fulmen_tensor dk;
  fulmen_tensor dv;
  fulmen_tensor dq_rope;
  fulmen_tensor dk_rope;
  fulmen_tensor dpse;
  fulmen_tensor dsink;
} fulmen_ascend_call;

typedef struct fulmen_ascend_executor fulmen_ascend_executor;

/* The first phase. It copies the call with its strings and integers, and touches no tensor. */
FULMEN_API fulmen_ascend_status fulmen_ascend_score_workspace_size(
    const fulmen_ascend_call* call, uint64_t* workspace_size, fulmen_ascend_executor** executor);
FULMEN_API fulmen_ascend_status fulmen_ascend_score_grad_workspace_size(
    const fulmen_ascend_call* call, uint64_t* workspace_size, fulmen_ascend_executor** executor);

/* The second phase, which also destroys the executor, even if it fails. The workspace may have any
 * contents and alignment. `stream` is a CUstream, on which it only queues work, or null. */
FULMEN_API fulmen_ascend_status fulmen_ascend_score(void* workspace, uint64_t workspace_size,
                                                    fulmen_ascend_executor* executor, void* stream);
FULMEN_API fulmen_ascend_status fulmen_ascend_score_grad(void* workspace, uint64_t workspace_size,
                                                         fulmen_ascend_executor* executor,
                                                         void* stream);

/* A size that serves the call whatever its lengths and prefixes turn out to be. Of the integers
 * only the counts are read, and of the tensors' pointers only the alignment. */
FULMEN_API fulmen_ascend_status
fulmen_ascend_score_max_workspace_size(const fulmen_ascend_call* call, uint64_t* workspace_size);
FULMEN_API fulmen_ascend_status fulmen_ascend_score_grad_max_workspace_size(
    const fulmen_ascend_call* call, uint64_t* workspace_size);

/* For an executor that is never run. Accepts null. */
FULMEN_API void fulmen_ascend_executor_destroy(fulmen_ascend_executor* executor);

/* The cause of this thread's last failure in this header. Valid until its next. */
FULMEN_API const char* fulmen_ascend_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* FULMEN_ASCEND_H_ */
